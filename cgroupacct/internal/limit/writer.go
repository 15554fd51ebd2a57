package limit

import (
	"fmt"
	"math"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Tree is what a [Writer] must know of the hierarchy that it writes in.
type Tree interface {
	// Serves reports whether steps get a controller from this hierarchy.
	Serves(controller string) bool
	// IsHeld reports whether c is a job that somebody holds, and so has limits of its own.
	IsHeld(c cgroupfs.Cgroup) bool
}

// Writer sets those of a plan's limits that belong in one hierarchy. The cgroups
// that it is given have the plan's controllers already.
type Writer struct {
	Files        cgroupfs.Files
	Kernel       kernel.Limiter
	Tree         Tree
	Base, Prefix cgroupfs.Cgroup // Base was there before us
	Reclaim      Reclaim
}

// Prepare gives c the room that a plan needs, or says why it cannot be enforced
// there. It needs the hierarchy's lock.
func (w Writer) Prepare(c cgroupfs.Cgroup, p Plan) error {
	if w.Tree.Serves(HugetlbController) {
		for size := range p.HugePages {
			if !cgroupfs.Exists(w.Files, kernel.HugePageLimitFile(c, kernel.HugePageName(uint64(size)))) {
				return failure.Unsupported(fmt.Sprintf("the host has no huge pages of %s; /sys/kernel/mm/hugepages lists its sizes", size))
			}
		}
	}
	if w.Tree.Serves(CPUController) && p.CPUQuota > 0 && !HasCPUQuota(w.Files, c) {
		return failure.Unsupported("a CPU quota needs a kernel that is built with CONFIG_CFS_BANDWIDTH")
	}
	if w.setsCpuset(c, p) {
		return w.prepareCpuset(c, p.Limits)
	}
	return nil
}

// HasCPUQuota reports whether the kernel can hold c, which has the cpu controller, to a quota.
func HasCPUQuota(sys cgroupfs.Files, c cgroupfs.Cgroup) bool {
	return cgroupfs.Exists(sys, cpuQuotaFile(c))
}

func cpuQuotaFile(c cgroupfs.Cgroup) string {
	if c.V2 {
		return c.File("cpu.max")
	}
	return c.File("cpu.cfs_quota_us")
}

// setsCpuset reports whether a plan has anything to write to c's cpuset.
func (w Writer) setsCpuset(c cgroupfs.Cgroup, p Plan) bool {
	lifts := p.Lift.CPUs || p.Lift.MemoryNodes
	if c.Has("cpuset") {
		// A v1 cpuset must be filled in, wanted or not, unless a job's holder has done so.
		return p.hasCpuset() || lifts || !w.Tree.IsHeld(c)
	}
	if !w.Tree.Serves("cpuset") {
		return false
	}
	return p.hasCpuset() || (lifts && cgroupfs.Exists(w.Files, c.File(cgroupfs.CPUsFile)))
}

// writeLimits sets all but the cpuset and the devices.
func (w Writer) writeLimits(c cgroupfs.Cgroup, p Plan) error {
	// write sets one limit, where 0 is none. Without the file there is none to lift.
	write := func(controller, file string, value int64, lift bool, set func(int64) error) error {
		switch {
		case !w.Tree.Serves(controller):
			return nil
		case value > 0:
			return set(value)
		case lift && cgroupfs.Exists(w.Files, file):
			return set(kernel.NoLimit)
		}
		return nil
	}
	// Memory comes first, since v1 refuses a limit that is below what is in use.
	err := write("memory", c.Dir, int64(p.Memory), p.Lift.Memory, func(int64) error { return w.limitMemory(c, &p) })
	if err == nil && w.Tree.Serves("memory") && !c.V2 {
		err = w.steerReclaim(c, p)
	}
	if err != nil {
		return err
	}
	quota := int64(math.Round(p.CPUQuota * kernel.CPUPeriod))
	if err := write(CPUController, cpuQuotaFile(c), quota, p.Lift.CPUQuota, func(n int64) error { return w.Kernel.LimitCPU(c, n) }); err != nil {
		return err
	}
	if err := write(PidsController, c.File("pids.max"), int64(p.Pids), p.Lift.Pids, func(n int64) error { return w.Kernel.LimitPids(c, n) }); err != nil {
		return err
	}
	if w.Tree.Serves(HugetlbController) {
		return w.writeHugePages(c, p)
	}
	return nil
}

func (w Writer) writeHugePages(c cgroupfs.Cgroup, p Plan) error {
	if len(p.HugePages) == 0 && !p.Lift.HugePages {
		return nil
	}
	for size := jobstep.Size(SmallestHugePage); size <= LargestHugePage; size *= 2 {
		name := kernel.HugePageName(uint64(size))
		var err error
		if limit, limited := p.HugePages[size]; limited {
			err = w.Kernel.LimitHugePages(c, name, int64(limit))
		} else if p.Lift.HugePages && cgroupfs.Exists(w.Files, kernel.HugePageLimitFile(c, name)) {
			err = w.Kernel.LimitHugePages(c, name, kernel.NoLimit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Init sets a plan on a cgroup that is being made. It needs the hierarchy's lock.
func (w Writer) Init(c cgroupfs.Cgroup, p Plan) error {
	if err := w.Prepare(c, p); err != nil {
		return err
	}
	if err := w.writeLimits(c, p); err != nil {
		return err
	}
	if w.Tree.Serves(DevicesController) && !p.Devices.IsZero() {
		return w.Kernel.LimitDevices(c, p.Devices)
	}
	return nil
}

// Change follows Prepare for a cgroup that may have processes, and needs no lock. It
// leaves the devices to the caller, who may have to move tasks out of their way.
func (w Writer) Change(c cgroupfs.Cgroup, p Plan) error {
	if err := w.writeLimits(c, p); err != nil {
		return err
	}
	if w.setsCpuset(c, p) {
		return w.changeCpuset(c, p.Limits)
	}
	return nil
}
