package cgroupfs

import (
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

func (c Cgroup) forLaunch() launch.Cgroup {
	return launch.Cgroup{Dir: c.Dir, Mount: c.Mount, Root: c.Root, V2: c.V2, Options: c.Options}
}

// Start implements [System].
func (Host) Start(start launch.Starter, in []Cgroup, oomScore int) (launch.Process, error) {
	placement := launch.Placement{OOMScore: oomScore}
	for _, c := range in {
		placement.Cgroups = append(placement.Cgroups, c.forLaunch())
	}
	pid, err := start(placement)
	if err != nil {
		return launch.Process{}, err
	}
	// One that has ended already, or that /proc hides, has no birth to match later.
	process, _ := launch.Identify(pid)
	return process, nil
}

// CheckStart implements [System].
func (Host) CheckStart(c Cgroup) error { return launch.Check(c.forLaunch()) }

// CanCloneInto implements [System].
func (Host) CanCloneInto() bool { return launch.CanCloneInto() }

// SignalProcess implements [System].
func (Host) SignalProcess(p launch.Process, signal syscall.Signal) error { return p.Signal(signal) }

// Children implements [System].
func (Host) Children(p launch.Process) []launch.Process { return p.Children() }
