package hierarchy

import (
	"fmt"
	"math"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Limits is a cgroupacct.Limits that has been checked.
type Limits struct {
	Memory, Swap              jobstep.Size
	AllocatedMemory           jobstep.Size
	CPUs, MemoryNodes         []int
	CPUQuota                  float64
	Pids                      int
	HugePages                 map[jobstep.Size]jobstep.Size
	AllowDevices, DenyDevices []string
	Lift                      Lift
}

// Lift says of each limit whether it is taken away where it is absent. Otherwise
// it stays as it is.
type Lift struct{ Memory, CPUs, MemoryNodes, CPUQuota, Pids, HugePages, Devices bool }

// The sizes of huge page that any architecture has are powers of two in this range.
const (
	SmallestHugePage = 16 << 10
	LargestHugePage  = 16 << 30
)

// standardDevices are those that nearly every program takes for granted.
var standardDevices = []kernel.Device{
	{Major: 1, Minor: 3},                 // null
	{Major: 1, Minor: 5},                 // zero
	{Major: 1, Minor: 7},                 // full
	{Major: 1, Minor: 8},                 // random
	{Major: 1, Minor: 9},                 // urandom
	{Major: 5, Minor: 0},                 // tty
	{Major: 5, Minor: 2},                 // ptmx
	{Major: 136, Minor: kernel.AnyMinor}, // pts
}

func (l Limits) hasCpuset() bool { return len(l.CPUs)+len(l.MemoryNodes) > 0 }

// plan is limits that are ready to be written to a step or a job.
type plan struct {
	Limits
	devices     kernel.DeviceRules
	controllers []string // that the cgroup must have
	trees       []*tree  // that it must be in
}

// newPlan finds the devices and the trees, and changes nothing.
func (d *Driver) newPlan(limits Limits) (plan, error) {
	p := plan{Limits: limits, controllers: slices.Clone(d.cfg.Controllers)}
	need := func(controller string, needed bool) {
		if needed {
			p.controllers = append(p.controllers, controller)
		}
	}
	need("cpuset", limits.hasCpuset())
	need(cpuController, limits.CPUQuota > 0)
	need(pidsController, limits.Pids > 0)
	need(hugetlbController, len(limits.HugePages) > 0)
	need(devicesController, len(limits.AllowDevices)+len(limits.DenyDevices) > 0)
	var err error
	p.trees, err = d.treesOf(p.controllers)
	if err != nil {
		return p, err
	}
	p.devices.Allow, err = d.findDevices(limits.AllowDevices)
	if err != nil {
		return p, fmt.Errorf("AllowDevices: %w", err)
	}
	if len(p.devices.Allow) > 0 {
		p.devices.Allow = append(p.devices.Allow, standardDevices...)
	}
	p.devices.Deny, err = d.findDevices(limits.DenyDevices)
	if err != nil {
		return p, fmt.Errorf("DenyDevices: %w", err)
	}
	return p, nil
}

func (d *Driver) findDevices(paths []string) ([]kernel.Device, error) {
	var found []kernel.Device
	for _, path := range paths {
		device, err := d.kernel.FindDevice(path)
		if err != nil {
			return nil, err
		}
		found = append(found, device)
	}
	return found, nil
}

// prepare gives c the controllers and the room that a plan needs in one tree, or
// says why it cannot be enforced there. It needs the tree's lock.
func (d *Driver) prepare(t *tree, c cgroupfs.Cgroup, p plan) error {
	if err := d.enable(t, c, p.controllers); err != nil {
		return err
	}
	if t == d.controllers[hugetlbController] {
		for size := range p.HugePages {
			if !cgroupfs.Exists(d.sys, kernel.HugePageLimitFile(c, kernel.HugePageName(uint64(size)))) {
				return failure.Unsupported(fmt.Sprintf("the host has no huge pages of %s; /sys/kernel/mm/hugepages lists its sizes", size))
			}
		}
	}
	if t == d.controllers[cpuController] && p.CPUQuota > 0 && !cgroupfs.Exists(d.sys, cpuQuotaFile(c)) {
		return failure.Unsupported("a CPU quota needs a kernel that is built with CONFIG_CFS_BANDWIDTH")
	}
	if d.setsCpuset(t, c, p) {
		return t.prepareCpuset(c, p.Limits)
	}
	return nil
}

func cpuQuotaFile(c cgroupfs.Cgroup) string {
	if c.V2 {
		return c.File("cpu.max")
	}
	return c.File("cpu.cfs_quota_us")
}

// setsCpuset reports whether a plan has anything to write to c's cpuset.
func (d *Driver) setsCpuset(t *tree, c cgroupfs.Cgroup, p plan) bool {
	lifts := p.Lift.CPUs || p.Lift.MemoryNodes
	if t.Has("cpuset") {
		// A v1 cpuset must be filled in, wanted or not, unless a job's holder has done so.
		return p.hasCpuset() || lifts || !t.isHeld(c)
	}
	if t != d.cpuset {
		return false
	}
	return p.hasCpuset() || (lifts && cgroupfs.Exists(d.sys, c.File(cgroupfs.CPUsFile)))
}

// writeLimits sets those of a plan's limits that belong in one tree, but for the
// cpuset and the devices.
func (d *Driver) writeLimits(t *tree, c cgroupfs.Cgroup, p plan) error {
	// write sets one limit, where 0 is none. Without the file there is none to lift.
	write := func(controller, file string, value int64, lift bool, set func(int64) error) error {
		switch {
		case d.controllers[controller] != t:
			return nil
		case value > 0:
			return set(value)
		case lift && cgroupfs.Exists(d.sys, file):
			return set(kernel.NoLimit)
		}
		return nil
	}
	// Memory comes first, since v1 refuses a limit that is below what is in use.
	err := write("memory", c.Dir, int64(p.Memory), p.Lift.Memory, func(n int64) error { return d.limitMemory(c, p, n) })
	if err == nil && t == d.memory && !t.V2 {
		err = d.steerReclaim(c, p)
	}
	if err != nil {
		return err
	}
	quota := int64(math.Round(p.CPUQuota * kernel.CPUPeriod))
	if err := write(cpuController, cpuQuotaFile(c), quota, p.Lift.CPUQuota, func(n int64) error { return d.kernel.LimitCPU(c, n) }); err != nil {
		return err
	}
	if err := write(pidsController, c.File("pids.max"), int64(p.Pids), p.Lift.Pids, func(n int64) error { return d.kernel.LimitPids(c, n) }); err != nil {
		return err
	}
	if t == d.controllers[hugetlbController] {
		return d.writeHugePages(c, p)
	}
	return nil
}

func (d *Driver) writeHugePages(c cgroupfs.Cgroup, p plan) error {
	if len(p.HugePages) == 0 && !p.Lift.HugePages {
		return nil
	}
	for size := jobstep.Size(SmallestHugePage); size <= LargestHugePage; size *= 2 {
		name := kernel.HugePageName(uint64(size))
		var err error
		if limit, limited := p.HugePages[size]; limited {
			err = d.kernel.LimitHugePages(c, name, int64(limit))
		} else if p.Lift.HugePages && cgroupfs.Exists(d.sys, kernel.HugePageLimitFile(c, name)) {
			err = d.kernel.LimitHugePages(c, name, kernel.NoLimit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// limitNew sets a plan on a cgroup that is being made. It needs the tree's lock.
func (d *Driver) limitNew(t *tree, c cgroupfs.Cgroup, p plan) error {
	if err := d.prepare(t, c, p); err != nil {
		return err
	}
	if err := d.writeLimits(t, c, p); err != nil {
		return err
	}
	if t == d.controllers[devicesController] && !p.devices.IsZero() {
		return d.kernel.LimitDevices(c, p.devices)
	}
	return nil
}
