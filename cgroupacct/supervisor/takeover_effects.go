package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
	"github.com/jobstep/jobstep/internal/syncx"
)

func (e *effects) connect(ctx context.Context, state life.Saved) (d life.Done) {
	deposit, err := e.keeper.reconnect(ctx, e.dir, state, e.step)
	if err != nil {
		return life.Done{Err: err}
	}
	if e.keeper.isGone() {
		if ending, ok := e.dir.Ending(); ok {
			for _, task := range ending.Tasks {
				e.step.send(life.TaskNews(task))
			}
			e.step.send(life.StepNews(ending.Step))
		}
		return life.Done{KeeperGone: true}
	}
	d.Keeper, d.IsVersion1 = e.keeper.process, e.keeper.client.IsVersion1()
	if saved, err := statedir.Decode(deposit, state.ID); err == nil {
		d.Deposit = &saved
	} else if errors.Is(err, jobstep.ErrStateTooNew) {
		d.Err = err
	}
	return d
}

// reclaim gives the step its cgroups again or, where it had none, a new account of
// the processes that are left.
func (e *effects) reclaim(ctx context.Context, state life.Saved, keeperLives bool) (d life.Done) {
	step, err := e.findAccounting(ctx, state, keeperLives)
	if err != nil {
		return life.Done{Err: err}
	}
	lose := func(why error) {
		if state.Record == nil && state.Phase != life.Preparing {
			e.warn(why)
			d.Incomplete = []string{life.IncompleteAccounting}
		}
	}
	if step == nil {
		lose(errors.New("the step's cgroups have gone"))
		return d
	}
	if d.Err = cmp.Or(e.use(step), e.checkFoundWhole(step, state)); d.Err != nil {
		return d
	}
	e.kept.LeaveFreezingTo(e.keeper.freezeBriefly)
	if state.Accounting != nil {
		if err := step.Restore(state.Accounting); err != nil {
			lose(err)
		}
	}
	if !state.Cgroups && !keeperLives && !state.Step.Drained {
		lose(errors.New("tasks may have ended unseen, and their rusage went with the keeper"))
	}
	return d
}

// checkFoundWhole is for cgroup v1, where a relative prefix can match in some hierarchies
// and miss in the one that has the step's memory.
func (e *effects) checkFoundWhole(step *cgroupacct.Step, state life.Saved) error {
	saved, isThere := e.savedCgroup(state)
	if !isThere {
		return nil
	}
	dir, _ := step.Dir()
	if found, err := os.Stat(dir); err == nil && os.SameFile(saved, found) {
		return nil
	}
	return errElsewhere(state)
}

// savedCgroup looks for the directory that the state names. After a reboot that is another's.
func (e *effects) savedCgroup(state life.Saved) (info fs.FileInfo, isThere bool) {
	info, err := os.Stat(string(state.CgroupDir))
	return info, err == nil && state.Boot == e.sup.boot
}

func errElsewhere(state life.Saved) error {
	return fmt.Errorf("its cgroups are at %s, which a live manager has or is not under this node's prefix; "+
		"use the same prefix, or for a relative one run from the same cgroup", state.CgroupDir)
}

// findAccounting returns nil for cgroups that have gone, and refuses those that lie elsewhere.
func (e *effects) findAccounting(ctx context.Context, state life.Saved, keeperLives bool) (*cgroupacct.Step, error) {
	node := e.sup.cfg.Node
	if step, found := node.Step(state.ID); found {
		return step, nil
	}
	_, isThere := e.savedCgroup(state)
	// Without its directory, a live keeper is the best sign that a step has its cgroups.
	mayBeThere := isThere || (keeperLives && state.Record == nil && (state.CgroupDir == nil || state.Step.EndedAt == 0))
	switch {
	case !state.Cgroups && !e.sup.hasCgroups():
		return node.Create(ctx, state.ID, cgroupacct.StepConfig{UID: min(state.User.UID, life.UnknownID-1)})
	case !state.Cgroups && state.Record == nil && state.Boot == e.sup.boot:
		return nil, errors.New("it runs without cgroups; open the node without them, as its last manager did")
	case !state.Cgroups:
		return nil, nil
	}

	// The last manager's claims end with its lock, or just after.
	patience := dyingPatience / 10
	if mayBeThere {
		patience = dyingPatience
	}
	pause := syncx.Backoff{First: 10 * time.Millisecond, Max: time.Second / 2}
	for began := time.Now(); e.sup.hasCgroups(); {
		isLastTry := time.Since(began) > patience || state.Boot != e.sup.boot
		steps, err := node.RecoverSteps(ctx, []jobstep.StepID{state.ID})
		if len(steps) > 0 {
			return steps[0], nil
		}
		if err = errors.Join(err, pause.Wait(ctx)); err != nil {
			return nil, err
		}
		if isLastTry {
			break
		}
	}
	switch {
	case isThere:
		return nil, errElsewhere(state)
	case mayBeThere:
		return nil, errors.New("its cgroups are not under this node's prefix, or a live manager has them")
	}
	return nil, nil
}
