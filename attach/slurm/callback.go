package slurm

import (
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

// A keyTable admits I/O connections by their key. Each node has its own, good for
// one connection, so the key also says who is calling; the node id in a
// greeting cannot, as it repeats in a heterogeneous step.
type keyTable struct {
	mu sync.Mutex // guards both maps, and the sending of an arrival
	// Keys are held as digests, so that the time of a lookup tells nothing of them.
	nodes map[[sha256.Size]byte]*node
	keys  map[*node][sha256.Size]byte
}

// expect makes key the only one that admits n.
func (t *keyTable) expect(n *node, key string) {
	t.forget(n)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.nodes == nil {
		t.nodes, t.keys = make(map[[sha256.Size]byte]*node), make(map[*node][sha256.Size]byte)
	}
	digest := sha256.Sum256([]byte(key))
	t.nodes[digest], t.keys[n] = n, digest
}

// admit hands a connection to the node that waits for its key, calling keep first.
func (t *keyTable) admit(a arrival, keep func()) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	digest := sha256.Sum256([]byte(a.greeting.Key))
	n, ok := t.nodes[digest]
	if !ok {
		return errors.New("the I/O key is wrong or used up")
	}
	delete(t.nodes, digest)
	keep()
	n.arrival <- a
	return nil
}

// forget stops waiting for n. A connection that nobody would read is closed,
// or it would block the job.
func (t *keyTable) forget(n *node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.nodes, t.keys[n])
	delete(t.keys, n)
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
	return l.keys.admit(arrival{conn, greeting}, keep)
}

// receiveMessage takes one message from a node of g, and acknowledges it at
// once, however far behind the viewer is: the node waits for that, and
// complains in the job's stderr if it does not come.
func (l *link) receiveMessage(conn net.Conn, g group) error {
	message, err := slurmwire.ReadMessage(conn, slurmwire.MaxCallback)
	if err != nil {
		return err
	}
	if err := l.backend.verify(l.life, message); err != nil {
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
	version := message.Version
	if exit.Step == l.step.id {
		l.recordExit(exit, g)
		version = l.step.answerVersion(version)
	}
	ack := slurmwire.CodeReply(version, slurmwire.CodeOK)
	if err := l.backend.sign(l.life, &ack); err != nil {
		return err
	}
	_, err = conn.Write(ack.Marshal())
	return err
}

// answerVersion returns the version in which to answer a slurmstepd's message.
// One that was started before an upgrade labels its messages with our version,
// but cannot read it, and would fill the job's stderr with errors.
func (s step) answerVersion(labelled slurmwire.Version) slurmwire.Version {
	if s.StartVersion == 0 {
		return labelled
	}
	return min(labelled, s.StartVersion)
}

func (l *link) recordExit(exit slurmwire.TaskExit, g group) {
	status := attach.StatusOf(syscall.WaitStatus(exit.Status))
	if exit.Status&0xff == slurmwire.StatusOutOfMemory {
		status = attach.Status{Known: true, Signal: syscall.SIGKILL, OutOfMemory: true}
	}
	for _, id := range exit.Tasks {
		n := g[id]
		if n == nil {
			continue
		}
		isRepeat := n.tasks[n.byID[id]].exited.Swap(true)
		if !isRepeat {
			l.backlog.Note(taskExited{n, n.byID[id], status})
		}
	}
}
