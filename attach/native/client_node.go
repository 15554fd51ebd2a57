package native

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// A node is the client's state for one server, across connections.
//
// One goroutine reads, and redials when the connection breaks. Each connection has
// another that writes. mu guards what those two share with the link's callers, who
// queue input; it is never held during a read or write.
type node struct {
	link   *link
	index  int
	addr   address
	viewer wire.Token

	// Set by the first attempt to connect.
	failure  error
	name     string
	instance wire.Token
	control  bool
	tasks    []remoteTask // by rising id

	// For the reading goroutine alone.
	cursors []int64 // the next offset to come of each stream
	exits   int
	// handedOver is set if the server has said that no unacknowledged input
	// reached the tasks, so that all of it can go to the next one.
	handedOver bool

	mu       sync.Mutex
	changed  sync.Cond
	conn     *connection
	retired  bool         // finished or lost
	unacked  []wire.Input // the first is frame number acked
	cost     int
	acked    uint64
	written  uint64
	controls [][]byte // frames that overtake input
}

// maxRedialPause is well below a server's usual Linger, for which a step that ended
// between two managers waits for its viewers.
const maxRedialPause = 500 * time.Millisecond

type remoteTask struct {
	id     int
	exited bool // for the reading goroutine alone

	// Guarded by node.mu.
	pid        int
	terminal   bool
	executable string
}

func newNode(l *link, index int, addr address) *node {
	n := &node{link: l, index: index, addr: addr, name: addr.host()}
	n.changed.L = &n.mu
	rand.Read(n.viewer[:])
	return n
}

func (n *node) retire() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.conn != nil {
		n.conn.hangUp()
	}
	n.retired, n.unacked, n.controls = true, nil, nil
	n.changed.Broadcast()
}

func (n *node) hasTerminal(tasks []uint16) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(tasks, func(i uint16) bool { return n.tasks[i].terminal })
}

// stream emits the node's events until its tasks have ended, or says why not.
func (n *node) stream(emit func(attach.Event)) error {
	if n.failure != nil {
		return n.failure
	}
	for i, offset := range n.cursors {
		if offset > 0 {
			e := n.event(attach.Gap, streamID(i))
			e.Missed, e.BeforeAttach = offset, true
			emit(e)
		}
	}
	for n.exits < len(n.tasks) {
		frame, err := n.conn.frames.Next()
		switch {
		case n.link.ctx.Err() != nil:
			return errDetached
		case err == nil:
			err = n.handle(frame, emit)
		case !errors.Is(err, wire.ErrProtocol):
			if err := n.resume(err, emit); err != nil {
				return err
			}
			continue
		}
		if err != nil {
			return fmt.Errorf("%s: %w", n.addr, err)
		}
	}
	n.sayGoodbye(n.conn)
	return nil
}

// resume redials for what is left of the timeout.
func (n *node) resume(cause error, emit func(attach.Event)) error {
	cfg := n.link.cfg
	n.conn.hangUp()
	cfg.Logger.Info("connection dropped; redialling", "node", n.name, "error", cause)
	if n.handedOver {
		n.handedOver = false
		n.resendInput()
	}
	deadline := time.Now().Add(cfg.Timeout)
	if errors.Is(cause, os.ErrDeadlineExceeded) { // half of it went by in silence
		deadline = deadline.Add(-cfg.Timeout / 2)
	}
	pauses := syncx.Backoff{First: 10 * time.Millisecond, Max: min(cfg.Timeout/16, maxRedialPause)}
	for {
		if err := pauses.Wait(n.link.ctx); err != nil {
			return errDetached
		}
		ctx, cancel := context.WithDeadline(n.link.ctx, deadline)
		err := n.connect(ctx)
		cancel()
		switch {
		case isRefusal(err, wire.TakingOver):
			// The node is alive, and its server will say when it gives up.
			deadline = time.Now().Add(cfg.Timeout)
		case isRefusal(err, wire.CannotResume) && n.hasInputInFlight():
			n.giveUpInputInFlight(emit)
			deadline = time.Now().Add(cfg.Timeout)
		case !errors.Is(err, attach.ErrUnreachable):
			return err
		case time.Until(deadline) <= pauses.Max: // no time for another attempt
			return err
		}
	}
}

func (n *node) event(kind attach.EventKind, id wire.StreamID) attach.Event {
	return attach.Event{Kind: kind, Task: attach.Task{Node: n.index, ID: n.tasks[id.Task].id}, Stream: attach.Stream(id.FD)}
}

func (n *node) handle(frame wire.Frame, emit func(attach.Event)) error {
	switch frame.Type {
	case wire.TypeOutput:
		var m wire.Output
		if err := m.Decode(frame.Payload); err != nil {
			return err
		}
		if err := n.advance(m.Stream, int64(len(m.Data))); err != nil {
			return err
		}
		e := n.event(attach.Output, m.Stream)
		e.Data = m.Data
		emit(e)
	case wire.TypeGap:
		var m wire.Gap
		if err := m.Decode(frame.Payload); err != nil {
			return err
		}
		if err := n.advance(m.Stream, m.Size); err != nil {
			return err
		}
		e := n.event(attach.Gap, m.Stream)
		e.Missed = m.Size
		emit(e)
	case wire.TypeExit:
		return n.handleExit(frame.Payload, emit)
	case wire.TypeTask:
		return n.handleStart(frame.Payload)
	case wire.TypeInputAck:
		return n.handleAck(frame.Payload)
	case wire.TypeHandover:
		n.handedOver = true
	case wire.TypeRefusal:
		return refusalError(frame.Payload)
	}
	return nil
}

func (n *node) advance(id wire.StreamID, size int64) error {
	i := streamIndex(id)
	if i >= len(n.cursors) || n.cursors[i] == unsubscribed || n.cursors[i]+size < 0 {
		return wire.Violation("unexpected output for the task at index %d", id.Task)
	}
	n.cursors[i] += size
	return nil
}

func (n *node) handleExit(payload []byte, emit func(attach.Event)) error {
	var m wire.Exit
	if err := m.Decode(payload); err != nil {
		return err
	}
	if int(m.Task) >= len(n.tasks) {
		return wire.Violation("there is no task at index %d", m.Task)
	}
	task := &n.tasks[m.Task]
	if !task.exited { // a resumed connection repeats exits
		task.exited = true
		n.exits++
		e := n.event(attach.TaskExit, wire.StreamID{Task: m.Task})
		e.Status = attach.Status{Known: m.Known, Code: int(m.Code), Signal: syscall.Signal(m.Signal), OutOfMemory: m.OutOfMemory}
		emit(e)
	}
	return nil
}

func (n *node) handleStart(payload []byte) error {
	var m wire.Task
	if err := m.Decode(payload); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.updateTask(m)
}

// updateTask is called with mu held.
func (n *node) updateTask(m wire.Task) error {
	if int(m.Index) >= len(n.tasks) || n.tasks[m.Index].id != int(m.ID) {
		return wire.Violation("task %d is not at index %d", m.ID, m.Index)
	}
	task := &n.tasks[m.Index]
	task.terminal = m.Terminal
	if m.PID != 0 { // a server that is taking over may not have heard of the start yet
		task.pid, task.executable = int(m.PID), m.Executable
	}
	return nil
}
