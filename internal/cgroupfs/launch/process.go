package launch

import (
	"errors"
	"fmt"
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

// processState is what we use of /proc/PID/stat.
type processState struct {
	birth  uint64
	parent int
	ended  bool
}

// parseState reads "pid (name) state parent ...". The name may hold any byte.
func parseState(stat string) (state processState, ok bool) {
	const stateAt, parentAt, threadsAt, birthAt = 0, 1, 17, 19
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	if len(fields) <= birthAt {
		return state, false
	}
	parent, parentErr := strconv.Atoi(fields[parentAt])
	threads, threadsErr := strconv.Atoi(fields[threadsAt])
	birth, birthErr := strconv.ParseUint(fields[birthAt], 10, 64)
	// A process whose main thread has exited looks like a zombie, yet runs on.
	isZombie := fields[stateAt] == "Z" || fields[stateAt] == "X"
	return processState{birth, parent, isZombie && threads <= 1}, errors.Join(parentErr, threadsErr, birthErr) == nil
}

// stateOf fails with ESRCH for a process that has ended, reaped or not.
func stateOf(pid int) (processState, error) {
	path := "/proc/" + strconv.Itoa(pid) + "/stat"
	stat, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return processState{}, unix.ESRCH
	}
	if err != nil {
		return processState{}, err
	}
	state, ok := parseState(string(stat))
	if !ok {
		return state, fmt.Errorf("%s: cannot read %.60q", path, stat)
	}
	if state.ended {
		return state, unix.ESRCH
	}
	return state, nil
}

// Identify returns the process that has a pid now. If that has ended, the error
// matches ESRCH.
func Identify(pid int) (Process, error) {
	state, err := stateOf(pid)
	return Process{pid, state.birth}, err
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
			if state, err := stateOf(pid); err == nil && state.parent == p.Pid {
				children = append(children, Process{pid, state.birth})
			}
		}
	}
	if p.Check() != nil {
		return nil // they may be those of the pid's next owner
	}
	return children
}
