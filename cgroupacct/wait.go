package cgroupacct

import (
	"errors"
	"os/exec"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// Wait is cmd.Wait for a command given to [Step.Start]. It returns the status
// as a shell would, 128 + signal for a killed command, and records it for the
// [Report]. A non-zero status is not an error.
//
// The gatherer on /proc learns a command's last CPU time and peak only here.
// Unlike cmd.Wait, it holds no thread while the command runs.
func (s *Step) Wait(task int, cmd *exec.Cmd) (status int, err error) {
	account, err := s.account(task)
	if err != nil {
		return UnknownStatus, s.wrapTask("wait for", task, err)
	}
	err = waitFor(cmd)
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

// waitFor is cmd.Wait, which would hold a thread for as long as the command runs.
func waitFor(cmd *exec.Cmd) error {
	// For a traced command cmd.Wait also returns at a stop.
	isTraced := cmd.SysProcAttr != nil && cmd.SysProcAttr.Ptrace
	if cmd.Process != nil && cmd.ProcessState == nil && !isTraced {
		proc.AwaitExit(cmd.Process.Pid)
	}
	return cmd.Wait()
}
