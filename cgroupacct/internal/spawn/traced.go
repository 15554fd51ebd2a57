package spawn

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// forkTraced has the kernel stop the child at the end of exec, moves it, and
// lets it go. It is slower, and exec's own few pages are charged to the caller.
// A command that asked to be traced stays stopped, for its caller to wait for.
func (s *start) forkTraced() error {
	if err := s.checkTraceable(); err != nil {
		return err
	}
	callerTraces := s.cmd.SysProcAttr.Ptrace
	s.cmd.SysProcAttr.Ptrace = true
	mask, err := withSignalsBlocked(s.fork)
	if err != nil {
		return err
	}
	pid := s.cmd.Process.Pid
	err = s.moveTraced(pid, mask)
	if err == nil && !callerTraces {
		err = os.NewSyscallError("ptrace", unix.PtraceDetach(pid))
	}
	// A child that was killed meanwhile has started, and its status tells the rest.
	if err != nil && !errors.Is(err, unix.ESRCH) {
		s.abandon()
		return err
	}
	return nil
}

// withSignalsBlocked returns the mask that the child should have. Any signal
// stops a traced child until its tracer answers. Before exec that would be for
// ever, since the tracer is this thread, which is waiting for the exec.
func withSignalsBlocked(fork func() error) (mask unix.Sigset_t, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var blocked unix.Sigset_t
	for i := range blocked.Val {
		blocked.Val[i] = ^blocked.Val[i]
	}
	// exec stops the child with SIGTRAP, and Go needs the others to panic.
	for _, needed := range []unix.Signal{unix.SIGTRAP, unix.SIGSEGV, unix.SIGBUS, unix.SIGFPE} {
		blocked.Val[0] &^= 1 << (needed - 1)
	}
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &blocked, &mask); err != nil {
		return mask, os.NewSyscallError("sigprocmask", err)
	}
	err = fork()
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &mask, nil) // it has just worked
	return mask, err
}

func (s *start) moveTraced(pid int, mask unix.Sigset_t) error {
	var info unix.Siginfo
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
	}
	if err != nil {
		return os.NewSyscallError("waitid", err)
	}
	// Only now is it sure what runs: the path may have named a script.
	if s.losesPrivilege("/proc/" + strconv.Itoa(pid) + "/exe") {
		return s.privilegeRefusal()
	}
	for _, c := range s.placement.Cgroups {
		if err := writeFile(c.Dir+"/cgroup.procs", strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	if err := setAffinity(pid, s.cpus); err != nil {
		return err
	}
	const kernelMaskSize = 8
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SETSIGMASK, uintptr(pid), kernelMaskSize, uintptr(unsafe.Pointer(&mask)), 0, 0)
	if errno != 0 {
		return os.NewSyscallError("ptrace", errno)
	}
	return nil
}

// mayTrace is for a start that has another, poorer way.
func (s *start) mayTrace() bool { return s.checkTraceable() == nil && probePtrace() == nil }

// checkTraceable refuses a command that tracing would change.
func (s *start) checkTraceable() error {
	attr := s.cmd.SysProcAttr
	switch {
	case (attr.Cloneflags|attr.Unshareflags)&unix.CLONE_NEWCGROUP != 0:
		return unsupported("here a task enters its cgroups after exec, too late for CLONE_NEWCGROUP")
	case attr.Cloneflags&unix.CLONE_PARENT != 0:
		return unsupported("here a task starts under ptrace, which rules out CLONE_PARENT")
	case s.losesPrivilege(pathOf(s.cmd, s.cmd.Path)):
		return s.privilegeRefusal()
	}
	return nil
}

func (s *start) privilegeRefusal() error {
	return unsupported("here a task starts under ptrace, which would drop the set-user-id, set-group-id or capabilities of " +
		s.cmd.Path + "; run it through env")
}

// losesPrivilege reports whether a program would run with less under ptrace.
func (s *start) losesPrivilege(path string) bool {
	uid, gid := uint32(os.Geteuid()), uint32(os.Getegid())
	if credential := s.cmd.SysProcAttr.Credential; credential != nil {
		uid, gid = credential.Uid, credential.Gid
	}
	var file unix.Stat_t
	if uid == 0 || unix.Stat(path, &file) != nil {
		return false // root may trace anything, and exec reports a missing file
	}
	setsUser := file.Mode&unix.S_ISUID != 0 && file.Uid != uid
	setsGroup := file.Mode&unix.S_ISGID != 0 && file.Gid != gid
	_, err := unix.Getxattr(path, "security.capability", nil)
	hasCapabilities := err == nil
	return setsUser || setsGroup || hasCapabilities
}

// probePtrace has a child ask to be traced and then exec nothing. Yama, seccomp
// and a debugger that follows forks can each refuse the first.
func probePtrace() error {
	var pid int
	_, err := withSignalsBlocked(func() (err error) {
		pid, err = syscall.ForkExec("", nil, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{Ptrace: true}})
		return err
	})
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err == nil {
		_, _ = unix.Wait4(pid, nil, 0, nil)
		return unsupported("a seccomp filter kills the process that calls it")
	}
	return err
}
