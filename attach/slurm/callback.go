package slurm

import (
	"context"
	"crypto/sha256"
	"errors"
	"net"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// An arrival is a node's I/O connection, just past its greeting.
type arrival struct {
	conn     *net.TCPConn
	greeting slurmwire.Greeting
}

// A door admits I/O connections by their key. Each node has its own, good for
// one connection, so the key also says who is calling; the node id in a
// greeting cannot, as it repeats in a heterogeneous step.
type door struct {
	mu sync.Mutex
	// Keys are held as digests, so that the time of a lookup tells nothing of them.
	nodes map[[sha256.Size]byte]*node
	keys  map[*node][sha256.Size]byte
}

// expect makes key the only one that admits n.
func (d *door) expect(n *node, key string) {
	d.dismiss(n)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.nodes == nil {
		d.nodes, d.keys = make(map[[sha256.Size]byte]*node), make(map[*node][sha256.Size]byte)
	}
	digest := sha256.Sum256([]byte(key))
	d.nodes[digest], d.keys[n] = n, digest
}

// admit hands a connection to the node that waits for its key, calling keep first.
func (d *door) admit(a arrival, keep func()) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	digest := sha256.Sum256([]byte(a.greeting.Key))
	n, ok := d.nodes[digest]
	if !ok {
		return errors.New("the I/O key is wrong or used up")
	}
	delete(d.nodes, digest)
	keep()
	n.arrival <- a
	return nil
}

// dismiss stops waiting for n. A connection that nobody would read is closed,
// or it would block the job.
func (d *door) dismiss(n *node) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.nodes, d.keys[n])
	delete(d.keys, n)
	select {
	case a := <-n.arrival:
		a.conn.Close()
	default:
	}
}

func (l *link) greet(conn *net.TCPConn, keep func()) error {
	greeting, err := slurmwire.ReadGreeting(conn)
	if err != nil {
		return err
	}
	l.backend.log.Debug("greeting", "from", conn.RemoteAddr(), "node", greeting.Node, "stdouts", greeting.Stdouts, "stderrs", greeting.Stderrs)
	return l.door.admit(arrival{conn, greeting}, keep)
}

// receiveMessage takes one message from a node of g, and acknowledges it at
// once, however far behind the viewer is: the node waits for that, and
// complains in the job's stderr if it does not come.
func (l *link) receiveMessage(conn net.Conn, g group) error {
	message, err := slurmwire.ReadMessage(conn, slurmwire.MaxCallback)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(l.life, l.backend.site.timeout)
	defer cancel()
	uid, err := message.Verify(ctx, l.backend.auth)
	if err == nil {
		err = l.backend.checkSender(uid)
	}
	if err != nil {
		return err
	}
	if message.Type != slurmwire.TypeTaskExit {
		l.backend.log.Debug("ignored a message", "type", message.Type)
		return nil
	}
	exit, err := slurmwire.ParseTaskExit(message)
	if err != nil {
		return err
	}
	l.backend.log.Debug("task exit", "step", exit.Step, "tasks", exit.Tasks, "status", exit.Status)
	// Another step's exit is meant for an earlier user of this port. It is not
	// recorded, but the answer spares that step the wait.
	if exit.Step == l.step.id {
		l.recordExit(exit, g)
	}
	ack := slurmwire.CodeReply(message.Version, slurmwire.CodeOK)
	if err := ack.Sign(ctx, l.backend.auth); err != nil {
		return err
	}
	_, err = conn.Write(ack.Marshal())
	return err
}

func (l *link) recordExit(exit slurmwire.TaskExit, g group) {
	status := attach.StatusOf(syscall.WaitStatus(exit.Status))
	if exit.Status&0xff == slurmwire.StatusOutOfMemory {
		status = attach.Status{Known: true, Signal: syscall.SIGKILL, OutOfMemory: true}
	}
	for _, id := range exit.Tasks {
		if n := g[id]; n != nil && !n.tasks[n.byID[id]].exited.Swap(true) {
			l.backlog.Note(taskExited{n, n.byID[id], status})
		}
	}
}
