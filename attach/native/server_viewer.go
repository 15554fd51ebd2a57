package native

import (
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

const unsubscribed = -1

// progress is how much a viewer has been told of a task.
type progress uint8

const (
	toldStart progress = iota + 1
	toldExit
)

// A viewer is the server's end of one admitted connection.
type viewer struct {
	step      *Step
	seat      *seat
	raw       net.Conn // beneath TLS; closing it never blocks
	conn      *watchedConn
	frames    *wire.Reader
	wake      bell
	heartbeat time.Duration
	control   bool
	lossless  bool

	// For the sending goroutine alone.
	out   []byte
	told  []progress
	acked uint64
	turn  int // the stream that is served next

	// Guarded by Step.mu.
	cursors     []int64 // the next offset to send of each stream
	farewell    *time.Timer
	saidGoodbye bool
}

func (v *viewer) serve() error {
	defer v.step.running.Done()
	defer v.leave()
	if _, err := v.conn.Write(v.out); err != nil {
		return err
	}
	if err := v.readSubscriptions(); err != nil {
		return err
	}
	// The kernel reports the death of a local viewer. One that is merely stopped
	// may stay, unless the job waits for it.
	local := isUnix(v.raw.LocalAddr())
	if !local || v.lossless {
		v.conn.limit = v.step.server.cfg.Timeout
	}

	var err error
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		defer v.leave()
		err = v.receive()
	}()
	// Over TCP the viewer closes first: a heartbeat that met a closed socket
	// would reset the connection and destroy the output still on its way.
	if v.send(gone) && local {
		v.leave()
	}
	<-gone
	if errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

func (v *viewer) leave() {
	v.step.mu.Lock()
	defer v.step.mu.Unlock()
	v.step.removeViewer(v)
	if v.farewell != nil {
		v.farewell.Stop()
	}
}

func (v *viewer) readSubscriptions() error {
	cursors := slices.Repeat([]int64{unsubscribed}, len(v.step.streams))
	for {
		frame, err := v.frames.Next()
		if err != nil {
			return err
		}
		switch frame.Type {
		case wire.TypeStart:
			return v.subscribe(cursors)
		case wire.TypeSubscribe:
			var m wire.Subscribe
			if err := m.Decode(frame.Payload); err != nil {
				return err
			}
			if err := v.checkTasks([]uint16{m.Stream.Task}); err != nil {
				return err
			}
			cursors[streamIndex(m.Stream)] = m.Offset
		}
	}
}

func (v *viewer) subscribe(cursors []int64) error {
	v.step.mu.Lock()
	defer v.step.mu.Unlock()
	for i, offset := range cursors {
		if offset > v.step.streams[i].kept.end {
			return wire.Violation("offset %d is past the end of its stream", offset)
		}
	}
	v.cursors = cursors
	v.step.changed.Broadcast()
	return v.raw.SetDeadline(time.Time{})
}

func (v *viewer) receive() error {
	for {
		frame, err := v.frames.Next()
		if err != nil {
			return err
		}
		switch frame.Type {
		case wire.TypeGoodbye:
			v.step.mu.Lock()
			v.saidGoodbye = true
			v.step.mu.Unlock()
			return nil
		case wire.TypeInput:
			var m wire.Input
			if err = errors.Join(m.Decode(frame.Payload), v.checkControl(m.Tasks)); err == nil {
				err = v.queueInput(m)
			}
		case wire.TypeResize:
			var m wire.Resize
			if err = errors.Join(m.Decode(frame.Payload), v.checkControl(m.Tasks)); err == nil {
				v.apply(m.Tasks, func(t *Task) error { return t.Resize(attach.WindowSize{Rows: m.Rows, Columns: m.Columns}) })
			}
		case wire.TypeSignal:
			var m wire.Signal
			if err = errors.Join(m.Decode(frame.Payload), v.checkControl(m.Tasks)); err == nil {
				v.apply(m.Tasks, func(t *Task) error { return t.signal(syscall.Signal(m.Number)) })
			}
		}
		if err != nil {
			return err
		}
	}
}

func (v *viewer) apply(tasks []uint16, action func(*Task) error) {
	for _, index := range tasks {
		task := v.step.tasks[index]
		if err := action(task); err != nil {
			v.step.server.cfg.Logger.Debug("viewer's request had no effect", "step", v.step.id, "task", task.id, "error", err)
		}
	}
}

func (v *viewer) checkControl(tasks []uint16) error {
	if !v.control {
		return wire.Violation("a read-only viewer tried to control tasks")
	}
	return v.checkTasks(tasks)
}

func (v *viewer) checkTasks(tasks []uint16) error {
	for _, index := range tasks {
		if int(index) >= len(v.step.tasks) {
			return wire.Violation("there is no task at index %d", index)
		}
	}
	return nil
}
