package hierarchy

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/control"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// limiter changes the limits of a step or job that may have processes, which can
// mean further cgroups and moving the processes there. It has one caller at a time.
type limiter struct {
	*footprint
	meter     *meter
	processes *control.Processes
	freezer   *control.Freezer
	devices   *kernel.DeviceRules // that it set last, or nil if unknown
}

// SetLimits changes the step's limits. No process may be joining the step, and
// no other change be under way.
func (l *limiter) SetLimits(ctx context.Context, limits limit.Limits) error {
	p, err := l.driver.newPlan(limits)
	if err == nil {
		err = l.driver.checkJobLimits(ctx, l.id, l.uid, p)
	}
	if err != nil {
		return err
	}
	return l.change(ctx, p)
}

// limited returns the cgroup that bears the group's limits in one part.
func (l *limiter) limited(in *part) cgroupfs.Cgroup {
	if l.holdsJob() {
		return in.step.Parent()
	}
	return in.step
}

// change applies a plan to a step or job that may have processes. What the host
// lacks is found out before any limit that is in force is changed.
func (l *limiter) change(ctx context.Context, p plan) error {
	d := l.driver
	for _, in := range l.liveParts() {
		if err := in.tree.lock.Do(ctx, func() error { return d.prepare(in.tree, l.limited(in), p) }); err != nil {
			return err
		}
	}
	if err := l.addParts(ctx, p); err != nil {
		return err
	}
	if err := l.changeDevices(ctx, p); err != nil {
		return err
	}
	for _, in := range l.liveParts() {
		if err := d.writerIn(in.tree).Change(l.limited(in), p.Plan); err != nil {
			return err
		}
	}
	return l.moveInto(ctx, p.trees)
}

// addParts makes the step in those of a plan's trees that it is not yet in.
func (l *limiter) addParts(ctx context.Context, p plan) error {
	first := l.allParts()[0].step
	for _, t := range p.trees {
		if _, has := l.partIn(t); has {
			continue
		}
		step := t.prefix.Child(cgroupfs.UIDName(l.uid), filepath.Base(first.Parent().Dir), filepath.Base(first.Dir))
		if err := l.addPart(ctx, t, step, p); err != nil {
			return err
		}
		if err := l.sys.Chmod(step.Dir, l.stepMode()); err != nil {
			return err
		}
	}
	return nil
}

// moveInto puts the step's processes in its cgroups of the trees, where those were
// made after the tasks started.
func (l *limiter) moveInto(ctx context.Context, trees []*tree) error {
	for _, t := range trees {
		step, has := l.partIn(t)
		if !has || slices.Contains(l.driver.joined, t) || isHold(l.id) {
			continue
		}
		if err := l.freezer.WhileFrozen(func() error { return l.moveTasks(ctx, t, step) }); err != nil {
			return err
		}
	}
	return nil
}

func (l *limiter) moveTasks(ctx context.Context, t *tree, step cgroupfs.Cgroup) error {
	for _, task := range l.meter.Tasks() {
		c := step.Child(cgroupfs.TaskName(task))
		if err := t.lock.Do(ctx, func() error { return t.makeTask(c, l.uid) }); err != nil {
			return err
		}
		if err := l.moveAll(ctx, c, func() ([]int, error) { return l.processes.PidsInside(task) }); err != nil {
			return err
		}
	}
	return nil
}

// moveAll puts the listed processes in c, unless they are in or below it already.
// If the step did not freeze, they may fork meanwhile, so it lists them again.
func (l *limiter) moveAll(ctx context.Context, c cgroupfs.Cgroup, list func() ([]int, error)) error {
	done := map[int]bool{0: true} // 0 is of another pid namespace, and would move the caller
	for ctx.Err() == nil {
		inside, insideErr := cgroupfs.TreePids(l.sys, c.Dir)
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
			if err := l.movePid(pid, c); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// movePid takes a process that has ended for moved.
func (l *limiter) movePid(pid int, c cgroupfs.Cgroup) error {
	if err := l.sys.WriteFile(c.File("cgroup.procs"), strconv.Itoa(pid)); !errors.Is(err, syscall.ESRCH) {
		return err
	}
	return nil
}

// changeDevices writes a plan's device rules.
func (l *limiter) changeDevices(ctx context.Context, p plan) error {
	t := l.driver.controllers[limit.DevicesController]
	c, has := l.partIn(t)
	if !has || (p.Devices.IsZero() && !p.Lift.Devices) {
		return nil
	}
	if l.holdsJob() {
		return t.lock.Do(ctx, func() error { return l.changeJobDevices(c.Parent(), p) })
	}
	rules := p.Devices
	if p.Keep.Devices {
		inForce, err := l.driver.kernel.DeviceRules(c)
		if err != nil {
			return err
		}
		rules = rules.And(inForce)
	}
	if l.devices != nil && l.devices.Equal(rules) {
		return nil
	}
	l.devices = nil // a failure may leave some of the rules
	var err error
	if t.V2 {
		err = l.driver.kernel.LimitDevices(c, rules)
	} else {
		err = l.freezer.WhileFrozen(func() error { return l.replaceDevicesV1(ctx, t, c, rules) })
	}
	if err == nil {
		l.devices = &rules
	}
	return err
}

// changeJobDevices replaces only the rules that this holder set by itself. It adds to
// any others, unless the plan lifts them. The lock keeps other holders out meanwhile.
func (l *limiter) changeJobDevices(job cgroupfs.Cgroup, p plan) error {
	inForce, err := l.driver.kernel.DeviceRules(job)
	if err != nil {
		return err
	}
	rules := p.Devices
	areOwn := l.devices != nil && l.devices.Equal(inForce)
	if !areOwn && !p.Lift.Devices {
		rules = rules.And(inForce)
	}
	if !job.V2 && !rules.Within(inForce) {
		return failure.Unsupported("on cgroup v1 a job cannot be given a device that it was denied")
	}
	if err := l.driver.kernel.LimitDevices(job, rules); err != nil {
		return err
	}
	l.devices = &p.Devices
	return nil
}

// replaceDevicesV1 takes the task cgroups away for a moment, because the kernel
// takes back a denial only in a cgroup without children. They hold no usage.
func (l *limiter) replaceDevicesV1(ctx context.Context, t *tree, step cgroupfs.Cgroup, rules kernel.DeviceRules) error {
	if slices.Contains(l.driver.joined, t) {
		return failure.Unsupported("device rules cannot be changed where the devices controller shares its mount with the accounting")
	}
	pids, err := cgroupfs.TreePids(l.sys, step.Dir)
	if err != nil {
		return err
	}
	err = l.replaceWithoutTasks(ctx, step, pids, rules)
	return errors.Join(err, l.moveTasks(context.WithoutCancel(ctx), t, step))
}

func (l *limiter) replaceWithoutTasks(ctx context.Context, step cgroupfs.Cgroup, pids []int, rules kernel.DeviceRules) error {
	for _, pid := range pids {
		if pid == 0 {
			continue
		}
		if err := l.movePid(pid, step); err != nil {
			return err
		}
	}
	if err := cgroupfs.RemoveBelow(ctx, l.sys, step.Dir); err != nil {
		return err
	}
	return l.driver.kernel.LimitDevices(step, rules)
}
