package cgroupacct

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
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
// A recovered step knows its limits once it has had [Step.Restore]. Until then
// Memory also sets Swap, and any list of devices replaces them all.
//
// If the host cannot enforce a limit, the error matches [errors.ErrUnsupported].
// After any error a part of the change may be in force. Repeating it is safe.
func (s *Step) SetLimits(ctx context.Context, change Limits) error {
	return s.wrap("set the limits of", s.change(ctx, func(ctx context.Context, group *hierarchy.Group) error {
		asked := s.askedLimits().with(change)
		write, err := s.node.toWrite(asked, change)
		if err != nil {
			return err
		}
		if err := group.SetLimits(ctx, write); err != nil {
			return err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.asked = asked
		return nil
	}))
}

// Limits returns the limits that are enforced on the step, after every change. A
// recovered step has them from [Step.Restore].
func (s *Step) Limits() Limits { return s.node.Enforced(s.askedLimits()) }

// askedLimits returns a copy of s.asked.
func (s *Step) askedLimits() Limits {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return Limits{}.with(s.asked)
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

// absent names the limits on which l sets nothing.
func (l Limits) absent() Lift {
	return Lift{
		Memory:      l.Memory == 0 && l.Swap == 0 && l.Allocation.Memory == 0,
		CPUs:        len(l.CPUs)+len(l.Allocation.CPUs) == 0,
		MemoryNodes: len(l.MemoryNodes) == 0,
		CPUQuota:    l.CPUQuota == 0,
		Pids:        l.Pids == 0,
		HugePages:   len(l.HugePages) == 0,
		Devices:     len(l.AllowDevices)+len(l.DenyDevices)+len(l.Allocation.WithheldDevices) == 0,
	}
}

// toWrite returns what the kernel must be told of a change, where asked is the
// limits after it. Those that the change leaves alone are not written again: a job's
// other holder, or a manager that died before it saved, may have set newer ones.
func (n *Node) toWrite(asked, change Limits) (hierarchy.Limits, error) {
	untouched := change.absent()
	if untouched == (Limits{}).absent() && change.Lift == (Lift{}) {
		return hierarchy.Limits{}, errors.New("the change names no limit; to take one away, set Limits.Lift")
	}
	asked.HugePages = change.HugePages // each page size is a limit of its own
	enforced, err := n.Enforced(asked.without(untouched)).checked()
	write := enforced.forHierarchy()
	write.Lift = hierarchy.Lift(change.Lift)
	return write, err
}
