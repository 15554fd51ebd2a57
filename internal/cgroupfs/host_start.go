package cgroupfs

import (
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

func (c Cgroup) forLaunch() launch.Cgroup {
	return launch.Cgroup{Dir: c.Dir, Mount: c.Mount, Root: c.Root, V2: c.V2, Options: c.Options}
}

// Start implements [System].
func (h Host) Start(start launch.Starter, in []Cgroup, oomScore int) (launch.Process, error) {
	placement := launch.Placement{OOMScore: oomScore}
	for _, c := range in {
		placement.Cgroups = append(placement.Cgroups, c.forLaunch())
	}
	h.Budget.MakeRoom()
	pid, err := start(placement)
	if err != nil {
		return launch.Process{}, err
	}
	// One that has ended already, or that /proc hides, has no birth to match later.
	var process launch.Process
	_ = h.Budget.Borrow(func() (err error) {
		process, err = launch.Identify(pid)
		return err
	})
	return process, nil
}

// CheckStart implements [System].
func (Host) CheckStart(c Cgroup) error { return launch.Check(c.forLaunch()) }

// CanCloneInto implements [System].
func (Host) CanCloneInto() bool { return launch.CanCloneInto() }

// SignalProcess implements [System].
func (h Host) SignalProcess(p launch.Process, signal syscall.Signal) error {
	return h.Budget.Borrow(func() error { return p.Signal(signal) })
}

// Children implements [System].
func (Host) Children(p launch.Process) []launch.Process { return p.Children() }
