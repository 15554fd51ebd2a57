package hierarchy

import (
	"slices"

	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// plan is limits, with where they are to be written.
type plan struct {
	limit.Plan
	controllers []string // that the cgroup must have
	trees       []*tree  // that it must be in
}

// newPlan changes nothing.
func (d *Driver) newPlan(limits limit.Limits) (p plan, err error) {
	p.controllers = slices.Concat(d.cfg.Controllers, limits.Controllers())
	p.trees, err = d.treesOf(p.controllers)
	if err != nil {
		return p, err
	}
	p.Plan, err = limit.NewPlan(d.kernel, limits)
	return p, err
}

// prepare is [limit.Writer.Prepare] for a cgroup that may lack controllers.
func (d *Driver) prepare(t *tree, c cgroupfs.Cgroup, p plan) error {
	if err := d.enable(t, c, p.controllers); err != nil {
		return err
	}
	return d.writerIn(t).Prepare(c, p.Plan)
}

// limitNew is the same for [limit.Writer.Init].
func (d *Driver) limitNew(t *tree, c cgroupfs.Cgroup, p plan) error {
	if err := d.enable(t, c, p.controllers); err != nil {
		return err
	}
	return d.writerIn(t).Init(c, p.Plan)
}

// limitJob is limitNew for a job, whose other holders' device rules stay.
func (d *Driver) limitJob(t *tree, job cgroupfs.Cgroup, p plan) error {
	if !p.Devices.IsZero() {
		inForce, err := d.kernel.DeviceRules(job)
		if err != nil {
			return err
		}
		p.Devices = p.Devices.And(inForce)
	}
	return d.limitNew(t, job, p)
}

func (d *Driver) writerIn(t *tree) limit.Writer {
	return limit.Writer{
		Files: d.sys, Kernel: d.kernel, Tree: limitedTree{t, d.controllers},
		Base: t.base, Prefix: t.prefix, Reclaim: d.cfg.Reclaim,
	}
}

// limitedTree is a [limit.Tree].
type limitedTree struct {
	tree        *tree
	controllers map[string]*tree
}

func (l limitedTree) Serves(controller string) bool { return l.controllers[controller] == l.tree }
func (l limitedTree) IsHeld(c cgroupfs.Cgroup) bool { return l.tree.isHeld(c) }

// HugePages returns what the host's huge pages mean for its memory limits.
func (d *Driver) HugePages() limit.HugePages {
	return limit.HugePages{Files: d.sys, Memory: d.memory.base}
}
