// Package limit says what a step's or a job's limits need, and writes them to one
// cgroup at a time. It makes no cgroup, takes no lock and moves no process.
package limit

import (
	"fmt"

	"github.com/jobstep/jobstep"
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
	Keep                      Keep
}

// Keep is for a caller that may not know what is in force. A limit on memory or swap
// that the cgroup has then wins over the caller's, and device rules are added to.
type Keep struct{ Memory, Swap, Devices bool }

// Lift says of each limit whether it is taken away where it is absent. Otherwise
// it stays as it is.
type Lift struct{ Memory, CPUs, MemoryNodes, CPUQuota, Pids, HugePages, Devices bool }

// The sizes of huge page that any architecture has are powers of two in this range.
const (
	SmallestHugePage = 16 << 10
	LargestHugePage  = 16 << 30
)

func (l Limits) hasCpuset() bool { return len(l.CPUs)+len(l.MemoryNodes) > 0 }

// A step gets these controllers only when something asks for them. On v1 each
// further hierarchy makes a launch slower, and on either version the cpu
// controller changes how the kernel shares out time.
const (
	CPUController     = "cpu"
	PidsController    = "pids"
	HugetlbController = "hugetlb"
	DevicesController = "devices"
)

// OptionalControllers lists them.
func OptionalControllers() []string {
	return []string{CPUController, PidsController, HugetlbController, DevicesController}
}

// Controllers returns those that the limits need beside memory.
func (l Limits) Controllers() (names []string) {
	need := func(controller string, needed bool) {
		if needed {
			names = append(names, controller)
		}
	}
	need("cpuset", l.hasCpuset())
	need(CPUController, l.CPUQuota > 0)
	need(PidsController, l.Pids > 0)
	need(HugetlbController, len(l.HugePages) > 0)
	need(DevicesController, len(l.AllowDevices)+len(l.DenyDevices) > 0)
	return names
}

// CheckController fails unless the v2 cgroup c has a controller.
func CheckController(sys cgroupfs.Files, c cgroupfs.Cgroup, name string) error {
	listed, err := cgroupfs.Lists(sys, c.File("cgroup.controllers"), name)
	if err == nil && !listed {
		return fmt.Errorf("%s does not have the %s controller", c.Dir, name)
	}
	return err
}
