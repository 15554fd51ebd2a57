package kernel

import (
	"os"
	"os/exec"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Starter starts processes in cgroups.
type Starter interface {
	// Start starts cmd inside one cgroup of each of some hierarchies.
	Start(cmd *exec.Cmd, in []cgroupfs.Cgroup, oomScore int) (proc.Process, error)
	// CheckStart says why no command could start in c, which need not exist.
	CheckStart(c cgroupfs.Cgroup) error
	// CanCloneInto reports whether Start can use clone3 for a v2 cgroup.
	CanCloneInto() bool

	// Expect is Start for a command that a keeper will start, with env added to its
	// environment. Arrived follows if it does. A real kernel needs neither, but a
	// fake one has no other way to learn of the process.
	Expect(in []cgroupfs.Cgroup) (env []string, err error)
	Arrived(in []cgroupfs.Cgroup, p proc.Process)
}

// Signaller reaches running processes.
type Signaller interface {
	Signal(pid int, signal syscall.Signal) error
	// SignalProcess reaches a process wherever it is, and fails with ESRCH once
	// that has ended.
	SignalProcess(p proc.Process, signal syscall.Signal) error
	Children(p proc.Process) []proc.Process
	// Self returns the caller's pid.
	Self() int
}

// ForSpawn returns c as plain data.
func ForSpawn(c cgroupfs.Cgroup) spawn.Cgroup {
	return spawn.Cgroup{Dir: c.Dir, Mount: c.Mount, Root: c.Root, V2: c.V2, Options: c.Options}
}

func (h host) Start(cmd *exec.Cmd, in []cgroupfs.Cgroup, oomScore int) (proc.Process, error) {
	placement := spawn.Placement{OOMScore: oomScore}
	for _, c := range in {
		placement.Cgroups = append(placement.Cgroups, ForSpawn(c))
	}
	h.Budget.MakeRoom()
	if err := spawn.Start(cmd, placement); err != nil {
		return proc.Process{}, err
	}
	// One that has ended already, or that /proc hides, has no birth to match later.
	var process proc.Process
	_ = h.Budget.Borrow(func() (err error) {
		process, err = proc.Identify(cmd.Process.Pid)
		return err
	})
	return process, nil
}

func (host) CheckStart(c cgroupfs.Cgroup) error         { return spawn.Check(ForSpawn(c)) }
func (host) CanCloneInto() bool                         { return spawn.CanCloneInto() }
func (host) Expect([]cgroupfs.Cgroup) ([]string, error) { return nil, nil }
func (host) Arrived([]cgroupfs.Cgroup, proc.Process)    {}
func (host) Children(p proc.Process) []proc.Process     { return p.Children() }

func (host) Self() int { return os.Getpid() }

func (host) Signal(pid int, signal syscall.Signal) error { return syscall.Kill(pid, signal) }

func (h host) SignalProcess(p proc.Process, signal syscall.Signal) error {
	return h.Budget.Borrow(func() error { return p.Signal(signal) })
}
