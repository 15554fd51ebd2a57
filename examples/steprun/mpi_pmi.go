package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"golang.org/x/sys/unix"
)

// errLauncherGone ends the step, since no barrier can follow.
var errLauncherGone = fmt.Errorf("the launcher has closed PMI_FD: %w", supervisor.ErrNodeLost)

// pmiClient speaks PMI-1 to the launcher that started steprun. It takes lines of up to 64 KiB.
type pmiClient struct {
	conn *os.File

	asking   sync.Mutex // held from a request to its reply
	replies  chan pmiReply
	released chan struct{} // gets the end of a barrier, during which other requests go on
	gone     chan struct{}
}

// pmiReply has a line's NAME=VALUE words. No value of ours has a space.
type pmiReply map[string]string

func parsePMIReply(line string) pmiReply {
	reply := pmiReply{}
	for word := range strings.FieldsSeq(line) {
		if name, value, found := strings.Cut(word, "="); found {
			reply[name] = value
		}
	}
	return reply
}

// isSuccess knows that Slurm has an info where others have an rc.
func (r pmiReply) isSuccess() bool {
	return (r["rc"] == "" || r["rc"] == "0") && (r["info"] == "" || r["info"] == "ok")
}

func newPMIClient(conn *os.File) *pmiClient {
	c := &pmiClient{conn: conn, replies: make(chan pmiReply, 1), released: make(chan struct{}, 1), gone: make(chan struct{})}
	go func() {
		defer close(c.gone)
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			if reply := parsePMIReply(lines.Text()); reply["cmd"] != "barrier_out" {
				c.replies <- reply
			} else if len(c.released) == 0 {
				c.released <- struct{}{}
			}
		}
	}()
	return c
}

// send first waits until a barrier's request has been read, since Slurm would take
// that and the next for one.
func (c *pmiClient) send(request string) error {
	for c.unreadBytes() > 0 {
		time.Sleep(time.Millisecond)
	}
	if _, err := c.conn.WriteString(request + "\n"); err != nil {
		return errLauncherGone
	}
	return nil
}

func (c *pmiClient) unreadBytes() int {
	unread, _ := unix.IoctlGetInt(int(c.conn.Fd()), unix.SIOCOUTQ) // the write tells of any failure
	return unread
}

// noReply is the kind of reply of a request that has none, or not at once.
const noReply = ""

// ask passes over replies of other kinds, which were for a steprun that has been killed.
// If ctx ends first, the reply is still taken, so that no later request gets it.
func (c *pmiClient) ask(ctx context.Context, request, replyKind string) (pmiReply, error) {
	answer := make(chan pmiReply, 1)
	go func() {
		c.asking.Lock()
		defer c.asking.Unlock()
		defer close(answer)
		if err := c.send(request); err != nil {
			return
		}
		if replyKind == noReply {
			answer <- nil
			return
		}
		for {
			select {
			case reply := <-c.replies:
				if reply["cmd"] == replyKind {
					answer <- reply
					return
				}
			case <-c.gone:
				return
			}
		}
	}()
	select {
	case reply, isAnswered := <-answer:
		if !isAnswered {
			return nil, errLauncherGone
		}
		return reply, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}
