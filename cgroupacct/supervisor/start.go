package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

// start returns a step beside an error if it came as far as the tasks. That step
// is being ended, and will have a record.
func (s *Supervisor) start(ctx context.Context, spec Spec) (*Step, error) {
	fail := func(err error) error { return fmt.Errorf("supervisor: start step %s: %w", spec.ID, err) }
	spec, err := spec.checked()
	if err != nil {
		return nil, fail(err)
	}
	plan, err := spec.plan()
	if err != nil {
		return nil, fail(err)
	}
	if err := s.reserve(spec.ID); err != nil {
		return nil, fail(err)
	}
	user := *spec.User
	user.Groups = slices.Clone(user.Groups)
	step := s.newStep(savedState{
		ID: spec.ID, User: user, FirstTask: spec.FirstTask, Tasks: spec.Tasks, Terminal: spec.Terminal,
		Limits: s.cfg.Node.Enforced(spec.Limits), Time: spec.Time, Grace: spec.Grace, Note: slices.Clone(spec.Note),
		Boot: launch.BootID(), Cgroups: s.hasCgroups(), Start: time.Now().UTC(), Attendants: map[string][]byte{},
	})

	prepareCtx, cancel := either(ctx, s.open)
	defer cancel()
	if err := step.prepare(prepareCtx, spec, plan); err != nil {
		err = errors.Join(err, step.remove())
		step.release()
		return nil, fail(err)
	}
	s.publish(step)
	err = step.launch(ctx)
	go step.supervise()
	if err != nil {
		return step, fail(err)
	}
	return step, nil
}

// either returns a context that has a's values, and ends with a or b.
func either(a, b context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(a)
	if b.Err() != nil {
		cancel(context.Cause(b))
	}
	stop := context.AfterFunc(b, func() { cancel(context.Cause(b)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// prepare does all that comes before the first task.
func (s *Step) prepare(ctx context.Context, spec Spec, plan *keeper.Plan) (err error) {
	s.connect(noKeeper())
	createCtx := ctx
	if s.sup.states != nil {
		if s.dir, err = s.sup.states.create(s.ID()); err != nil {
			return err
		}
		if err := s.save(false); err != nil {
			return err
		}
		createCtx = launch.ForKeeper(ctx)
	}
	s.cgroup, err = s.sup.cfg.Node.Create(createCtx, s.ID(), cgroupacct.StepConfig{
		UID: spec.User.UID, LeaderJob: spec.LeaderJob, Limits: spec.Limits, OOMKillsStep: spec.OOMKillsStep,
	})
	if err != nil {
		return err
	}
	if err := s.setUpKeeper(ctx, plan, keeper.Files{Stdin: spec.Stdin, Stdout: spec.Stdout, Stderr: spec.Stderr}); err != nil {
		return err
	}
	return s.attendFirst(ctx, spec.With)
}

func (s *Step) setUpKeeper(ctx context.Context, plan *keeper.Plan, files keeper.Files) (err error) {
	var conn io.ReadWriteCloser
	if s.dir == nil {
		conn, err = s.keepInProcess(files)
	} else {
		conn, err = s.spawnKeeper(ctx, plan, files)
	}
	if err != nil {
		return err
	}
	s.connect(conn)
	// A manager's program that does not know its role may run on and never answer.
	answerCtx, cancel := context.WithTimeout(ctx, 6*keeperPatience)
	defer cancel()
	if _, err := s.lead.Lead(answerCtx); err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return fmt.Errorf("%s did not answer as a keeper; it must be step-keeper, or call supervisor.KeepIfAsked first in main: %w", s.sup.cfg.Keeper, err)
	}
	return s.lead.Setup(ctx, plan)
}

// launch starts the tasks that have not started. If that fails it stops the step,
// unless the next manager will carry on with it.
func (s *Step) launch(ctx context.Context) error {
	defer close(s.launched)
	ctx, cancel := either(ctx, s.sup.open)
	defer cancel()
	// A start that is under way gets a moment to finish, so that a task which is
	// running is signalled like the rest.
	startCtx, abort := later(ctx, keeperPatience/5)
	defer abort()
	defer context.AfterFunc(s.graceOver, abort)()

	started := map[int]bool{}
	for _, task := range s.startedTasks() {
		started[task.Task] = true
	}
	observed := slices.ContainsFunc(s.attendances, (*attendance).observesOutput)
	var err error
	for _, task := range s.taskNumbers() {
		if err == nil && !started[task] {
			err = s.startTask(ctx, startCtx, task, observed)
		}
	}

	switch {
	case errors.Is(err, keeper.ErrStopping) || s.graceOver.Err() != nil:
		err = nil // the step was stopped meanwhile, and its record tells why
	case err != nil && s.isLeaving():
		return errClosed
	case err != nil && ctx.Err() != nil:
		err = fmt.Errorf("only %d of %d tasks were started: %w", len(s.startedTasks()), s.saved.Tasks, context.Cause(ctx))
		s.cancelFor(ctx)
	case errors.Is(err, syscall.ENOMEM): // as when the earlier tasks have filled the step's limit
		s.stop(jobstep.StepOutOfMemory, err.Error(), syscall.SIGKILL)
	case err != nil && !errors.Is(err, keeper.ErrGone):
		s.stop(jobstep.StepFailed, err.Error(), syscall.SIGKILL)
	}
	go s.endLaunch(err != nil)
	return err
}

// endLaunch lets the keeper reap. After a failure that must wait for the stop, or
// the keeper would take the tasks that did start for the whole step.
func (s *Step) endLaunch(afterStop bool) {
	if afterStop {
		select {
		case <-s.stopNoted.Done():
		case <-s.lead.Done():
		}
	}
	_ = s.lead.Launched(s.managed) // the step's goroutine sees a keeper that has gone
}

func (s *Step) startTask(ctx, startCtx context.Context, task int, observed bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	start := func(at launch.Placement) (pid int, err error) {
		pid, err = s.lead.Start(startCtx, task, at, observed)
		if errors.Is(err, keeper.ErrGone) {
			return s.startedBeforeLoss(task, err)
		}
		return pid, err
	}
	if s.dir != nil {
		return s.account(startCtx, task, start)
	}
	_, err := start(launch.Placement{}) // the keeper's code calls the step's Start itself
	return err
}

// account makes the keeper's child that start returns a task of the step.
func (s *Step) account(ctx context.Context, task int, start launch.Starter) error {
	return s.cgroup.Start(launch.ReapedBy(launch.Through(ctx, start), heard{s}), task, nil)
}

// startedBeforeLoss returns the pid of a task whose keeper told of its start and
// died before it could reply, so that the task keeps its usage.
func (s *Step) startedBeforeLoss(task int, gone error) (pid int, err error) {
	s.mu.Lock()
	state, hasStarted := s.tasks[task]
	s.mu.Unlock()
	now, _ := launch.Identify(state.Process.Pid)
	isReused := now.Birth != 0 && now != state.Process
	if !hasStarted || isReused {
		return 0, gone
	}
	return state.Process.Pid, nil
}

// later returns a context that ends some time after ctx.
func later(ctx context.Context, delay time.Duration) (context.Context, context.CancelFunc) {
	delayed, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(delay, cancel) })
	return delayed, func() {
		stop()
		cancel()
	}
}
