package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
)

// Step is a manager's handle on a running step. It is safe for concurrent use.
//
// Each call that acts on the step has either happened or not, whenever the manager
// dies. One that comes after the step's end does nothing.
type Step struct {
	// One goroutine, in run.go, gives each event to life.Next and has the effects
	// carried out. The methods here send it an event, or read its state under mu.

	id      jobstep.StepID
	effects *effects
	job     *Job // nil unless the step stands for one
	events  chan life.Event

	announced chan struct{} // closed when startErr is set
	startErr  error
	settled   chan struct{} // closed when record and err are set
	record    Record
	err       error
	gone      chan struct{} // closed when the goroutine takes no more events

	mu       sync.Mutex
	life     life.Step
	wishes   map[uint64]caller
	lastWish uint64
}

// caller waits for the answer to a wish.
type caller struct {
	ctx    context.Context
	answer chan error
}

// ID returns the step's id.
func (s *Step) ID() jobstep.StepID { return s.id }

// Note returns the step's [Spec.Note].
func (s *Step) Note() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.life.Note)
}

// Accounting returns the step's cgroups, for samples, pids, OOM events and control
// files. ok is false for a recovered step whose cgroups had gone.
func (s *Step) Accounting() (accounting *Accounting, ok bool) {
	if s.effects.cgroup == nil {
		return nil, false
	}
	return &Accounting{s.effects.cgroup}, true
}

// Wait returns the step's record once it is stored and the step is removed. If ctx
// ends first, the step runs on.
//
// If saving, storing or removing fails, the record comes beside that error, and the
// supervisor goes on trying. So it does beside an [*AttendantError] for each End
// that failed. If the supervisor is closed first, the error matches [io/fs.ErrClosed].
func (s *Step) Wait(ctx context.Context) (Record, error) {
	select {
	case <-s.settled:
		return s.record, s.wrap("end", s.err)
	case <-ctx.Done():
		return Record{}, s.wrap("wait for", ctx.Err())
	}
}

// Cancel sends signal to the step, and kills what is left after the grace. SIGKILL
// skips the grace, and so does a step that is suspended. Unless the step had ended,
// its record says [jobstep.StepCancelled] and the cause.
//
// It waits only for the keeper to take note, and at most two seconds. From then on
// the manager's death changes nothing.
func (s *Step) Cancel(signal syscall.Signal, cause string) {
	s.stop(jobstep.StepCancelled, cause, signal)
}

func (s *Step) stop(state jobstep.StepState, cause string, signal syscall.Signal) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	// The step's goroutine sees to a keeper that does not answer.
	_ = s.ask(ctx, "stop", wire.Request{Op: wire.OpStop, Stop: &wire.Stop{State: string(state), Cause: cause}, Signal: signal})
}

// Signal reaches every process of one task, or of [jobstep.WholeStep].
func (s *Step) Signal(ctx context.Context, task int, signal syscall.Signal) error {
	return s.ask(ctx, "signal", wire.Request{Op: wire.OpSignal, Task: task, Signal: signal})
}

// SignalFirst reaches only the first process of one task, or of each for
// [jobstep.WholeStep]. That is usually the job's script, as for scancel -b.
func (s *Step) SignalFirst(ctx context.Context, task int, signal syscall.Signal) error {
	return s.ask(ctx, "signal", wire.Request{Op: wire.OpSignal, Task: task, Signal: signal, FirstOnly: true})
}

// SetTime sets the whole wall time, counted from the start as [Spec.Time] is; 0 means
// no limit. Once it has returned nil, the change holds whatever becomes of the manager.
// It fails for a step that has ended or is in its grace.
func (s *Step) SetTime(ctx context.Context, whole time.Duration) error {
	if whole < 0 {
		return s.wrap("set the time of", errors.New("the wall time is negative"))
	}
	return s.ask(ctx, "set the time of", wire.Request{Op: wire.OpSetTime, Time: whole})
}

// WriteInput sends data to a task's stdin, and waits while the task is not ready
// for more. It takes [Spec.OpenStdin] or a terminal; data for any other task, or
// for one that has ended, is dropped.
func (s *Step) WriteInput(ctx context.Context, task int, data []byte) error {
	// The request may outlive this call, and the caller's buffer with it.
	return s.ask(ctx, "write to", wire.Request{Op: wire.OpInput, Task: task, Data: slices.Clone(data)})
}

// CloseInput ends a task's stdin. On a terminal it types the end-of-file key.
func (s *Step) CloseInput(ctx context.Context, task int) error {
	return s.ask(ctx, "close the input of", wire.Request{Op: wire.OpCloseInput, Task: task})
}

// Resize sets the size of a task's terminal.
func (s *Step) Resize(ctx context.Context, task int, rows, columns uint16) error {
	return s.ask(ctx, "resize a terminal of", wire.Request{Op: wire.OpResize, Task: task, Rows: rows, Columns: columns})
}

// Suspend freezes the step until [Step.Resume], also across a takeover. Its wall
// time and its watches pause. It needs cgroups, and fails for a step in its grace.
func (s *Step) Suspend(ctx context.Context) error {
	return s.ask(ctx, "suspend", wire.Request{Op: wire.OpSuspend, On: true})
}

// Resume thaws a suspended step.
func (s *Step) Resume(ctx context.Context) error {
	if err := s.checkResume(); err != nil {
		return err
	}
	return s.ask(ctx, "resume", wire.Request{Op: wire.OpSuspend})
}

// SetLimits is [cgroupacct.Step.SetLimits]. The record has the limits as they were last.
func (s *Step) SetLimits(ctx context.Context, change cgroupacct.Limits) error {
	return s.wrap("limit", s.wish(ctx, life.Wish{Limits: &change}))
}

func (s *Step) ask(ctx context.Context, action string, request wire.Request) error {
	return s.wrap(action, s.wish(ctx, life.Wish{Request: request}))
}

func (s *Step) wish(ctx context.Context, wish life.Wish) error {
	answer := make(chan error, 1)
	s.mu.Lock()
	s.lastWish++
	wish.ID = s.lastWish
	s.wishes[wish.ID] = caller{ctx, answer}
	s.mu.Unlock()

	s.send(wish)
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-s.gone:
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case len(answer) > 0:
		return <-answer
	case s.life.Phase >= life.Draining && wish.Request.Op == wire.OpSetTime:
		return wire.ErrStopping
	case s.life.Phase >= life.Draining:
		return nil
	}
	return life.ErrClosed
}

func (s *Step) wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("supervisor: %s %s: %w", action, nameOf(s.id), err)
}

// control is the attendants' side of a step.
type control struct{ *Step }

func (c control) Stop(state jobstep.StepState, cause string) {
	switch state {
	case jobstep.StepFailed, jobstep.StepTimeout, jobstep.StepOutOfMemory, jobstep.StepStalled:
	default:
		state = jobstep.StepCancelled
	}
	c.stop(state, cause, syscall.SIGTERM)
}

// AttendantError is the failure of an attendant's Attend or End. After one of End,
// such as an epilog's, a manager may want to drain the node.
type AttendantError struct {
	// Attendant is its name.
	Attendant string
	Err       error
}

// Error returns the name and the text of Err.
func (e *AttendantError) Error() string { return fmt.Sprintf("%s: %v", e.Attendant, e.Err) }

// Unwrap returns Err.
func (e *AttendantError) Unwrap() error { return e.Err }
