package cgrouptest

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// freezerFile returns the file by which c is frozen, and whether it is.
func (c *cgroup) freezerFile() (name string, frozen bool) {
	if c.hierarchy.isV2() {
		return "cgroup.freeze", c.values["cgroup.freeze"] == "1"
	}
	return "freezer.state", c.values["freezer.state"] == "FROZEN"
}

// frozenBy returns a frozen cgroup that holds the process, or nil.
func (p *process) frozenBy() *cgroup {
	for _, c := range p.cgroups {
		for ; c != nil; c = c.parent {
			_, frozen := c.freezerFile()
			if frozen {
				return c
			}
		}
	}
	return nil
}

// defers reports whether a signal must wait until the process is thawed. On v1
// even SIGKILL does, and on v2 none that simply ends the process.
func (p *process) defers(signal syscall.Signal) bool {
	by := p.frozenBy()
	if by == nil || signal == 0 {
		return false
	}
	return !by.hierarchy.isV2() || !p.diesOf(signal)
}

// diesOf reports whether the kernel ends the process without running it.
func (p *process) diesOf(signal syscall.Signal) bool {
	fatal := []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2}
	if !slices.Contains(fatal, signal) {
		return false
	}
	if p.command == nil {
		return true
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.pid)) // one that is gone handles nothing
	for line := range strings.Lines(string(status)) {
		name, mask, _ := strings.Cut(strings.TrimSpace(line), ":\t")
		bits, _ := strconv.ParseUint(mask, 16, 64)
		if slices.Contains([]string{"SigBlk", "SigIgn", "SigCgt"}, name) && bits&(1<<(signal-1)) != 0 {
			return false
		}
	}
	return true
}

// settleFreezer follows a write that froze or thawed c. A real command is stopped
// with SIGSTOP, except for the brief freeze around a signal, which has a mark.
func (k *kernel) settleFreezer(c *cgroup) error {
	file, _ := c.freezerFile()
	isBrief := c.files[file] != nil && c.files[file].mode&fs.ModeSticky != 0
	for _, p := range c.processesBelow() {
		if p.frozenBy() != nil {
			if p.command != nil && !isBrief && !p.stoppedByFreezer {
				p.stoppedByFreezer = true
				_, _ = p.command.Signal(syscall.SIGSTOP) // it may have ended
			}
			continue
		}
		if p.stoppedByFreezer && !p.stoppedBySignal {
			_, _ = p.command.Signal(syscall.SIGCONT)
		}
		pending := p.pending
		p.stoppedByFreezer, p.pending = false, nil
		for _, signal := range pending {
			if k.processes[p.pid] != p {
				break // an earlier one ended it
			}
			if err := k.deliver(p, signal); err != nil {
				return err
			}
		}
	}
	return nil
}
