package slurm

import (
	"container/list"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"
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
	l.workers.Go(func() {
		<-l.life.Done()
		listener.Close()
	})
	l.workers.Go(func() {
		waiting := callers{limit: len(l.nodes) + spareCallers}
		defer waiting.closeAll()
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil { // most likely out of descriptors, which may pass
				l.backend.log.Warn("cannot accept a node's connection", "error", err)
				_ = sleep(l.life, 100*time.Millisecond) // a closed link fails the next Accept
				continue
			}
			_ = conn.SetDeadline(time.Now().Add(l.backend.site.timeout)) // fails only on a closed connection
			place := waiting.add(conn)
			l.workers.Go(func() {
				kept := false
				if err := handle(conn.(*net.TCPConn), func() { kept = true; waiting.remove(place) }); err != nil {
					l.backend.log.Debug("refused a connection", "from", conn.RemoteAddr(), "error", err)
				}
				if !kept {
					waiting.remove(place)
					conn.Close()
				}
			})
		}
	})
	return listener, nil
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
	if err != nil && ports.first != 0 {
		return nil, fmt.Errorf("no free port in SrunPortRange %d-%d: %w", ports.first, ports.last, err)
	}
	return listener, err
}

func portOf(listener net.Listener) uint16 { return uint16(listener.Addr().(*net.TCPAddr).Port) }

// callers are the connections that have not yet proved who they are. A node
// does so at once, so when there are too many, the oldest has to go.
type callers struct {
	limit int
	mu    sync.Mutex
	conns list.List
}

func (c *callers) add(conn net.Conn) *list.Element {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conns.Len() >= c.limit {
		c.conns.Remove(c.conns.Front()).(net.Conn).Close()
	}
	return c.conns.PushBack(conn)
}

func (c *callers) remove(place *list.Element) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conns.Remove(place)
}

func (c *callers) closeAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for place := c.conns.Front(); place != nil; place = place.Next() {
		place.Value.(net.Conn).Close()
	}
}
