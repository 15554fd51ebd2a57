// Package proc reads a process in /proc, names it for good and waits for it. A
// step's keeper links this package, so it imports nothing heavy.
package proc

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Process names a process for good: a pid that is used again has another birth.
// It holds no descriptor.
type Process struct {
	Pid   int
	Birth uint64 // in clock ticks since boot
}

// BootID is the kernel's name for the boot in which a [Process] means something, or
// "" if that cannot be read.
func BootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// Identify returns the process that has a pid now. If that has ended, reaped or
// not, the error matches ESRCH.
func Identify(pid int) (Process, error) {
	stat, err := ReadStat(pid)
	if stat.HasEnded() {
		err = unix.ESRCH
	}
	return Process{pid, stat.Birth}, err
}

// Check returns nil if the process is running, and ESRCH if it has ended.
func (p Process) Check() error {
	now, err := Identify(p.Pid)
	if err == nil && now != p {
		return unix.ESRCH
	}
	return err
}

// Signal signals the process, or fails as [Process.Check] does.
func (p Process) Signal(signal syscall.Signal) error {
	// The pidfd comes first, so that it is of the process that the check sees.
	pidfd, openErr := unix.PidfdOpen(p.Pid, 0)
	if openErr == nil {
		defer unix.Close(pidfd)
	}
	if err := p.Check(); err != nil {
		return err
	}
	if openErr != nil {
		return unix.Kill(p.Pid, signal)
	}
	return unix.PidfdSendSignal(pidfd, signal, nil, 0)
}

// Children returns the running children that /proc shows.
func (p Process) Children() []Process {
	lists, _ := filepath.Glob("/proc/" + strconv.Itoa(p.Pid) + "/task/*/children")
	var children []Process
	for _, list := range lists {
		pids, _ := os.ReadFile(list) // the thread may have gone
		for word := range strings.FieldsSeq(string(pids)) {
			pid, _ := strconv.Atoi(word)
			if child, err := ReadStat(pid); err == nil && child.Parent == p.Pid && !child.HasEnded() {
				children = append(children, child.Process)
			}
		}
	}
	if p.Check() != nil {
		return nil // they may be those of the pid's next owner
	}
	return children
}
