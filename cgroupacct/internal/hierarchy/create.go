package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Create makes and claims a step's cgroups, or nothing at all if it fails.
func (d *Driver) Create(ctx context.Context, id jobstep.StepID, cfg StepConfig) (*Group, error) {
	if isHold(id) {
		return nil, fmt.Errorf("step names that begin with %q are reserved", holdPrefix)
	}
	p, err := d.newPlan(cfg.Limits)
	if err == nil {
		err = d.checkJobLimits(ctx, id, cfg.UID, p)
	}
	if err != nil {
		return nil, err
	}
	return d.create(ctx, id, cfg, p)
}

func (d *Driver) create(ctx context.Context, id jobstep.StepID, cfg StepConfig, p plan) (*Group, error) {
	g := newGroup(d, id, cfg.UID)
	g.oomScore, g.oomKillsStep = cfg.OOMScoreAdjust, cfg.OOMKillsStep
	if !g.holdsJob() {
		g.devices = &p.Devices
	}
	job, step := cgroupfs.StepNames(id, cfg.LeaderJob)
	trees := distinctTrees(slices.Concat(d.joined, p.trees, d.treesOfJob(cfg.UID, job))...)
	err := g.create(ctx, trees, []string{cgroupfs.UIDName(cfg.UID), job, step}, p)
	if err != nil {
		return nil, errors.Join(err, g.removeParts(context.WithoutCancel(ctx)), g.Close())
	}
	return g, nil
}

func (g *Group) create(ctx context.Context, trees []*tree, names []string, p plan) error {
	for _, t := range trees {
		if err := g.addPart(ctx, t, t.prefix.Child(names...), p); err != nil {
			return err
		}
	}
	if g.oomKillsStep {
		if err := g.markOOMKillsStep(g.allParts()[0].step); err != nil {
			return err
		}
	}
	// The memory cgroup opens last, which tells Recover that the step is whole.
	for _, in := range slices.Backward(g.allParts()) {
		if err := g.sys.Chmod(in.step.Dir, g.stepMode()); err != nil {
			return err
		}
	}
	return g.open()
}

// stepMode is the mode of a step's directory once it is whole.
func (f *footprint) stepMode() fs.FileMode {
	if f.isKept.Load() || f.driver.cfg.KeepForRecovery {
		return openMode | cgroupfs.KeepMode
	}
	return openMode
}

// addPart makes and claims the step in one tree.
func (f *footprint) addPart(ctx context.Context, t *tree, step cgroupfs.Cgroup, p plan) error {
	return retryIfGone(func() error {
		if err := f.driver.clearStale(ctx, t, step); err != nil {
			return err
		}
		err := t.lock.Do(ctx, func() error { return f.createPart(t, step, p) })
		if err != nil || !t.lock.PassedBy() {
			return err
		}
		return t.lock.Do(ctx, f.confirmLastPart)
	})
}

// retryIfGone repeats work that fails because a cgroup was removed beneath it. An
// agent that knows only the flock can do that while the lock passes it by.
func retryIfGone(work func() error) (err error) {
	const tries = 5
	for range tries {
		err = work()
		if !cgroupfs.IsGone(err) {
			break
		}
	}
	return err
}

// confirmLastPart drops the newest part, and fails, if its cgroup is gone.
func (f *footprint) confirmLastPart() error {
	parts := f.allParts()
	last := parts[len(parts)-1]
	_, err := f.sys.Stat(last.step.Dir)
	if cgroupfs.IsGone(err) {
		last.release()
		f.setParts(parts[:len(parts)-1])
	}
	return err
}

// createPart needs the lock. If it fails, it leaves the tree as it was.
func (f *footprint) createPart(t *tree, step cgroupfs.Cgroup, p plan) error {
	err := t.makeJob(step.Parent())
	if err == nil && cgroupfs.Exists(f.sys, step.Dir) {
		err = inTheWay(step, "was just made by another manager")
	}
	// Before the hold is there, since v1 takes any device rules only without children.
	if err == nil && f.holdsJob() {
		err = f.driver.limitJob(t, step.Parent(), p)
	}
	if err != nil {
		return errors.Join(err, t.prune(step.Parent()))
	}
	var release func()
	_, err = t.makeInner(step, privateMode)
	if err == nil && !f.holdsJob() {
		err = f.driver.limitNew(t, step, p)
	}
	if err == nil {
		release, err = f.driver.claims.Claim(step)
	}
	if err != nil {
		return errors.Join(err, t.prune(step))
	}
	f.appendPart(&part{tree: t, step: step, release: release})
	return nil
}

// makeJob makes sure of everything down to a job's cgroup. All of it stays the
// manager's: a user who owned the job's directory could make a cgroup beside the
// step's, move into it, and so leave the step's limit behind.
func (t *tree) makeJob(job cgroupfs.Cgroup) error {
	if err := t.makePrefix(); err != nil {
		return err
	}
	uid := job.Parent()
	if _, err := t.makeInner(uid, privateMode); err != nil {
		return err
	}
	if err := t.sys.Chmod(cgroupfs.ClaimFile(uid), 0o600); err != nil {
		return err
	}
	if err := t.sys.Chmod(uid.Dir, openMode); err != nil {
		return err
	}
	_, err := t.makeInner(job, openMode)
	return err
}
