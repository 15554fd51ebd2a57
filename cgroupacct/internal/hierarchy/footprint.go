package hierarchy

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// footprint is the cgroups that a step or a hold has claimed: a part in each tree.
type footprint struct {
	driver *Driver
	sys    cgroupfs.Files
	id     jobstep.StepID
	uid    uint32
	parts  atomic.Pointer[[]*part] // memory first; a change of limits may add one
	isKept atomic.Bool             // for recovery, whatever the driver's configuration says
}

// part is a step's cgroup in one tree.
type part struct {
	tree    *tree
	step    cgroupfs.Cgroup
	release func() // ends the claim
	removed atomic.Bool
}

// ID returns the step's id.
func (f *footprint) ID() jobstep.StepID { return f.id }

// UID returns the step's user.
func (f *footprint) UID() uint32 { return f.uid }

// Dir returns the step's directory in the memory hierarchy, while it has one.
func (f *footprint) Dir() (dir string, ok bool) {
	step, ok := f.partIn(f.driver.memory)
	if !ok || f.driver.cfg.FS != nil {
		return "", false // no directory of the host is that of a fake tree
	}
	return step.Dir, true
}

// allParts returns a list that never changes.
func (f *footprint) allParts() []*part {
	if parts := f.parts.Load(); parts != nil {
		return *parts
	}
	return nil
}

// setParts has one caller at a time: a Create, a Recover or a change of limits.
func (f *footprint) setParts(parts []*part) { f.parts.Store(&parts) }

func (f *footprint) appendPart(p *part) { f.setParts(append(slices.Clip(f.allParts()), p)) }

// partIn returns the step's cgroup in a tree. A recovered step may lack one.
func (f *footprint) partIn(t *tree) (cgroupfs.Cgroup, bool) {
	for _, p := range f.allParts() {
		if p.tree == t && !p.removed.Load() {
			return p.step, true
		}
	}
	return cgroupfs.Cgroup{}, false
}

// liveParts leaves out those whose names another step may have taken by now.
func (f *footprint) liveParts() []*part {
	return slices.DeleteFunc(slices.Clone(f.allParts()), func(p *part) bool { return p.removed.Load() })
}

// Cgroups implements [control.Step].
func (f *footprint) Cgroups() (cgroups []cgroupfs.Cgroup) {
	for _, p := range f.liveParts() {
		cgroups = append(cgroups, p.step)
	}
	return cgroups
}

// FreezerCgroup implements [control.Step].
func (f *footprint) FreezerCgroup() (cgroupfs.Cgroup, bool) { return f.partIn(f.driver.freezer) }

// removeParts takes the memory cgroup last, since it holds most of the usage.
func (f *footprint) removeParts(ctx context.Context) error {
	for _, p := range slices.Backward(f.allParts()) {
		// The job chose how much there is below, so the lock is not held for that.
		if !p.removed.Load() {
			if err := cgroupfs.RemoveBelow(ctx, f.sys, p.step.Dir); err != nil {
				return err
			}
		}
		err := p.tree.lock.Do(ctx, func() error {
			if !p.removed.Load() {
				if err := cgroupfs.IgnoreGone(f.sys.Rmdir(p.step.Dir)); err != nil {
					return err
				}
				p.removed.Store(true)
				p.release()
			}
			return p.tree.prune(p.step.Parent())
		})
		if err != nil {
			return err
		}
	}
	return nil
}
