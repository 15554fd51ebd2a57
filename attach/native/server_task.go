package native

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/jobstep/jobstep/attach"
)

// A Task is one task of a [Step]. It is safe for concurrent use.
type Task struct {
	step    *Step
	id      int
	streams [2]*stream

	// Guarded by Step.mu.
	control    taskControl // nil until the task can be reached
	connection *taskConnection
	terminal   bool
	executable string
	pid        int
	exited     bool
	status     attach.Status
}

// taskControl acts on a task: through the pipes that [Step.Connect] made, or
// through the supervisor of an attended step. Its methods are called without Step.mu.
type taskControl interface {
	writeInput(ctx context.Context, data []byte) error
	closeInput(ctx context.Context) error
	resize(ctx context.Context, size attach.WindowSize) error
	signal(ctx context.Context, sig syscall.Signal) error
}

// end ends a task of which nothing more will be heard. Its status stays
// unknown unless it was set.
func (t *Task) end() {
	t.exited = true
	for _, stream := range t.streams {
		stream.ended = true
	}
}

func (t *Task) isOver() bool { return t.exited && t.streams[0].ended && t.streams[1].ended }

func (t *Task) isStarting() bool { return t.pid == 0 && !t.exited }

// WriteInput sends the manager's own data to the task's stdin, waiting while
// the task is not ready for more. Data for a task that has ended, or whose stdin
// is closed, is dropped.
func (t *Task) WriteInput(ctx context.Context, data []byte) error {
	return t.managersInput(ctx, data, false)
}

// CloseInput ends the task's stdin. On a terminal it types the end-of-file key,
// and does so again whenever the task has read it, until more input comes.
func (t *Task) CloseInput(ctx context.Context) error { return t.managersInput(ctx, nil, true) }

func (t *Task) managersInput(ctx context.Context, data []byte, end bool) error {
	err := fs.ErrClosed
	if !t.step.isClosed() {
		err = t.deliverInput(ctx, data, end)
	}
	if err != nil {
		return fmt.Errorf("native: stdin of task %d of step %s: %w", t.id, t.step.id, err)
	}
	return nil
}

// deliverInput waits for a task that cannot be reached yet.
func (t *Task) deliverInput(ctx context.Context, data []byte, end bool) error {
	step := t.step
	step.mu.Lock()
	err := await(ctx, &step.changed, func() bool { return t.control != nil || t.exited || step.closed })
	control, exited := t.control, t.exited
	step.mu.Unlock()
	switch {
	case err != nil:
		return err
	case exited:
		return nil
	case control == nil:
		return fs.ErrClosed
	}
	if len(data) > 0 {
		err = control.writeInput(ctx, data)
	}
	if err == nil && end {
		err = control.closeInput(ctx)
	}
	return err
}

// Resize sets the size of the task's terminal, unless the task has ended.
func (t *Task) Resize(size attach.WindowSize) error { return t.resize(context.Background(), size) }

func (t *Task) resize(ctx context.Context, size attach.WindowSize) error {
	t.step.mu.Lock()
	closed, terminal, exited, control := t.step.closed, t.terminal, t.exited, t.control
	t.step.mu.Unlock()
	var err error
	switch {
	case closed:
		err = fs.ErrClosed
	case !terminal:
		err = attach.ErrNoTerminal
	case control != nil && !exited:
		err = control.resize(ctx, size)
	}
	if err != nil {
		return fmt.Errorf("native: resizing task %d of step %s: %w", t.id, t.step.id, err)
	}
	return nil
}

func (t *Task) signal(ctx context.Context, sig syscall.Signal) error {
	t.step.mu.Lock()
	exited, control := t.exited, t.control
	t.step.mu.Unlock()
	if control == nil || exited {
		return os.ErrProcessDone
	}
	return control.signal(ctx, sig)
}
