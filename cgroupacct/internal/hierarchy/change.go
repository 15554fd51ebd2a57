package hierarchy

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// SetLimits changes the step's limits. No process may be joining the step, and
// no other change be under way.
func (g *Group) SetLimits(ctx context.Context, limits limit.Limits) error {
	p, err := g.driver.newPlan(limits)
	if err != nil {
		return err
	}
	return g.change(ctx, p)
}

// limited returns the cgroup that bears the group's limits in one part.
func (g *Group) limited(in *part) cgroupfs.Cgroup {
	if g.holdsJob() {
		return in.step.Parent()
	}
	return in.step
}

// change applies a plan to a step or job that may have processes. What the host
// lacks is found out before any limit that is in force is changed.
func (g *Group) change(ctx context.Context, p plan) error {
	d := g.driver
	for _, in := range g.liveParts() {
		if err := in.tree.lock.Do(ctx, func() error { return d.prepare(in.tree, g.limited(in), p) }); err != nil {
			return err
		}
	}
	if err := g.addParts(ctx, p); err != nil {
		return err
	}
	if err := g.changeDevices(ctx, p); err != nil {
		return err
	}
	for _, in := range g.liveParts() {
		if err := d.writerIn(in.tree).Change(g.limited(in), p.Plan); err != nil {
			return err
		}
	}
	return g.moveInto(ctx, p.trees)
}

// addParts makes the step in those of a plan's trees that it is not yet in.
func (g *Group) addParts(ctx context.Context, p plan) error {
	first := g.allParts()[0].step
	for _, t := range p.trees {
		if _, has := g.partIn(t); has {
			continue
		}
		step := t.prefix.Child(cgroupfs.UIDName(g.uid), filepath.Base(first.Parent().Dir), filepath.Base(first.Dir))
		if err := g.addPart(ctx, t, step, p); err != nil {
			return err
		}
		if err := g.sys.Chmod(step.Dir, g.stepMode()); err != nil {
			return err
		}
	}
	return nil
}

// moveInto puts the step's processes in its cgroups of the trees, where those were
// made after the tasks started.
func (g *Group) moveInto(ctx context.Context, trees []*tree) error {
	for _, t := range trees {
		step, has := g.partIn(t)
		if !has || slices.Contains(g.driver.joined, t) || g.holdsJob() {
			continue
		}
		if err := g.frozenForChange(func() error { return g.moveTasks(ctx, t, step) }); err != nil {
			return err
		}
	}
	return nil
}

func (g *Group) moveTasks(ctx context.Context, t *tree, step cgroupfs.Cgroup) error {
	for _, task := range g.Tasks() {
		c := step.Child(cgroupfs.TaskName(task))
		if err := t.lock.Do(ctx, func() error { return t.makeTask(c, g.uid) }); err != nil {
			return err
		}
		if err := g.moveAll(ctx, c, func() ([]int, error) { return g.pidsInside(task) }); err != nil {
			return err
		}
	}
	return nil
}

// moveAll puts the listed processes in c, unless they are in or below it already.
// If the step did not freeze, they may fork meanwhile, so it lists them again.
func (g *Group) moveAll(ctx context.Context, c cgroupfs.Cgroup, list func() ([]int, error)) error {
	done := map[int]bool{0: true} // 0 is of another pid namespace, and would move the caller
	for ctx.Err() == nil {
		inside, insideErr := cgroupfs.TreePids(g.sys, c.Dir)
		pids, err := list()
		if err := errors.Join(insideErr, err); err != nil {
			return err
		}
		for _, pid := range inside {
			done[pid] = true
		}
		pids = slices.DeleteFunc(pids, func(pid int) bool { return done[pid] })
		if len(pids) == 0 {
			return nil
		}
		for _, pid := range pids {
			done[pid] = true
			if err := g.movePid(pid, c); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// movePid takes a process that has ended for moved.
func (g *Group) movePid(pid int, c cgroupfs.Cgroup) error {
	if err := g.sys.WriteFile(c.File("cgroup.procs"), strconv.Itoa(pid)); !errors.Is(err, syscall.ESRCH) {
		return err
	}
	return nil
}

// changeDevices writes a plan's device rules, unless they are known to be in force.
func (g *Group) changeDevices(ctx context.Context, p plan) error {
	t := g.driver.controllers[limit.DevicesController]
	c, has := g.partIn(t)
	known := g.devices
	unchanged := known != nil && p.Devices.Within(*known) && known.Within(p.Devices)
	if !has || unchanged || (p.Devices.IsZero() && !p.Lift.Devices) {
		return nil
	}
	if g.holdsJob() {
		c = c.Parent()
		if !t.V2 && known != nil && !p.Devices.Within(*known) {
			return failure.Unsupported("on cgroup v1 a job cannot be given a device that it was denied")
		}
	}
	g.devices = nil // a failure may leave some of the rules
	var err error
	if t.V2 || g.holdsJob() {
		err = g.kernel.LimitDevices(c, p.Devices)
	} else {
		err = g.frozenForChange(func() error { return g.replaceDevicesV1(ctx, t, c, p.Devices) })
	}
	if err == nil {
		g.devices = &p.Devices
	}
	return err
}

// replaceDevicesV1 takes the task cgroups away for a moment, because the kernel
// takes back a denial only in a cgroup without children. They hold no usage.
func (g *Group) replaceDevicesV1(ctx context.Context, t *tree, step cgroupfs.Cgroup, rules kernel.DeviceRules) error {
	if slices.Contains(g.driver.joined, t) {
		return failure.Unsupported("device rules cannot be changed where the devices controller shares its mount with the accounting")
	}
	pids, err := cgroupfs.TreePids(g.sys, step.Dir)
	if err != nil {
		return err
	}
	err = g.replaceWithoutTasks(ctx, step, pids, rules)
	return errors.Join(err, g.moveTasks(context.WithoutCancel(ctx), t, step))
}

func (g *Group) replaceWithoutTasks(ctx context.Context, step cgroupfs.Cgroup, pids []int, rules kernel.DeviceRules) error {
	for _, pid := range pids {
		if pid == 0 {
			continue
		}
		if err := g.movePid(pid, step); err != nil {
			return err
		}
	}
	if err := cgroupfs.RemoveBelow(ctx, g.sys, step.Dir); err != nil {
		return err
	}
	return g.kernel.LimitDevices(step, rules)
}
