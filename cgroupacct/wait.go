package cgroupacct

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"golang.org/x/sys/unix"
)

// Wait is cmd.Wait for a command given to [Step.Start]. It returns the status
// as a shell would, 128 + signal for a killed command, and records it for the
// [Report]. A non-zero status is not an error.
//
// The gatherer on /proc learns a command's last CPU time and peak only here.
// Beyond 1,024 calls at once, one can return up to half a second late.
func (s *Step) Wait(task int, cmd *exec.Cmd) (status int, err error) {
	account, err := s.account(task)
	if err != nil {
		return UnknownStatus, s.wrapTask("wait for", task, err)
	}
	err = s.node.wait(cmd)
	if cmd.ProcessState == nil {
		return UnknownStatus, s.wrapTask("wait for", task, err)
	}
	if _, failed := errors.AsType[*exec.ExitError](err); failed {
		err = nil
	}
	status = cmd.ProcessState.ExitCode()
	if wait, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && wait.Signaled() {
		status = 128 + int(wait.Signal())
	}
	if observer, ok := s.group.(ExitObserver); ok {
		observer.Exited(task, cmd.ProcessState)
	}
	account.exited(status)
	return status, s.wrapTask("wait for", task, err)
}

// maxBlockedWaits is there because each cmd.Wait pins a thread, and a Go
// program dies at 10,000 threads.
const maxBlockedWaits = 1024

func (n *Node) wait(cmd *exec.Cmd) error {
	pause := cgroupfs.Backoff{Max: time.Second / 2}
	for n.waits.Add(1) > maxBlockedWaits && cmd.Process != nil && isRunning(cmd.Process.Pid) {
		n.waits.Add(-1)
		_ = pause.Wait(context.Background())
	}
	defer n.waits.Add(-1)
	return cmd.Wait()
}

func isRunning(child int) bool {
	var info unix.Siginfo
	return unix.Waitid(unix.P_PID, child, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) == nil && info.Signo == 0
}

// sparePidfd gives up the descriptor that package os holds for a started command
// if half of all descriptors are in use. A child's pid is as good: it stays its
// own until it is waited for.
func sparePidfd(cmd *exec.Cmd) {
	var limit unix.Rlimit
	// Under CommandContext a goroutine of package exec may be using cmd.Process.
	if cmd.Process == nil || cmd.Cancel != nil || unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return
	}
	scarce := false
	_ = cmd.Process.WithHandle(func(pidfd uintptr) { scarce = uint64(pidfd) >= limit.Cur/2 }) // the lowest that was free
	if scarce {
		byPid := &os.Process{Pid: cmd.Process.Pid}
		_ = cmd.Process.Release()
		cmd.Process = byPid
	}
}
