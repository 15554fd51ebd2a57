package cgroupacct

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
)

// Lift names the limits that [Step.SetLimits] is to take away, each with its part
// of the [Allocation]. Its JSON form is stable.
type Lift struct {
	Memory      bool `json:"memory,omitzero"` // and Swap
	CPUs        bool `json:"cpus,omitzero"`
	MemoryNodes bool `json:"memory_nodes,omitzero"`
	CPUQuota    bool `json:"cpu_quota,omitzero"`
	Pids        bool `json:"pids,omitzero"`
	HugePages   bool `json:"huge_pages,omitzero"`
	Devices     bool `json:"devices,omitzero"` // those allowed and those denied
}

// SetLimits changes the step's limits, whether or not it is running. It takes away
// those that change.Lift names, and then sets each field that is not zero. Every
// other limit stays. It waits for any task that is being started.
//
// A recovered step knows its limits once it has had [Step.Restore]. Until then a
// list of devices adds to its rules, and only [Lift] gives a device back.
//
// If the host cannot enforce a limit, the error matches [errors.ErrUnsupported].
// After any error a part of the change may be in force. Repeating it is safe.
func (s *Step) SetLimits(ctx context.Context, change Limits) error {
	return s.wrap("set the limits of", s.change(ctx, func(ctx context.Context, group cgroupGroup) error {
		next, write, err := s.node.planChange(s.knownLimits(), change)
		if err != nil {
			return typed(err)
		}
		if err := group.SetLimits(ctx, write); err != nil {
			return typed(err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.limits = next
		return nil
	}))
}

// Limits returns the limits that are enforced on the step, after every change. A
// recovered step has them from [Step.Restore].
func (s *Step) Limits() Limits { return Limits{}.with(s.knownLimits().Enforced) }

func (s *Step) knownLimits() knownLimits {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.limits
}

// knownLimits is what a manager remembers of a step's or a job's limits, since the
// kernel does not tell. Its lists are never changed in place.
type knownLimits struct {
	Asked    Limits `json:"asked,omitzero"`
	Enforced Limits `json:"enforced,omitzero"` // what the site made of them, at the time
	// Complete is false where another manager may have set limits that these lack: for
	// a job, and for a recovered step unless its restored state goes back to Create.
	Complete bool `json:"complete,omitzero"`
}

func newKnownLimits(asked, enforced Limits) knownLimits {
	return knownLimits{}.with(knownLimits{Asked: asked, Enforced: enforced})
}

func (k knownLimits) with(newer knownLimits) knownLimits {
	return knownLimits{k.Asked.with(newer.Asked), k.Enforced.with(newer.Enforced), k.Complete || newer.Complete}
}

// with returns l after a change. The result shares no memory with either.
func (l Limits) with(change Limits) Limits {
	l = l.without(change.Lift)
	var hugePages map[jobstep.Size]jobstep.Size
	if len(l.HugePages)+len(change.HugePages) > 0 {
		hugePages = maps.Collect(maps.All(l.HugePages))
		maps.Copy(hugePages, change.HugePages)
	}
	return Limits{
		Memory:       cmp.Or(change.Memory, l.Memory),
		Swap:         cmp.Or(change.Swap, l.Swap),
		CPUs:         listOr(change.CPUs, l.CPUs),
		MemoryNodes:  listOr(change.MemoryNodes, l.MemoryNodes),
		CPUQuota:     cmp.Or(change.CPUQuota, l.CPUQuota),
		Pids:         cmp.Or(change.Pids, l.Pids),
		HugePages:    hugePages,
		AllowDevices: listOr(change.AllowDevices, l.AllowDevices),
		DenyDevices:  listOr(change.DenyDevices, l.DenyDevices),
		Allocation: Allocation{
			Memory:          cmp.Or(change.Allocation.Memory, l.Allocation.Memory),
			CPUs:            listOr(change.Allocation.CPUs, l.Allocation.CPUs),
			WithheldDevices: listOr(change.Allocation.WithheldDevices, l.Allocation.WithheldDevices),
		},
	}
}

// listOr copies the first list that is not empty.
func listOr[T int | string](first, second []T) []T {
	if len(first) > 0 {
		return slices.Clone(first)
	}
	return slices.Clone(second)
}

func (l Limits) without(lift Lift) Limits {
	if lift.Memory {
		l.Memory, l.Swap, l.Allocation.Memory = 0, 0, 0
	}
	if lift.CPUs {
		l.CPUs, l.Allocation.CPUs = nil, nil
	}
	if lift.MemoryNodes {
		l.MemoryNodes = nil
	}
	if lift.CPUQuota {
		l.CPUQuota = 0
	}
	if lift.Pids {
		l.Pids = 0
	}
	if lift.HugePages {
		l.HugePages = nil
	}
	if lift.Devices {
		l.AllowDevices, l.DenyDevices, l.Allocation.WithheldDevices = nil, nil, nil
	}
	return l
}

// untouched names the limits that l, as a change, neither sets nor lifts.
func (l Limits) untouched() Lift {
	memory := !l.Lift.Memory && l.Memory == 0 && l.Swap == 0 && l.Allocation.Memory == 0
	return Lift{
		Memory:      memory,
		CPUs:        !l.Lift.CPUs && len(l.CPUs)+len(l.Allocation.CPUs) == 0,
		MemoryNodes: !l.Lift.MemoryNodes && len(l.MemoryNodes) == 0,
		CPUQuota:    !l.Lift.CPUQuota && l.CPUQuota == 0,
		Pids:        !l.Lift.Pids && l.Pids == 0,
		HugePages:   !l.Lift.HugePages && len(l.HugePages) == 0 && memory, // a memory limit may deny them
		Devices:     !l.Lift.Devices && len(l.AllowDevices)+len(l.DenyDevices)+len(l.Allocation.WithheldDevices) == 0,
	}
}

// planChange returns the limits after a change, and what the kernel must be told.
// Those that the change leaves alone are not written again: a job's other holder, or
// a manager that died before it saved, may have set newer ones.
func (n *Node) planChange(known knownLimits, change Limits) (next knownLimits, write limit.Limits, err error) {
	if change.untouched() == (Limits{}).untouched() {
		return known, write, errors.New("the change names no limit; to take one away, set Limits.Lift")
	}
	next.Asked, next.Complete = known.Asked.with(change), known.Complete
	all, err := n.enforceable(next.Asked)
	changed := all.without(change.untouched())
	changed.Lift = change.Lift
	// Memory and swap are written together.
	changed.Lift.Memory = changed.Lift.Memory || changed.Memory > 0
	next.Enforced = known.Enforced.with(changed)
	write = changed.forHierarchy()
	write.Lift = limit.Lift(changed.Lift)
	if !known.Complete {
		write.Keep = limit.Keep{
			Memory: !change.Lift.Memory && change.Memory == 0 && change.Allocation.Memory == 0,
			// The site's keys may give new swap with new memory.
			Swap:    !change.Lift.Memory && change.Swap == 0 && changed.Swap == known.Enforced.Swap,
			Devices: !change.Lift.Devices,
		}
	}
	return next, write, err
}
