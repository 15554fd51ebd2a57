package slurm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach/internal/accept"
	"github.com/jobstep/jobstep/internal/errkind"
)

// spareCallers is how many connections a port holds, beyond one for each node,
// while it waits for them to prove who they are.
const spareCallers = 256

// listen opens the I/O port, and a message port for each group of nodes.
func (l *link) listen() (err error) {
	if l.ioListener, err = l.serve(l.greet); err != nil {
		return err
	}
	for _, group := range groupNodes(l.nodes) {
		listener, err := l.serve(func(conn *net.TCPConn, _ func()) error { return l.receiveMessage(conn, group) })
		if err != nil {
			return err
		}
		for _, n := range group {
			n.messagePort = portOf(listener)
		}
	}
	return nil
}

// A group is nodes among which task ids are unique, by task id.
type group map[uint32]*node

// groupNodes makes one group, unless the step is heterogeneous. Ids then
// repeat, and as an exit message does not name its node, its port has to.
func groupNodes(nodes []*node) []group {
	groups := []group{{}}
	for _, n := range nodes {
		g := groups[len(groups)-1]
		for id := range n.byID {
			if g[id] != nil {
				g = group{}
				groups = append(groups, g)
				break
			}
		}
		for id := range n.byID {
			g[id] = n
		}
	}
	return groups
}

// serve opens a port until the link closes. Anyone can connect to it, so each
// connection has a deadline. It is closed after handle, unless that calls keep.
func (l *link) serve(handle func(conn *net.TCPConn, keep func()) error) (net.Listener, error) {
	listener, err := listenWithin(l.backend.site.listenPorts)
	if err != nil {
		return nil, err
	}
	pending := &accept.Pending{Limit: len(l.nodes) + spareCallers}
	serveOne := func(conn net.Conn) {
		_ = conn.SetDeadline(time.Now().Add(l.backend.site.timeout)) // fails only on a closed connection
		release := pending.Add(conn)
		l.workers.Go(func() {
			kept := false
			keep := func() {
				kept = true
				release()
			}
			if err := handle(conn.(*net.TCPConn), keep); err != nil {
				l.backend.log.Debug("refused a connection", "from", conn.RemoteAddr(), "error", err)
			}
			if !kept {
				release()
				conn.Close()
			}
		})
	}
	l.workers.Go(func() {
		defer pending.Close()
		err := accept.Loop(l.life, watchedListener{listener, &l.outOfDescriptors}, l.backend.log, serveOne)
		if err != nil && !errors.Is(err, net.ErrClosed) {
			l.backend.log.Warn("cannot accept the nodes' connections", "error", err)
		}
	})
	return listener, nil
}

// A watchedListener remembers that a node called when there was no descriptor
// for it, which would otherwise look like a firewall.
type watchedListener struct {
	net.Listener
	outOfDescriptors *atomic.Bool
}

func (w watchedListener) Accept() (net.Conn, error) {
	conn, err := w.Listener.Accept()
	if errkind.OutOfDescriptors(err) {
		w.outOfDescriptors.Store(true)
	}
	return conn, err
}

// listenWithin listens on all addresses, since each node calls back to
// whichever one the request to it came from.
func listenWithin(ports portRange) (listener net.Listener, err error) {
	start := rand.IntN(ports.size())
	for i := range ports.size() {
		port := int(ports.first) + (start+i)%ports.size()
		listener, err = net.Listen("tcp", ":"+strconv.Itoa(port))
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	switch {
	case err == nil:
		return listener, nil
	case errkind.OutOfDescriptors(err):
		return nil, fmt.Errorf("cannot open a port: %w; %s", plain(err), descriptorHint)
	case ports.first != 0:
		return nil, fmt.Errorf("no free port in SrunPortRange %d-%d: %w", ports.first, ports.last, plain(err))
	}
	return nil, fmt.Errorf("cannot open a port: %w", plain(err))
}

func portOf(listener net.Listener) uint16 { return uint16(listener.Addr().(*net.TCPAddr).Port) }
