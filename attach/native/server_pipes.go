package native

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"reflect"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/stdio"
)

// A taskConnection is the pipes or the terminal that [Step.Connect] gave a task.
// Only process changes once Connect has returned.
type taskConnection struct {
	stdio.Wiring
	writers [2]io.Writer // the manager's
	relays  []*stdio.Relay
	process atomic.Pointer[os.Process]
}

func openConnection(cmd *exec.Cmd, cfg TaskConfig, uid uint32) (*taskConnection, error) {
	wiring, err := stdio.Wire(stdio.Wanted{
		Terminal: cfg.Terminal, Rows: cfg.Size.Rows, Columns: cfg.Size.Columns, Input: cmd.Stdin == nil, Output: true, Owner: uid,
	})
	return &taskConnection{Wiring: wiring, writers: managersWriters(cmd)}, err
}

func (c *taskConnection) handTo(cmd *exec.Cmd) {
	if c.Terminal != nil {
		var attr syscall.SysProcAttr
		if cmd.SysProcAttr != nil {
			attr = *cmd.SysProcAttr // a copy, since tasks may share one
		}
		// A new session is a new process group too, and asking for both fails.
		attr.Setsid, attr.Setpgid, attr.Setctty, attr.Ctty = true, false, true, 0
		cmd.SysProcAttr = &attr
	}
	if c.TaskEnds[0] != nil {
		cmd.Stdin = c.TaskEnds[0]
	}
	cmd.Stdout, cmd.Stderr = c.TaskEnds[1], c.TaskEnds[2]
}

// release closes all but our ends of the output, whose relays catch up at the given time.
func (c *taskConnection) release(at time.Time) {
	c.Exited()
	for _, relay := range c.relays {
		relay.Interrupt(at)
	}
}

func (c *taskConnection) writeError() error {
	var errs []error
	for _, relay := range c.relays {
		errs = append(errs, relay.Err())
	}
	for i, w := range c.writers {
		guarded, isGuarded := w.(*guardedWriter)
		isRepeat := i > 0 && w == c.writers[0]
		if isGuarded && !isRepeat && guarded.failure.Load() != nil {
			errs = append(errs, *guarded.failure.Load())
		}
	}
	return errors.Join(errs...)
}

func (c *taskConnection) writeInput(ctx context.Context, data []byte) error {
	if c.Input == nil {
		return nil
	}
	return c.Input.WriteInput(ctx, data)
}

func (c *taskConnection) closeInput(ctx context.Context) error {
	if c.Input == nil {
		return nil
	}
	return c.Input.CloseInput(ctx)
}

func (c *taskConnection) resize(_ context.Context, size attach.WindowSize) error {
	return c.Terminal.Resize(size.Rows, size.Columns)
}

// signal goes through os.Process, which never hits a later holder of the pid.
func (c *taskConnection) signal(_ context.Context, sig syscall.Signal) error {
	process := c.process.Load()
	if process == nil {
		return os.ErrProcessDone
	}
	return process.Signal(sig)
}

func managersWriters(cmd *exec.Cmd) [2]io.Writer {
	stdout := guard(cmd.Stdout)
	isShared := cmd.Stdout != nil && reflect.ValueOf(cmd.Stdout).Comparable() && cmd.Stdout == cmd.Stderr
	if isShared {
		return [2]io.Writer{stdout, stdout}
	}
	return [2]io.Writer{stdout, guard(cmd.Stderr)}
}

// guard leaves a file as it is, so that the task fares as if it wrote there itself.
func guard(w io.Writer) io.Writer {
	_, isFile := w.(*os.File)
	if w == nil || isFile {
		return w
	}
	return &guardedWriter{w: w}
}

// A guardedWriter gives a writer of the manager's one write at a time, as os/exec
// promises, and none after a failure. The task never learns of that failure.
type guardedWriter struct {
	mu      sync.Mutex // held during a write
	w       io.Writer
	failure atomic.Pointer[error]
}

func (g *guardedWriter) Write(data []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.failure.Load() == nil {
		if _, err := g.w.Write(data); err != nil {
			g.failure.Store(new(err))
		}
	}
	return len(data), nil
}
