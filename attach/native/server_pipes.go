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
	input    stdio.Input     // nil if the command has its own Stdin
	terminal *stdio.Terminal // nil with pipes
	outputs  [2]*os.File     // our ends; a terminal has only the first
	taskEnds [3]*os.File     // the pipes' other ends, by descriptor
	writers  [2]io.Writer    // the manager's
	relays   []*stdio.Relay
	process  atomic.Pointer[os.Process]
}

func openConnection(cmd *exec.Cmd, cfg TaskConfig) (*taskConnection, error) {
	c := &taskConnection{writers: managersWriters(cmd)}
	if cfg.Terminal {
		terminal, err := stdio.OpenTerminal(cfg.Size.Rows, cfg.Size.Columns)
		if err != nil {
			return nil, err
		}
		c.input, c.terminal, c.outputs[0] = terminal, terminal, terminal.Output()
		return c, nil
	}
	if err := c.openPipes(cmd.Stdin == nil); err != nil {
		c.release(time.Now())
		closeFiles(c.outputs[:])
		return nil, err
	}
	return c, nil
}

func (c *taskConnection) openPipes(withStdin bool) error {
	if withStdin {
		input, taskEnd, err := stdio.OpenInputPipe()
		if err != nil {
			return err
		}
		c.input, c.taskEnds[0] = input, taskEnd
	}
	for i := range c.outputs {
		ours, taskEnd, err := stdio.OpenOutputPipe()
		if err != nil {
			return err
		}
		c.outputs[i], c.taskEnds[i+1] = ours, taskEnd
	}
	return nil
}

func (c *taskConnection) handTo(cmd *exec.Cmd, uid uint32) {
	files := c.taskEnds
	if c.terminal != nil {
		end := c.terminal.TaskEnd()
		files = [3]*os.File{end, end, end}
		var attr syscall.SysProcAttr
		if cmd.SysProcAttr != nil {
			attr = *cmd.SysProcAttr // a copy, since tasks may share one
		}
		// A new session is a new process group too, and asking for both fails.
		attr.Setsid, attr.Setpgid, attr.Setctty, attr.Ctty = true, false, true, 0
		cmd.SysProcAttr = &attr
	}
	// This lets a task that runs as another user open /dev/stdout and its like.
	// Only root can do it, and the task's descriptors work without it.
	for _, file := range files {
		if file != nil {
			_ = file.Chown(int(uid), -1)
		}
	}
	if files[0] != nil {
		cmd.Stdin = files[0]
	}
	cmd.Stdout, cmd.Stderr = files[1], files[2]
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		if file != nil {
			file.Close()
		}
	}
}

func (c *taskConnection) closeTaskEnds() { closeFiles(c.taskEnds[:]) }

// release closes all but our ends of the output, whose relays catch up at the given time.
func (c *taskConnection) release(at time.Time) {
	c.closeTaskEnds()
	if c.input != nil {
		c.input.Release()
	}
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
	if c.input == nil {
		return nil
	}
	return c.input.WriteInput(ctx, data)
}

func (c *taskConnection) closeInput(ctx context.Context) error {
	if c.input == nil {
		return nil
	}
	return c.input.CloseInput(ctx)
}

func (c *taskConnection) resize(_ context.Context, size attach.WindowSize) error {
	return c.terminal.Resize(size.Rows, size.Columns)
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
