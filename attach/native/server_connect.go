package native

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/stdio"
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

// Connect prepares cmd, which the caller then starts, to be the task with this
// id. Afterwards call [Task.Started], and [Task.Exited] in any case.
//
// Writers that cmd has as Stdout and Stderr go on getting every byte, and the
// task waits for them. If one is a pipe that its reader has closed, the task gets
// SIGPIPE. A Stdin that cmd has stays, and viewers' input is then dropped;
// otherwise the task reads what viewers and [Task.WriteInput] send.
//
// A task takes up to six descriptors until it has started, and three after. To
// be sure that a step fits, connect all of its tasks before starting any.
func (s *Step) Connect(id int, cmd *exec.Cmd, cfg TaskConfig) (*Task, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	task := s.findTask(id)
	var err error
	switch {
	case s.closed:
		err = fs.ErrClosed
	case task == nil:
		err = errors.New("it is not in the step's TaskIDs")
	case task.connection != nil:
		err = errors.New("it is already connected")
	case task.exited: // Shutdown has given up on it
		err = fs.ErrClosed
	case cmd.Process != nil:
		err = errors.New("the command has already started")
	case cfg.Terminal && cmd.Stdin != nil:
		err = errors.New("the command has a Stdin, and a terminal would replace it")
	default:
		err = task.connect(cmd, cfg)
	}
	if err != nil {
		return nil, fmt.Errorf("native: connecting task %d of step %s: %w", id, s.id, err)
	}
	return task, nil
}

func (t *Task) connect(cmd *exec.Cmd, cfg TaskConfig) error {
	c, err := openConnection(cmd, cfg, t.step.cfg.UID)
	if err != nil {
		return err
	}
	t.connection, t.control = c, c
	t.terminal, t.executable = cfg.Terminal, cmd.Path
	for i, stream := range t.streams {
		if c.Outputs[i] == nil {
			stream.ended = true
			continue
		}
		relay := stdio.NewRelay(c.Outputs[i], c.writers[i], stream.observe)
		c.relays = append(c.relays, relay)
		t.step.running.Go(func() { stream.runRelay(relay) })
	}
	c.handTo(cmd)
	t.step.notify()
	return nil
}

func (s *stream) observe(chunk []byte) {
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	if !s.ended {
		s.keep(context.Background(), chunk)
	}
}

// runRelay relays until the end of the output or of the step. The task's exit
// interrupts the relay and ends the stream. A child that the task left behind may
// write more, which only the manager gets.
func (s *stream) runRelay(relay *stdio.Relay) {
	defer relay.Close()
	for {
		outputEnded := relay.Run()
		s.step.mu.Lock()
		s.ended = true
		s.step.notify()
		stepClosed := s.step.closed
		s.step.mu.Unlock()
		if outputEnded || stepClosed {
			return
		}
	}
}

// Started reports the task's process, which viewers can then see and signal.
func (t *Task) Started(process *os.Process) {
	t.step.mu.Lock()
	defer t.step.mu.Unlock()
	t.connection.Started()
	if process != nil {
		t.connection.process.Store(process)
		t.pid = process.Pid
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
			t.connection.release(time.Now().Add(leftoverWait))
		}
		step.notify()
	}
	waitErr := await(ctx, &step.changed, t.isOver)
	if err := errors.Join(waitErr, t.connection.writeError()); err != nil {
		return fmt.Errorf("native: copying the output of task %d of step %s: %w", t.id, step.id, err)
	}
	return nil
}
