package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Step is a manager's handle on a running step. It is safe for concurrent use.
//
// One goroutine takes the step through its life: start.go or recover.go sets it
// up, and end.go does the rest. The first group of fields is fixed once tasks may
// start. changing lets one Suspend, Resume or SetLimits run at a time, and saving
// one write of the state. They are taken in that order, and mu last.
type Step struct {
	sup         *Supervisor
	dir         *stepDir         // nil without a keeper process
	cgroup      *cgroupacct.Step // nil if it had gone when the step was recovered
	inProcess   *keeper.Keeper   // nil with a keeper process
	keeperExit  chan struct{}    // closed when it is reaped; nil unless this manager started the process
	lead        *keeper.Client
	attendances []*attendance
	hasRebooted bool // since an earlier manager began the step

	managed   context.Context // ends when this manager lets go of the step
	letGo     context.CancelFunc
	graceOver context.Context
	endGrace  context.CancelFunc
	stopNoted context.Context // ends when the keeper knows why the step is stopped
	noteStop  context.CancelFunc
	launched  chan struct{} // closed when no more tasks will start
	news      syncx.Wakeup  // from the keeper, for the step's goroutine

	isStored bool          // for the step's goroutine alone
	done     chan struct{} // closed when record and err are set
	record   Record
	err      error

	changing syncx.Mutex
	saving   sync.Mutex

	mu       sync.Mutex
	saved    savedState
	tasks    map[int]keeper.TaskState
	hasHeard bool        // the keeper has told all that went before
	unnoted  keeper.Stop // a stop that the keeper did not answer
}

func (s *Supervisor) newStep(saved savedState) *Step {
	step := &Step{
		sup: s, saved: saved, tasks: map[int]keeper.TaskState{},
		launched: make(chan struct{}), news: syncx.NewWakeup(), done: make(chan struct{}),
	}
	step.managed, step.letGo = context.WithCancel(context.Background())
	step.graceOver, step.endGrace = context.WithCancel(context.Background())
	step.stopNoted, step.noteStop = context.WithCancel(context.Background())
	for _, task := range saved.TaskStates {
		step.tasks[task.Task] = task
	}
	return step
}

// ID returns the step's id.
func (s *Step) ID() jobstep.StepID { return s.saved.ID }

// Note returns the step's [Spec.Note].
func (s *Step) Note() []byte { return slices.Clone(s.saved.Note) }

// Accounting returns the step's cgroups, for samples, pids, OOM events and control
// files. Leave starting, suspending and removing to the supervisor. ok is false
// for a recovered step whose cgroups had gone.
func (s *Step) Accounting() (step *cgroupacct.Step, ok bool) { return s.cgroup, s.cgroup != nil }

// Wait returns the step's record once it is stored and the step is removed. If ctx
// ends first, the step runs on.
//
// If storing or removing fails, the record comes beside that error, and the
// supervisor goes on trying. If the supervisor is closed first, the error matches
// [io/fs.ErrClosed].
func (s *Step) Wait(ctx context.Context) (Record, error) {
	select {
	case <-s.done:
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
	<-s.stop(jobstep.StepCancelled, cause, signal)
}

func (s *Step) cancelFor(ctx context.Context) {
	s.Cancel(syscall.SIGTERM, context.Cause(ctx).Error())
}

// stop has the keeper note the cause before any task can die of the signal.
func (s *Step) stop(state jobstep.StepState, cause string, signal syscall.Signal) (noted <-chan struct{}) {
	why := keeper.Stop{State: string(state), Cause: cause}
	s.mu.Lock()
	grace := s.saved.Grace
	if signal == syscall.SIGKILL || s.saved.Step.SuspendedAt != 0 {
		grace = 0
	}
	wasRunning := s.saved.Step.EndedAt == 0
	s.mu.Unlock()
	if grace == 0 {
		signal = 0 // the kill comes at once
	}

	// A keeper that is stuck in a start is freed by the kill, so that cannot wait long.
	noting, endNoting := context.WithTimeout(s.managed, keeperPatience/5)
	go func() {
		running, err := s.lead.Stop(noting, why, signal, grace)
		s.mu.Lock()
		if err != nil && wasRunning {
			s.unnoted = cmp.Or(s.unnoted, why)
		}
		s.mu.Unlock()
		endNoting()
		s.noteStop()
		if s.cgroup != nil && !s.saved.Cgroups {
			_ = s.cgroup.Sample(jobstep.WholeStep, new(jobstep.Usage)) // /proc has a peak only while its process lives
		}
		timer := time.AfterFunc(grace, s.endGrace)
		context.AfterFunc(s.managed, func() { timer.Stop() })
		if signal == 0 || (!running && err == nil) {
			return
		}
		if err := s.Signal(s.managed, jobstep.WholeStep, signal); err != nil {
			s.warn(err)
			return
		}
		_ = s.lead.Signalled() // a keeper that has gone sends nothing
	}()
	return noting.Done()
}

// Signal reaches every process of one task, or of [jobstep.WholeStep]. It does
// nothing once the step has ended.
func (s *Step) Signal(ctx context.Context, task int, signal syscall.Signal) error {
	return s.whileRunning("signal", func() error { return s.cgroup.SignalTask(ctx, task, signal) })
}

// WriteInput sends data to a task's stdin, and waits while the task is not ready
// for more. It takes [Spec.OpenStdin] or a terminal; data for any other task, or
// for one that has ended, is dropped.
func (s *Step) WriteInput(ctx context.Context, task int, data []byte) error {
	return s.whileRunning("write to", func() error { return s.lead.WriteInput(ctx, task, data) })
}

// CloseInput ends a task's stdin. On a terminal it types the end-of-file key.
func (s *Step) CloseInput(ctx context.Context, task int) error {
	return s.whileRunning("close the input of", func() error { return s.lead.CloseInput(ctx, task) })
}

// Resize sets the size of a task's terminal.
func (s *Step) Resize(ctx context.Context, task int, rows, columns uint16) error {
	return s.whileRunning("resize a terminal of", func() error { return s.lead.Resize(ctx, task, rows, columns) })
}

// Suspend freezes the step until [Step.Resume], also across a takeover. Its wall
// time and its watches pause. It needs cgroups.
func (s *Step) Suspend(ctx context.Context) error {
	return s.change(ctx, "suspend", func() error {
		// The clocks stop first and start last, so the job never pays for the change.
		err := s.setSuspended(ctx, true)
		if err == nil {
			err = s.cgroup.Suspend(ctx)
		}
		if err != nil {
			return errors.Join(err, s.matchFreezer())
		}
		return nil
	})
}

// Resume thaws a suspended step.
func (s *Step) Resume(ctx context.Context) error {
	return s.change(ctx, "resume", func() error {
		return errors.Join(s.cgroup.Resume(ctx), s.matchFreezer())
	})
}

// matchFreezer runs the clocks unless the kernel has the step frozen.
func (s *Step) matchFreezer() error {
	ctx, cancel := context.WithTimeout(s.managed, keeperPatience)
	defer cancel()
	frozen, err := s.cgroup.Suspended()
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return s.setSuspended(ctx, frozen)
}

func (s *Step) setSuspended(ctx context.Context, on bool) error {
	for _, a := range s.attendances {
		a.setSuspended(on)
	}
	return s.lead.Suspend(ctx, on)
}

// SetLimits replaces all of the step's limits. The record has the last ones.
func (s *Step) SetLimits(ctx context.Context, limits cgroupacct.Limits) error {
	return s.change(ctx, "limit", func() error {
		if err := s.cgroup.SetLimits(ctx, limits); err != nil {
			return err
		}
		s.mu.Lock()
		s.saved.Limits = s.sup.cfg.Node.Enforced(limits)
		s.mu.Unlock()
		s.warn(s.save(false))
		return nil
	})
}

// change waits for the launch, which a recovered step may still be in.
func (s *Step) change(ctx context.Context, action string, work func() error) error {
	return s.whileRunning(action, func() error {
		select {
		case <-s.launched:
		case <-ctx.Done():
			return ctx.Err()
		}
		if err := s.changing.Lock(ctx); err != nil {
			return err
		}
		defer s.changing.Unlock()
		return work()
	})
}

// whileRunning drops the error of a call that lost a race with the step's end,
// which no caller could have avoided.
func (s *Step) whileRunning(action string, work func() error) error {
	var err error
	switch {
	case s.hasEnded():
	case s.managed.Err() != nil:
		err = errClosed
	default:
		err = work()
	}
	if s.hasEnded() {
		return nil
	}
	return s.wrap(action, err)
}

func (s *Step) hasEnded() bool {
	isLost := s.isKeeperGone() && s.managed.Err() == nil
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cgroup == nil || s.saved.Step.EndedAt != 0 || s.saved.Record != nil || isLost
}

func (s *Step) wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("supervisor: %s step %s: %w", action, s.ID(), err)
}

func (s *Step) warn(err error) {
	if err != nil {
		s.sup.cfg.Logger.Warn(err.Error(), "step", s.ID())
	}
}
