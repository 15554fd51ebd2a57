package hierarchy

import (
	"context"
	"errors"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Create makes and claims a step's cgroups, or nothing at all if it fails.
func (d *Driver) Create(ctx context.Context, id jobstep.StepID, cfg StepConfig) (*Group, error) {
	trees := d.joined
	if cfg.hasCpuset() {
		if d.cpuset == nil {
			return nil, failure.Unsupported("CPUs and memory nodes need a cpuset controller that this process may write")
		}
		trees = distinctTrees(append(slices.Clone(trees), d.cpuset)...)
	}
	g := newGroup(d, id, cfg.UID)
	g.oomScore = cfg.OOMScoreAdjust
	job, step := cgroupfs.StepNames(id, cfg.LeaderJob)
	err := g.create(ctx, trees, []string{cgroupfs.UIDName(cfg.UID), job, step}, cfg)
	if err != nil {
		return nil, errors.Join(err, g.removeParts(context.WithoutCancel(ctx)), g.Close())
	}
	return g, nil
}

func (g *Group) create(ctx context.Context, trees []*tree, names []string, cfg StepConfig) error {
	for _, t := range trees {
		if err := g.addPart(ctx, t, t.prefix.Child(names...), cfg); err != nil {
			return err
		}
	}
	mode := openMode
	if g.driver.cfg.KeepForRecovery {
		mode |= cgroupfs.KeepMode
	}
	// The memory cgroup opens last, which tells Recover that the step is whole.
	for _, p := range slices.Backward(g.parts) {
		if err := g.sys.Chmod(p.step.Dir, mode); err != nil {
			return err
		}
	}
	return g.open()
}

// addPart makes and claims the step in one tree.
func (g *Group) addPart(ctx context.Context, t *tree, step cgroupfs.Cgroup, cfg StepConfig) error {
	return retryIfGone(func() error {
		if err := g.driver.clearStale(ctx, t, step); err != nil {
			return err
		}
		err := t.lock.Do(ctx, func() error { return g.createPart(t, step, cfg) })
		if err != nil || !t.lock.PassedBy() {
			return err
		}
		return t.lock.Do(ctx, g.confirmLastPart)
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
func (g *Group) confirmLastPart() error {
	last := g.parts[len(g.parts)-1]
	_, err := g.sys.Stat(last.step.Dir)
	if cgroupfs.IsGone(err) {
		last.release()
		g.parts = g.parts[:len(g.parts)-1]
	}
	return err
}

// createPart needs the lock. If it fails, it leaves the tree as it was.
func (g *Group) createPart(t *tree, step cgroupfs.Cgroup, cfg StepConfig) error {
	err := t.makeJob(step.Parent())
	if err == nil && cgroupfs.Exists(g.sys, step.Dir) {
		err = inTheWay(step, "was just made by another manager")
	}
	if err != nil {
		return errors.Join(err, t.prune(step.Parent()))
	}
	var release func()
	if _, err = t.makeInner(step, privateMode); err == nil {
		err = g.limit(t, step, cfg)
	}
	if err == nil {
		release, err = g.driver.claims.Claim(step)
	}
	if err != nil {
		return errors.Join(err, t.prune(step))
	}
	g.parts = append(g.parts, &part{tree: t, step: step, release: release})
	return nil
}

func (g *Group) limit(t *tree, step cgroupfs.Cgroup, cfg StepConfig) error {
	if t == g.driver.memory && cfg.MemoryLimit > 0 {
		if err := g.sys.LimitMemory(step, int64(cfg.MemoryLimit), int64(cfg.SwapLimit)); err != nil {
			return err
		}
	}
	// A v1 cpuset that shares its mount must be filled in, wanted or not.
	if t.Has("cpuset") || t == g.driver.cpuset && cfg.hasCpuset() {
		return t.confine(step, cfg)
	}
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
