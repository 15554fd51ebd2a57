package proc

import (
	"os"
	"os/exec"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/descriptors"
)

// AwaitExit returns once a child of this process has exited, and leaves it to be
// reaped. It returns at once for any other pid. Unlike cmd.Wait it holds no
// thread, and it uses no CPU time while nothing happens.
func AwaitExit(child int) {
	if !isRunning(child) {
		return
	}
	if err := awaitPidfd(child); err != nil {
		awaitSIGCHLD(child)
	}
}

func isRunning(child int) bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, child, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err == nil && info.Signo == 0
}

// awaitPidfd waits in the runtime's poller. It takes Linux 5.3 and a descriptor.
func awaitPidfd(child int) error {
	if descriptors.Scarce() {
		return unix.EMFILE
	}
	fd, err := unix.PidfdOpen(child, 0)
	if err != nil {
		return err
	}
	_ = unix.SetNonblock(fd, true) // if not, the poller refuses the file below
	pidfd := os.NewFile(uintptr(fd), "pidfd")
	defer pidfd.Close()
	conn, err := pidfd.SyscallConn()
	if err != nil {
		return err
	}
	return conn.Read(func(uintptr) bool { return !isRunning(child) })
}

// awaitSIGCHLD needs no descriptor, but looks again whenever any child ends.
func awaitSIGCHLD(child int) {
	changed := make(chan os.Signal, 1)
	signal.Notify(changed, unix.SIGCHLD)
	defer signal.Stop(changed)
	// The program may call signal.Reset, and then no signal comes.
	backstop := time.NewTicker(time.Minute)
	defer backstop.Stop()
	for isRunning(child) {
		select {
		case <-changed:
		case <-backstop.C:
		}
	}
}

// SparePidfd gives up the descriptor that package os holds for a command that
// has just started, if descriptors are scarce. A child's pid is as good: it
// stays its own until it is waited for.
func SparePidfd(cmd *exec.Cmd) {
	// Under CommandContext a goroutine of package exec may be using cmd.Process.
	if cmd.Process == nil || cmd.Cancel != nil {
		return
	}
	if descriptors.Scarce() {
		byPid := &os.Process{Pid: cmd.Process.Pid}
		_ = cmd.Process.Release()
		cmd.Process = byPid
	}
}
