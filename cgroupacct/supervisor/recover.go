package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
	"github.com/jobstep/jobstep/internal/syncx"
)

// dyingPatience is how long locks and claims may outlive their manager: it takes a
// moment to die, and a child that it has just forked shares them until exec.
const dyingPatience = 2 * time.Second

// SavedStep is a step in a state directory.
type SavedStep struct {
	ID   jobstep.StepID
	User jobstep.User
	Note []byte
}

func (s *savedState) public() SavedStep { return SavedStep{s.ID, s.User, slices.Clone(s.Note)} }

// Saved lists the steps in a state directory, whether or not a manager has them,
// and changes nothing. It is for a manager that needs their notes before it can
// call [Open]. A step whose state cannot be read has only its ID.
func Saved(stateDir string) ([]SavedStep, error) {
	root, err := openStateRoot(stateDir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("supervisor: %w", err)
	}
	defer root.Close()
	ids, err := root.list()
	if err != nil {
		return nil, fmt.Errorf("supervisor: %w", err)
	}
	var steps []SavedStep
	for _, id := range ids {
		saved, _ := root.read(id) // Recover reports it
		saved.ID = id
		steps = append(steps, saved.public())
	}
	return steps, nil
}

// Recover takes over the steps that earlier managers left in the state directory,
// and passes over those of a live one. Each then runs, is stored and is removed as
// if this manager had started it, whether or not anybody waits for it. A launch
// that was cut short goes on.
//
// The node must have the prefix that those managers used. Steps that come beside an
// error are good; the others are unharmed, and Recover may be called again.
func (s *Supervisor) Recover(ctx context.Context) ([]*Step, error) {
	if s.states == nil {
		return nil, nil
	}
	ctx, cancel := either(ctx, s.open)
	defer cancel()
	found, listErr := s.lockSteps(ctx)
	errs := make([]error, len(found))

	// A keeper that does not answer must not hold up the others.
	var wg sync.WaitGroup
	for i, step := range found {
		wg.Go(func() { errs[i] = step.reconnect(ctx) })
	}
	wg.Wait()
	cgroupsErr := s.recoverCgroups(ctx, found)

	var steps []*Step
	for i, step := range found {
		if errs[i] == nil {
			errs[i] = step.takeOver(ctx, cgroupsErr)
		}
		if errs[i] != nil {
			errs[i] = step.wrap("recover", errs[i])
			step.release()
			continue
		}
		steps = append(steps, step)
	}
	return steps, errors.Join(append(errs, listErr)...)
}

// lockSteps returns the steps that no live manager has.
func (s *Supervisor) lockSteps(ctx context.Context) (steps []*Step, err error) {
	ids, err := s.states.list()
	if err != nil {
		return nil, fmt.Errorf("supervisor: recover: %w", err)
	}
	patience, cancel := context.WithTimeout(ctx, dyingPatience)
	defer cancel()
	var errs []error
	for _, id := range ids {
		if err := s.reserve(id); err != nil {
			continue // ours already, or we are closing
		}
		dir, err := s.states.lock(id)
		pause := syncx.Backoff{Max: 50 * time.Millisecond}
		for errors.Is(err, errManaged) && pause.Wait(patience) == nil {
			dir, err = s.states.lock(id)
		}
		var step *Step
		if err == nil {
			step, err = s.load(id, dir)
		}
		if step != nil {
			steps = append(steps, step)
			continue
		}
		s.forget(id)
		if err != nil && !errors.Is(err, errManaged) && !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, fmt.Errorf("supervisor: recover step %s: %w", id, err))
		}
	}
	return steps, errors.Join(errs...)
}

// load closes dir unless it returns a step.
func (s *Supervisor) load(id jobstep.StepID, dir *stepDir) (*Step, error) {
	saved, err := s.states.read(id)
	if errors.Is(err, fs.ErrNotExist) { // its manager died while making or removing it
		defer dir.close()
		return nil, dir.remove()
	}
	if errors.Is(err, jobstep.ErrStateCorrupt) && !dir.hasKeeper() {
		// A power cut tore it. All that is left to store is that the step is lost.
		now := time.Now().UTC()
		saved, err = savedState{
			ID: id, User: jobstep.User{UID: unknownID, GID: unknownID}, Tasks: 1, Cgroups: s.hasCgroups(),
			Start: now, SavedAt: now, Attended: true,
		}, nil
	}
	if err != nil {
		dir.close()
		return nil, err
	}
	if saved.Attendants == nil {
		saved.Attendants = map[string][]byte{}
	}
	step := s.newStep(saved)
	step.dir, step.hasRebooted = dir, saved.Boot != launch.BootID()
	return step, nil
}

// unknownID is the user and group of a step whose state was lost. Linux gives it to nobody.
const unknownID = 1<<32 - 1

func (d *stepDir) hasKeeper() bool {
	conn, err := d.dial()
	if err == nil {
		_ = conn.Close()
	}
	return !provesKeeperGone(err)
}

// provesKeeperGone tells that apart from a failure of the manager's own, such as a
// lack of descriptors, for which no job may be killed.
func provesKeeperGone(dialErr error) bool {
	return errors.Is(dialErr, syscall.ECONNREFUSED) || errors.Is(dialErr, fs.ErrNotExist)
}

// reconnect returns once the keeper has told all that it knows, or has proved dead.
func (s *Step) reconnect(ctx context.Context) error {
	conn, err := s.dialKeeper()
	if err != nil {
		s.connect(noKeeper())
		<-s.lead.Done()
		if provesKeeperGone(err) && !s.keeperLives() {
			return nil
		}
		return fmt.Errorf("its keeper cannot be reached: %w", err)
	}
	s.connect(conn)
	ctx, cancel := context.WithTimeout(ctx, keeperPatience)
	defer cancel()
	pid, err := s.lead.Lead(ctx)
	if err == nil {
		s.setKeeper(pid)
	}
	// A keeper that never got its plan is about to exit.
	heard := s.await(ctx, func(step keeper.StepState) bool { return step.Planned })
	if !heard && !s.isKeeperGone() {
		return fmt.Errorf("its keeper does not answer: %w", ctx.Err())
	}
	return nil
}

// keeperLives gives a keeper that is exiting the time to.
func (s *Step) keeperLives() bool { return !s.hasRebooted && !s.awaitDeath(s.saved.Keeper) }

// recoverCgroups takes from the node only these steps, since the others under its
// prefix may be those of another state directory.
func (s *Supervisor) recoverCgroups(ctx context.Context, steps []*Step) error {
	if !s.hasCgroups() {
		return nil
	}
	began := time.Now()
	for pause := (syncx.Backoff{First: 10 * time.Millisecond, Max: time.Second / 2}); ; {
		// Claims end with the locks that we have, or just after. Without a keeper it is
		// likelier that the cgroups were never made, or have been removed.
		patience := dyingPatience / 10
		var missing []jobstep.StepID
		for _, step := range steps {
			_, found := s.cfg.Node.Step(step.ID())
			if found || !step.saved.Cgroups {
				continue
			}
			missing = append(missing, step.ID())
			if !step.isKeeperGone() {
				patience = dyingPatience
			}
		}
		if len(missing) == 0 {
			return nil
		}
		isLastTry := time.Since(began) > patience
		recovered, err := s.cfg.Node.RecoverSteps(launch.ForKeeper(ctx), missing)
		if len(recovered) == len(missing) || isLastTry || pause.Wait(ctx) != nil {
			return err
		}
	}
}

func (s *Step) takeOver(ctx context.Context, cgroupsErr error) error {
	if err := s.findAccounting(ctx, cgroupsErr); err != nil {
		return err
	}
	var own []jobstep.Attendant
	if with := s.sup.cfg.WithRecovered; with != nil {
		own = with(s.saved.public())
	}
	s.mu.Lock()
	isLaunched := s.saved.Step.Launched
	s.mu.Unlock()

	mayLaunch := !isLaunched && !s.hasEnded()
	if mayLaunch && !s.saved.Attended {
		if err := s.attendFirst(ctx, own); err != nil {
			s.stop(jobstep.StepFailed, err.Error(), syscall.SIGKILL)
			mayLaunch = false
		}
	} else {
		s.attendAgain(ctx, own)
	}
	if !isLaunched && s.cgroup == nil && !s.isKeeperGone() {
		s.stop(jobstep.StepLost, "its cgroups were removed before its tasks had started", syscall.SIGKILL)
	}

	s.sup.publish(s)
	go func() {
		if mayLaunch {
			s.warn(s.launch(context.Background()))
		} else {
			close(s.launched)
			go s.endLaunch(!isLaunched)
		}
		s.supervise()
	}()
	return nil
}

// findAccounting gives the step its cgroups again or, where it had none, a new
// account of the processes that are left.
func (s *Step) findAccounting(ctx context.Context, cgroupsErr error) (err error) {
	node := s.sup.cfg.Node
	isRunning := !s.isKeeperGone() && slices.ContainsFunc(s.startedTasks(), func(t keeper.TaskState) bool { return t.Exit == nil })
	var found bool
	s.cgroup, found = node.Step(s.ID())
	switch {
	case found:
	case !s.saved.Cgroups && !s.sup.hasCgroups():
		if s.cgroup, err = node.Create(launch.ForKeeper(ctx), s.ID(), cgroupacct.StepConfig{UID: min(s.saved.User.UID, unknownID-1)}); err != nil {
			return err
		}
	case cgroupsErr != nil:
		return cgroupsErr
	case isRunning && s.saved.Cgroups:
		return errors.New("its tasks are running, but its cgroups are not under this node's prefix, or a live manager has them")
	case isRunning:
		return errors.New("its tasks are running without cgroups; open the node without them, as its last manager did")
	default:
		if s.saved.Record == nil {
			s.markIncomplete(incompleteAccounting, errors.New("the step's cgroups have gone"))
		}
		return nil
	}

	if s.saved.Accounting != nil {
		if err := s.cgroup.Restore(s.saved.Accounting); err != nil {
			s.markIncomplete(incompleteAccounting, err)
		}
	}
	if s.saved.Record != nil {
		return nil
	}
	for _, task := range s.startedTasks() {
		if err := s.adopt(ctx, task); err != nil && !s.saved.Cgroups {
			s.markIncomplete(incompleteAccounting, err)
		}
	}
	if !s.saved.Cgroups && s.saved.Attended && s.isKeeperGone() && s.saved.Step.EndedAt == 0 {
		s.markIncomplete(incompleteAccounting, errors.New("tasks may have ended unseen, and their rusage went with the keeper"))
	}
	return nil
}

// adopt accounts for a task that an earlier manager started.
func (s *Step) adopt(ctx context.Context, task keeper.TaskState) error {
	// While we lead, the keeper reaps no task, so its pid cannot pass to another process.
	now, err := launch.ReadStat(task.Process.Pid)
	if err != nil && !errors.Is(err, syscall.ESRCH) {
		return err
	}
	isThere := task.Exit == nil && now.Process == task.Process && !s.hasRebooted
	pid := task.Process.Pid
	switch {
	case s.sup.hasCgroups() && (!isThere || now.HasEnded()):
		return nil
	case !isThere:
		pid = launch.Ended
	}
	return s.account(ctx, task.Task, func(launch.Placement) (int, error) { return pid, nil })
}
