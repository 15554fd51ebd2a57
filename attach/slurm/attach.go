package slurm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/hostlist"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// maxRequests is how many nodes are asked at a time.
const maxRequests = 64

// launchPauses give a node time to start a step that the controller already
// lists. Its answer is the same as when the step's tasks there have ended.
var launchPauses = []time.Duration{50 * time.Millisecond, 150 * time.Millisecond, 300 * time.Millisecond, 500 * time.Millisecond}

var errNoTasks = fmt.Errorf("%w on this node: its tasks ended before the attach, or have not started", attach.ErrNotRunning)

// Attach asks every node of the step to connect back, and returns when each
// has done so or failed. The link is neither an [attach.Resizer] nor an
// [attach.Signaler], since Slurm's attach protocol carries neither.
func (b *Backend) Attach(ctx context.Context, req attach.Request) (attach.Link, error) {
	l, err := b.attach(ctx, req)
	if err != nil {
		return nil, fmt.Errorf("slurm: step %s: %w", req.Step, err)
	}
	return l, nil
}

func (b *Backend) attach(ctx context.Context, req attach.Request) (*link, error) {
	s, err := b.findStep(ctx, req.Step)
	if err != nil {
		return nil, err
	}
	if s.FrontEnd != "" {
		return nil, fmt.Errorf("it runs behind the front end %q; use sattach on this cluster: %w", s.FrontEnd, errors.ErrUnsupported)
	}
	endpoints, err := b.locate(ctx, s.version, s.Nodes)
	if err != nil {
		return nil, err
	}
	l := newLink(b, s, req)
	// A node may connect back before it answers, so the ports open first.
	if err := l.listen(); err != nil {
		return nil, errors.Join(err, l.Close())
	}

	failures := make([]error, len(l.nodes))
	turns := make(chan struct{}, maxRequests)
	var joining sync.WaitGroup
	for i, n := range l.nodes {
		joining.Go(func() {
			conn, err := l.join(ctx, n, endpoints[n.name], turns)
			if failures[i] = err; err != nil {
				l.finishNode(n, err)
				return
			}
			n.input.open(conn)
			l.workers.Go(func() { l.finishNode(n, l.drain(n, conn)) })
		})
	}
	joining.Wait()
	l.ioListener.Close()

	if err = ctx.Err(); err == nil && !slices.Contains(failures, nil) {
		err = noNodeJoined(s.Nodes, failures)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// noNodeJoined explains the most telling failure: finished tasks say least.
func noNodeJoined(nodes []string, failures []error) error {
	i := slices.IndexFunc(failures, func(err error) bool { return !errors.Is(err, errNoTasks) })
	switch {
	case i < 0:
		return fmt.Errorf("%w: it has no tasks on %s; they have ended or not yet started", attach.ErrNotRunning, hostlist.Compress(nodes))
	case len(nodes) == 1:
		return fmt.Errorf("node %s: %w", nodes[i], failures[i])
	}
	return fmt.Errorf("attached to none of %s; node %s: %w", hostlist.Compress(nodes), nodes[i], failures[i])
}

// join asks one node to reattach, and waits for its I/O connection.
func (l *link) join(ctx context.Context, n *node, found endpoint, turns chan struct{}) (*net.TCPConn, error) {
	defer l.door.dismiss(n)
	for try := 0; ; try++ {
		select {
		case turns <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		err := l.reattach(ctx, n, found)
		<-turns
		if err == nil {
			break
		}
		if !refusedWith(err, slurmwire.CodeNoSuchJob, slurmwire.CodeStepNotRunning) {
			return nil, err
		}
		if try == len(launchPauses) {
			return nil, errNoTasks
		}
		if err := sleep(ctx, launchPauses[try]); err != nil {
			return nil, err
		}
	}

	select {
	case a := <-n.arrival:
		n.greeting.Store(&a.greeting)
		return a.conn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(l.backend.site.timeout):
		return nil, fmt.Errorf("%w: the node did not connect back to port %d; %s", attach.ErrUnreachable, portOf(l.ioListener), firewallHint)
	}
}

const firewallHint = "a firewall or NAT must let it reach this host, within SrunPortRange if that is set"

func (l *link) reattach(ctx context.Context, n *node, found endpoint) error {
	address, err := l.backend.slurmdAddress(ctx, n.name, found)
	if err != nil {
		return err
	}
	request := slurmwire.Reattach{
		Step: l.step.id, MessagePort: n.messagePort, IOPort: portOf(l.ioListener),
		UID: l.backend.uid, GID: uint32(os.Getegid()), Time: time.Now(),
	}
	// A node may run an older release than its controller.
	message, _, err := l.backend.negotiate(ctx, address, l.step.version, func(v slurmwire.Version) slurmwire.Message {
		request.Key = slurmwire.NewKey(v)
		l.door.expect(n, request.Key)
		return request.Message(v)
	})
	if err != nil {
		return err
	}
	reply, err := slurmwire.ParseReattached(message)
	if err != nil {
		return err
	}
	l.backend.log.Debug("reattached", "node", n.name, "reply", reply)
	if reply.Code != slurmwire.CodeOK {
		return refusal{code: reply.Code}
	}
	for _, p := range reply.Processes {
		n.processes = append(n.processes, attach.Process{
			Task: attach.Task{Node: n.index, ID: int(p.Task)}, Host: n.name, PID: int(p.PID), Executable: p.Executable,
		})
	}
	return nil
}
