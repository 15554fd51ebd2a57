package proctree

import (
	"bytes"
	"fmt"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// CheckAdoptable refuses the pids that the kernel would wrongly accept. self is the caller's.
func CheckAdoptable(sys cgroupfs.Files, self, pid int) error {
	if pid == self || cgroupfs.Exists(sys, fmt.Sprintf("/proc/self/task/%d", pid)) {
		return fmt.Errorf("pid %d is the manager itself, which would be killed with the step", pid)
	}
	status, err := sys.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if isShortage(err) {
		return err
	}
	if bytes.Contains(status, []byte("\nState:\tZ")) && bytes.Contains(status, []byte("\nThreads:\t1\n")) {
		return fmt.Errorf("pid %d has exited: %w", pid, syscall.ESRCH)
	}
	return nil
}
