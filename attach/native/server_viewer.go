package native

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/syncx"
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
	record    *viewerRecord
	raw       net.Conn // beneath TLS; closing it never blocks
	conn      *watchedConn
	frames    *wire.Reader
	wakeup    syncx.Wakeup
	heartbeat time.Duration
	control   bool
	lossless  bool

	// For the sending goroutine alone.
	out          []byte
	told         []progress
	acked        uint64
	toldHandover bool
	nextStream   int

	// Guarded by Step.mu.
	cursors     []int64 // the next offset to send of each stream
	farewell    *time.Timer
	saidGoodbye bool
}

func (v *viewer) serve() error {
	defer v.step.running.Done()
	if v.lossless {
		v.step.updatePace()
		defer v.step.updatePace()
	}
	defer v.leave()
	if _, err := v.conn.Write(v.out); err != nil {
		return err
	}
	if err := v.readSubscriptions(); err != nil {
		return err
	}
	// The kernel reports the death of a local viewer. One that is merely stopped
	// may stay, unless the job waits for it.
	if !v.isLocal() || v.lossless {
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
	finished := v.send(gone)
	if finished && v.isLocal() {
		v.leave()
	}
	<-gone
	if errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

func (v *viewer) isLocal() bool { return isUnix(v.raw.LocalAddr()) }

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
		// A viewer of the manager before can be ahead of what we have been told so far.
		if offset > v.step.streams[i].kept.End() && v.step.recoveredAt.IsZero() {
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
		if frame.Type == wire.TypeGoodbye {
			v.step.mu.Lock()
			v.saidGoodbye = true
			v.step.mu.Unlock()
			return nil
		}
		if err := v.handle(frame); err != nil {
			return err
		}
	}
}

func (v *viewer) handle(frame wire.Frame) error {
	switch frame.Type {
	case wire.TypeInput:
		var m wire.Input
		if err := m.Decode(frame.Payload); err != nil {
			return err
		}
		if err := v.checkControl(m.Tasks); err != nil {
			return err
		}
		return v.queueInput(m)
	case wire.TypeResize:
		var m wire.Resize
		if err := m.Decode(frame.Payload); err != nil {
			return err
		}
		return v.apply(m.Tasks, func(ctx context.Context, t *Task) error {
			return t.resize(ctx, attach.WindowSize{Rows: m.Rows, Columns: m.Columns})
		})
	case wire.TypeSignal:
		var m wire.Signal
		if err := m.Decode(frame.Payload); err != nil {
			return err
		}
		return v.apply(m.Tasks, func(ctx context.Context, t *Task) error {
			return t.signal(ctx, syscall.Signal(m.Number))
		})
	}
	return nil
}

// apply acts on each task, and fails only if the viewer had no right to ask.
func (v *viewer) apply(tasks []uint16, action func(context.Context, *Task) error) error {
	if err := v.checkControl(tasks); err != nil {
		return err
	}
	cfg := &v.step.server.cfg
	ctx, cancel := context.WithTimeout(v.record.inputCtx, cfg.Timeout)
	defer cancel()
	for _, index := range tasks {
		task := v.step.tasks[index]
		if err := action(ctx, task); err != nil {
			cfg.Logger.Debug("viewer's request had no effect", "step", v.step.id, "task", task.id, "error", err)
		}
	}
	return nil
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
