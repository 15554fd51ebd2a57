package cgroupacct

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/syncx"
)

// ErrSuspended is the error of adding a process to a step that is suspended.
var ErrSuspended = errors.New("the step is suspended")

// TaskSignaller is a [Group] that supports [Step.Pids] and [Step.SignalTask].
type TaskSignaller interface {
	// Pids lists the processes of a task, or of [jobstep.WholeStep], in order.
	Pids(task int) ([]int, error)
	SignalTask(ctx context.Context, task int, signal syscall.Signal) error
}

// Suspend freezes every process of the step until [Step.Resume] or [Step.Kill],
// also across a restart of the manager. The processes get no signal and cannot
// resist. SIGKILL for the whole step ends it. Other signals wait, except that v2
// and hybrid hosts let a process die of one that it does not handle. Suspending
// a suspended step changes nothing.
//
// It waits for any task that is being started, and then until all processes have
// stopped. If ctx ends first, or [Config.KillTimeout] where it has no deadline,
// the step is left running.
func (s *Step) Suspend(ctx context.Context) error {
	return s.wrap("suspend", s.change(ctx, func(ctx context.Context, group cgroupGroup) error { return group.Suspend(ctx) }))
}

// Resume lets a suspended step run again. For any other it changes nothing.
func (s *Step) Resume(ctx context.Context) error {
	if err := s.changing.Lock(ctx); err != nil {
		return s.wrap("resume", err)
	}
	defer s.changing.Unlock()
	return s.wrap("resume", s.withCgroups(cgroupGroup.Resume))
}

// Suspended reports whether the step is frozen. It asks the kernel, so it is right
// after [Node.Recover]. A step without cgroups never is, nor one that was killed.
func (s *Step) Suspended() (bool, error) {
	s.mu.RLock()
	ended := s.killed || s.released
	s.mu.RUnlock()
	if s.cgroups == nil || ended {
		return false, nil
	}
	suspended, err := s.cgroups.Suspended()
	return suspended, s.wrap("look at", err)
}

// Pids returns the processes of one task, or of [jobstep.WholeStep], in order. It
// leaves out those of a pid namespace that the caller cannot see. The error for
// a task that was never started matches [fs.ErrNotExist].
func (s *Step) Pids(task int) ([]int, error) {
	group, err := s.taskSignaller(task)
	if err != nil {
		return nil, s.wrap("list the processes of", err)
	}
	pids, err := group.Pids(task)
	return pids, s.wrap("list the processes of", err)
}

// SignalTask is [Step.Signal] for the processes of one task, or of [jobstep.WholeStep].
func (s *Step) SignalTask(ctx context.Context, task int, signal syscall.Signal) error {
	if task == jobstep.WholeStep {
		return s.Signal(ctx, signal)
	}
	group, err := s.taskSignaller(task)
	if err == nil {
		err = group.SignalTask(ctx, task, signal)
	}
	return s.wrapTask("signal", task, err)
}

func (s *Step) taskSignaller(task int) (TaskSignaller, error) {
	if _, err := s.account(task); err != nil {
		return nil, err
	}
	if s.isReleased() {
		return nil, errRemoved
	}
	group, ok := s.group.(TaskSignaller)
	if !ok {
		return nil, failure.Unsupported(s.node.driver.Name() + " cannot tell which processes a task has")
	}
	return group, nil
}

func (s *Step) isReleased() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.released
}

// withCgroups runs work on a step that has cgroups, and is not yet removed.
func (s *Step) withCgroups(work func(cgroupGroup) error) error {
	if s.cgroups == nil {
		return lacksCgroups(s.node.driver)
	}
	if s.isReleased() {
		return errRemoved
	}
	return work(s.cgroups)
}

func lacksCgroups(driver Driver) error {
	return failure.Unsupported("that needs jobacct_gather/cgroup, and the node has " + driver.Name())
}

// change runs work while no process joins the step. It counts as a join itself, so
// that the step is not removed beneath it.
func (s *Step) change(ctx context.Context, work func(context.Context, cgroupGroup) error) error {
	ctx, cancel := s.bounded(ctx)
	defer cancel()
	return s.withCgroups(func(group cgroupGroup) error {
		if err := s.changing.Lock(ctx); err != nil {
			return err
		}
		defer s.changing.Unlock()
		if err := s.beginJoin(); err != nil {
			return err
		}
		defer s.endJoin()
		pause := syncx.Backoff{Max: 50 * time.Millisecond}
		for s.joins() > 1 {
			if err := pause.Wait(ctx); err != nil {
				return errors.Join(errors.New("a task is still being started"), err)
			}
		}
		return work(ctx, group)
	})
}

func (s *Step) joins() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.joining
}

// admit is beginJoin for a new process, which must wait for a change to end.
func (s *Step) admit(ctx context.Context) error {
	if err := s.followJob(ctx); err != nil {
		return err
	}
	if err := s.changing.Lock(ctx); err != nil {
		return err
	}
	defer s.changing.Unlock()
	if err := s.beginJoin(); err != nil {
		return err
	}
	// The kernel is asked, because another program may have frozen or thawed the step.
	suspended, err := s.Suspended()
	if suspended {
		err = ErrSuspended
	}
	if err != nil {
		s.endJoin()
	}
	return err
}

// followJob puts the step under the limits that its job has got since [Node.Create].
func (s *Step) followJob(ctx context.Context) error {
	if s.cgroups == nil || !s.cgroups.MissesJobLimits() {
		return nil
	}
	return s.change(ctx, func(ctx context.Context, group cgroupGroup) error { return group.FollowJob(ctx) })
}
