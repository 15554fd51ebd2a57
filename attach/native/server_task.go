package native

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
)

// TaskConfig says how a task is connected. The zero value gives it pipes.
type TaskConfig struct {
	// Terminal gives the task a controlling terminal in a session of its own.
	// All of its output then counts as stdout, and cmd.Stdin must be nil.
	Terminal bool
	// Size is the terminal's first size; zero means 24 rows of 80 columns.
	Size attach.WindowSize
}

// leftoverWait is how long children that a task left behind can delay its exit.
const leftoverWait = time.Second

// A Task is one task of a [Step]. It is safe for concurrent use.
type Task struct {
	step    *Step
	id      int
	streams [2]*stream

	// Set once by Connect, under Step.mu.
	connected  bool
	terminal   bool
	executable string
	files      stdio

	// Guarded by Step.mu.
	process *os.Process
	pid     int
	exited  bool
	status  attach.Status

	inputTurn chan struct{} // a lock whose wait can be cancelled; guards midLine
	midLine   bool
}

func newTask(step *Step, id, share int) *Task {
	t := &Task{step: step, id: id, inputTurn: make(chan struct{}, 1)}
	for i := range t.streams {
		t.streams[i] = &stream{task: t, kept: ring{limit: share}}
	}
	return t
}

// Connect prepares cmd, which the caller then starts, to be the task with this
// id. Afterwards call [Task.Started], and [Task.Exited] in any case.
//
// Writers that cmd has as Stdout and Stderr go on getting every byte, and the
// task waits for them. A Stdin that cmd has stays, and viewers' input is then
// dropped; otherwise the task reads what viewers and [Task.WriteInput] send.
func (s *Step) Connect(id int, cmd *exec.Cmd, cfg TaskConfig) (*Task, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	index, found := slices.BinarySearch(s.cfg.TaskIDs, id)
	var err error
	switch {
	case s.closed || found && s.tasks[index].exited && !s.tasks[index].connected:
		err = fs.ErrClosed
	case !found:
		err = errors.New("it is not in the step's TaskIDs")
	case s.tasks[index].connected:
		err = errors.New("it is already connected")
	case cmd.Process != nil:
		err = errors.New("the command has already started")
	case cfg.Terminal && cmd.Stdin != nil:
		err = errors.New("the command has a Stdin, and a terminal would replace it")
	default:
		err = s.tasks[index].connect(cmd, cfg)
	}
	if err != nil {
		return nil, fmt.Errorf("native: connecting task %d of step %s: %w", id, s.id, err)
	}
	return s.tasks[index], nil
}

func (t *Task) connect(cmd *exec.Cmd, cfg TaskConfig) (err error) {
	var files stdio
	if cfg.Terminal {
		err = files.openTerminal(cfg.Size)
	} else {
		err = files.openPipes(cmd.Stdin == nil)
	}
	if err != nil {
		closeAll(files.ours)
		closeAll(files.theirs)
		return err
	}
	t.connected, t.terminal, t.executable, t.files = true, cfg.Terminal, cmd.Path, files
	for i, w := range managerWriters(cmd) {
		stream := t.streams[i]
		stream.file, stream.copy = files.ours[i+1], w
		if stream.settled = stream.file == nil; !stream.settled {
			t.step.running.Go(stream.pump)
		}
	}
	files.giveTo(t.step.cfg.UID)
	files.handTo(cmd, cfg.Terminal)
	t.step.notify()
	return nil
}

// Started reports the task's process, which viewers can then see and signal.
func (t *Task) Started(process *os.Process) {
	t.step.mu.Lock()
	defer t.step.mu.Unlock()
	// A terminal that nobody holds open reads as ended, yet its task can open
	// /dev/tty again and would then block. So we hold it until the exit.
	if !t.terminal {
		closeAll(t.files.theirs)
	}
	if process != nil {
		t.process, t.pid = process, process.Pid
	}
	t.step.notify()
}

// Exited reports how the task ended, or that it could not be started. Only the
// first status counts.
//
// Like [exec.Cmd.Wait], it waits until the manager's writers have the task's
// output, and returns their first error. It waits one second for children that
// keep the output open; what they write later goes to those writers alone.
func (t *Task) Exited(ctx context.Context, status attach.Status) error {
	step := t.step
	step.mu.Lock()
	defer step.mu.Unlock()
	if !t.exited {
		t.exited, t.status = true, status
		if !step.closed {
			t.release(time.Now().Add(leftoverWait))
		}
		step.notify()
	}
	err := await(ctx, &step.changed, t.isOver)
	if err = errors.Join(err, t.streams[0].copyErr, t.streams[1].copyErr); err != nil {
		return fmt.Errorf("native: copying the output of task %d of step %s: %w", t.id, step.id, err)
	}
	return nil
}

// release closes all but our ends of the output, whose pumps catch up at the given time.
func (t *Task) release(at time.Time) {
	closeAll(t.files.theirs)
	closeAll([3]*os.File{t.files.ours[0]})
	for _, stream := range t.streams {
		stream.interrupt(at)
	}
}

func (t *Task) disconnect() { t.release(time.Now()) }

// abandon ends, with an unknown status, a task that was never connected.
func (t *Task) abandon() {
	t.exited, t.streams[0].settled, t.streams[1].settled = true, true, true
}

func (t *Task) isOver() bool { return t.exited && t.streams[0].settled && t.streams[1].settled }

func (t *Task) isStarting() bool { return t.pid == 0 && !t.exited }

// WriteInput sends the manager's own data to the task's stdin, waiting while
// the task is not ready for more. Data for a task that has ended, or whose stdin
// is closed, is dropped.
func (t *Task) WriteInput(ctx context.Context, data []byte) error {
	return t.withInput(ctx, func(stdin *os.File) error {
		if len(data) > 0 {
			t.midLine = data[len(data)-1] != '\n' && data[len(data)-1] != '\r'
		}
		return writeUntilDone(ctx, stdin, data)
	})
}

// CloseInput ends the task's stdin. On a terminal it types the end-of-file key.
func (t *Task) CloseInput(ctx context.Context) error {
	return t.withInput(ctx, func(stdin *os.File) error {
		if !t.terminal {
			return stdin.Close()
		}
		keys, err := endOfInput(stdin, t.midLine)
		if err != nil {
			return os.ErrClosed
		}
		t.midLine = false
		return writeUntilDone(ctx, stdin, keys)
	})
}

func (t *Task) withInput(ctx context.Context, use func(stdin *os.File) error) error {
	step := t.step
	step.mu.Lock()
	err := await(ctx, &step.changed, func() bool { return t.connected || t.exited || step.closed })
	if step.closed {
		err = fs.ErrClosed
	}
	stdin := t.files.ours[0]
	step.mu.Unlock()
	if err == nil && stdin != nil {
		select {
		case t.inputTurn <- struct{}{}:
			if err = use(stdin); isGone(err) {
				err = nil
			}
			<-t.inputTurn
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		return fmt.Errorf("native: stdin of task %d of step %s: %w", t.id, step.id, err)
	}
	return nil
}

func writeUntilDone(ctx context.Context, file *os.File, data []byte) error {
	defer context.AfterFunc(ctx, func() { _ = file.SetWriteDeadline(time.Now()) })()
	for {
		// The deadline may be left over from another caller's context.
		_ = file.SetWriteDeadline(time.Time{})
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := file.Write(data)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		data = data[n:]
	}
}

// Resize sets the size of the task's terminal, unless the task has ended.
func (t *Task) Resize(size attach.WindowSize) error {
	t.step.mu.Lock()
	defer t.step.mu.Unlock()
	var err error
	switch {
	case t.step.closed:
		err = fs.ErrClosed
	case !t.terminal:
		err = attach.ErrNoTerminal
	case !t.exited:
		err = setWindowSize(t.files.ours[0], size)
	}
	if err != nil {
		return fmt.Errorf("native: resizing task %d of step %s: %w", t.id, t.step.id, err)
	}
	return nil
}

// signal goes through os.Process, which never hits a later holder of the pid.
func (t *Task) signal(sig syscall.Signal) error {
	t.step.mu.Lock()
	defer t.step.mu.Unlock()
	if t.process == nil || t.exited {
		return os.ErrProcessDone
	}
	return t.process.Signal(sig)
}
