package cgroupacct

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
)

// Allocation is what a scheduler granted to a step or a job. It limits nothing by
// itself: the site's cgroup.conf decides, on a [Node] that a plugin has opened with
// it. A limit that is set outright is never lifted by that.
type Allocation struct {
	// Memory is what AllowedRAMSpace and AllowedSwapSpace are percentages of. Where
	// it is 0, [Limits.Memory] stands for it.
	Memory jobstep.Size `json:"memory_bytes,omitzero"`
	// CPUs confine the processes under ConstrainCores=yes.
	CPUs []int `json:"cpus,omitempty"`
	// WithheldDevices has the paths of the node's GPUs and such that were not
	// granted. They are denied under ConstrainDevices=yes.
	WithheldDevices []string `json:"withheld_devices,omitempty"`
}

// Enforced returns the limits that this node sets when it is given limits, which
// the site's cgroup.conf may add to; see [Allocation]. A Swap of 4 EiB less one
// byte stands for no limit on swap. Where the host counts huge pages as memory, a
// memory limit denies them; see [FeatureHugePages].
func (n *Node) Enforced(limits Limits) Limits {
	s, granted := n.site, limits.Allocation
	allocated := cmp.Or(granted.Memory, limits.Memory)
	constrainsMemory := s.constrainRAM == yes || s.constrainSwap != unanswered
	if constrainsMemory && (allocated > 0 || s.maxRAM > 0) {
		limits.Allocation.Memory = allocated
		limits.Memory, limits.Swap = s.memoryLimits(allocated, limits.Memory, limits.Swap)
	}
	if n.cgroups != nil && limits.Memory > 0 {
		limits.HugePages = denying(n.cgroups.HugePages().Charged(), limits.HugePages)
	}
	if s.constrainCores == yes && len(limits.CPUs) == 0 {
		limits.CPUs = granted.CPUs
	}
	if s.constrainDevices == yes {
		limits.DenyDevices = slices.Concat(limits.DenyDevices, granted.WithheldDevices)
	}
	return limits
}

// denying returns limits on huge pages with 0 for each of sizes that they lack.
func denying(sizes []jobstep.Size, limits map[jobstep.Size]jobstep.Size) map[jobstep.Size]jobstep.Size {
	if len(sizes) == 0 {
		return limits
	}
	all := map[jobstep.Size]jobstep.Size{}
	for _, size := range sizes {
		all[size] = 0
	}
	maps.Copy(all, limits)
	return all
}

// memoryLimits combines the site's limits for an allocation with those that were
// set outright. For each, 0 is not set.
func (s site) memoryLimits(allocated, memory, swap jobstep.Size) (jobstep.Size, jobstep.Size) {
	share := func(percent float64) jobstep.Size { return percentOf(allocated, percent) }
	bounded := func(size jobstep.Size) jobstep.Size {
		// As in Slurm, a step without an allocation gets the most that any may have.
		if allocated == 0 {
			size = cmp.Or(s.unreserved, s.maxRAM)
		}
		if s.maxRAM > 0 {
			size = min(size, s.maxRAM)
		}
		return max(size, s.minRAM, minMemoryLimit)
	}
	var ram, total jobstep.Size // total is of memory and swap together
	switch {
	case s.constrainRAM == yes:
		ram = bounded(share(s.ramPercent))
		total = max(ram, share(s.ramPercent)+share(s.swapPercent))
	case s.constrainSwap == yes:
		ram = bounded(share(100 + s.swapPercent))
		total = ram
	}
	// The key's default is no, as in Slurm. A limit that is set outright keeps its own default.
	swapIsFree := s.constrainSwap == no || (s.constrainSwap == unanswered && memory == 0)
	// An outright limit stands unless the site's is lower.
	if ram > 0 {
		memory = min(cmp.Or(memory, ram), ram)
	}
	switch {
	case swap > 0 || memory == 0: // set outright, or there is no limit for it to extend
	case s.constrainSwap == yes:
		swap = min(total-memory, share(s.swapPercent))
		if room := s.maxTotal - min(memory, s.maxTotal); s.maxTotal > 0 && (swap > room || allocated == 0) {
			swap = room
		}
	case swapIsFree:
		swap = limit.UnlimitedSwap
	}
	return memory, swap
}

// enforceable is [Node.Enforced] for limits that may be wrong. Most are checked only
// afterwards, because the site may supply the Memory that a Swap needs.
func (n *Node) enforceable(asked Limits) (Limits, error) {
	if granted := asked.Allocation.Memory; granted > 0 && granted < minMemoryLimit {
		return asked, fmt.Errorf("an allocation of %s is below the least, 1 MiB; is a unit missing?", granted)
	}
	limits, err := n.Enforced(asked).checked()
	if n.cgroups != nil && err == nil {
		err = n.cgroups.HugePages().Check(limits.forHierarchy())
	}
	return limits, err
}

// forHierarchy converts limits that are enforced and checked.
func (l Limits) forHierarchy() limit.Limits {
	return limit.Limits{
		Memory: l.Memory, Swap: l.Swap, AllocatedMemory: l.Allocation.Memory,
		CPUs: l.CPUs, MemoryNodes: l.MemoryNodes, CPUQuota: l.CPUQuota, Pids: l.Pids,
		HugePages: l.HugePages, AllowDevices: l.AllowDevices, DenyDevices: l.DenyDevices,
	}
}
