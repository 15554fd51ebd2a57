package cgroupacct

import (
	"cmp"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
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
// byte stands for no limit on swap.
func (n *Node) Enforced(limits Limits) Limits {
	s, granted := n.site, limits.Allocation
	allocated := cmp.Or(granted.Memory, limits.Memory)
	constrainsMemory := s.constrainRAM == yes || s.constrainSwap != unanswered
	if constrainsMemory && allocated > 0 {
		limits.Allocation.Memory = allocated
		limits.Memory, limits.Swap = s.memoryLimits(allocated, limits.Memory, limits.Swap)
	}
	if s.constrainCores == yes && len(limits.CPUs) == 0 {
		limits.CPUs = granted.CPUs
	}
	if s.constrainDevices == yes {
		limits.DenyDevices = slices.Concat(limits.DenyDevices, granted.WithheldDevices)
	}
	return limits
}

// memoryLimits combines the site's limits for an allocation with those that were
// set outright, where 0 is not set.
func (s site) memoryLimits(allocated, memory, swap jobstep.Size) (jobstep.Size, jobstep.Size) {
	share := func(percent float64) jobstep.Size {
		return min(jobstep.Size(min(float64(allocated)*percent/100, maxMemoryLimit)), maxMemoryLimit)
	}
	var ram, total jobstep.Size // total is of memory and swap together
	switch {
	case s.constrainRAM == yes:
		ram = max(share(s.ramPercent), minMemoryLimit)
		total = ram + share(s.swapPercent)
	case s.constrainSwap == yes:
		ram = max(share(100+s.swapPercent), minMemoryLimit)
		total = ram
	}
	// An outright limit stands unless the site's is lower.
	if ram > 0 {
		memory = min(cmp.Or(memory, ram), ram)
	}
	switch {
	case swap > 0 || memory == 0: // set outright, or there is no limit for it to extend
	case s.constrainSwap == yes:
		swap = min(total-memory, share(s.swapPercent))
	case s.constrainSwap == no:
		swap = hierarchy.UnlimitedSwap
	}
	return memory, swap
}

// enforcedOn is [Node.Enforced] for a StepConfig whose limits have been merged. They
// are checked only now, because the site may supply the Memory that a Swap needs.
func (n *Node) enforcedOn(cfg StepConfig) (StepConfig, error) {
	l, err := n.Enforced(cfg.Limits).checked()
	cfg.Limits = l
	cfg.MemoryLimit, cfg.SwapLimit, cfg.CPUs, cfg.MemoryNodes = l.Memory, l.Swap, l.CPUs, l.MemoryNodes
	return cfg, err
}

// forHierarchy converts limits that are enforced and checked.
func (l Limits) forHierarchy() hierarchy.Limits {
	return hierarchy.Limits{
		Memory: l.Memory, Swap: l.Swap, AllocatedMemory: l.Allocation.Memory,
		CPUs: l.CPUs, MemoryNodes: l.MemoryNodes, CPUQuota: l.CPUQuota, Pids: l.Pids,
		HugePages: l.HugePages, AllowDevices: l.AllowDevices, DenyDevices: l.DenyDevices,
	}
}
