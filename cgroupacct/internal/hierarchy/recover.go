package hierarchy

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// foundStep is a step's place below the prefix.
type foundStep struct {
	id        jobstep.StepID
	uid       uint32
	job, step string
}

func (f foundStep) in(t *tree) cgroupfs.Cgroup {
	return t.prefix.Child(cgroupfs.UIDName(f.uid), f.job, f.step)
}

// Recover claims the wanted steps that no live manager has.
func (d *Driver) Recover(ctx context.Context, wanted func(jobstep.StepID) bool) ([]*Group, error) {
	return d.recoverWhere(ctx, func(id jobstep.StepID) bool { return !isHold(id) && wanted(id) })
}

func (d *Driver) recoverWhere(ctx context.Context, wanted func(jobstep.StepID) bool) ([]*Group, error) {
	found := map[foundStep]bool{}
	var errs []error
	for _, t := range d.allTrees() {
		errs = append(errs, t.lock.Do(ctx, func() error { return t.findSteps(found) }))
	}
	if err := errors.Join(errs...); ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) {
		return nil, errors.Join(err, ctx.Err())
	}
	var groups []*Group
	for f := range found {
		if !wanted(f.id) {
			continue
		}
		g := newGroup(d, f.id, f.uid)
		whole, err := g.recover(ctx, f)
		if err == nil && whole {
			groups = append(groups, g)
			continue
		}
		_ = g.Close()
		if err != nil && !errors.Is(err, cgroupfs.ErrClaimed) {
			errs = append(errs, fmt.Errorf("step %s: %w", f.id, err))
		}
		if errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			break // every other step would wait for the same lock
		}
	}
	return groups, errors.Join(errs...)
}

// findSteps also removes the parents that a crash left without a step. It needs
// the lock.
func (t *tree) findSteps(found map[foundStep]bool) error {
	users, err := t.sys.Subdirs(t.prefix.Dir)
	errs := []error{cgroupfs.IgnoreGone(err)}
	for _, user := range users {
		uid, ok := cgroupfs.ParseUIDName(user)
		if !ok {
			continue
		}
		jobs, err := t.sys.Subdirs(t.prefix.Child(user).Dir)
		errs = append(errs, cgroupfs.IgnoreGone(err))
		for _, job := range jobs {
			if _, ok := cgroupfs.ParseStepNames(job, cgroupfs.StepPrefix+"0"); !ok {
				continue
			}
			steps, err := t.sys.Subdirs(t.prefix.Child(user, job).Dir)
			errs = append(errs, cgroupfs.IgnoreGone(err))
			for _, step := range steps {
				if id, ok := cgroupfs.ParseStepNames(job, step); ok {
					found[foundStep{id, uid, job, step}] = true
				}
			}
			if len(steps) == 0 {
				errs = append(errs, t.prune(t.prefix.Child(user, job)))
			}
		}
		if len(jobs) == 0 {
			errs = append(errs, t.prune(t.prefix.Child(user)))
		}
	}
	return errors.Join(errs...)
}

// recover claims what there is of a step. One that a crash left half made has
// neither its limits nor any usage, so it is removed instead.
func (g *Group) recover(ctx context.Context, f foundStep) (whole bool, err error) {
	for _, t := range g.driver.allTrees() {
		err := t.lock.Do(ctx, func() error {
			release, err := g.driver.claims.Claim(f.in(t))
			if err == nil {
				g.appendPart(&part{tree: t, step: f.in(t), release: release})
			}
			return cgroupfs.IgnoreGone(err)
		})
		if err != nil {
			return false, err
		}
	}
	tasks := map[int]int{} // how many of the parts have each
	for _, p := range g.allParts() {
		info, statErr := g.sys.Stat(p.step.Dir)
		names, listErr := g.sys.Subdirs(p.step.Dir)
		populated, populatedErr := cgroupfs.Populated(g.sys, p.step)
		if err := errors.Join(statErr, listErr, populatedErr); err != nil {
			return false, err
		}
		// The last thing that Create does is to open up the memory cgroup.
		wasCompleted := p.tree == g.driver.memory && info.Mode.Perm() != privateMode
		wasUsed := populated || len(names) > 0
		whole = whole || wasCompleted || wasUsed
		if info.Mode&cgroupfs.KeepMode != 0 {
			g.isKept.Store(true)
		}
		for _, name := range names {
			if task, ok := cgroupfs.ParseTaskName(name); ok {
				tasks[task]++
			}
		}
	}
	if !whole {
		return false, g.removeParts(ctx)
	}
	for task, parts := range tasks {
		g.addReader(task)
		if parts < len(g.allParts()) {
			g.partial.Store(task, true)
		}
	}
	if err := errors.Join(g.RecoverFreeze(), g.recoverOOMKillsStep()); err != nil {
		return false, err
	}
	return true, g.open()
}
