// Package childcall makes a system call in a short-lived child process.
//
// A call on dead storage can sleep where not even SIGKILL reaches it. A thread
// that does so keeps its process from being reaped, and keeps all of its
// descriptors open: locks stay held, sockets bound and pipes without an end.
//
// So the call is left to a child that shares the caller's memory, as after
// vfork, and has closed its descriptors. The calling thread waits in a sleep
// that does end with the process, and only the child stays behind.
package childcall

import (
	"errors"
	"runtime"

	"golang.org/x/sys/unix"
)

// A step is one system call of the child. The assembly depends on this layout.
type step struct {
	number  uintptr
	args    [5]uintptr
	result  int  // negative for an errno
	mayFail bool // the child goes on after an error
}

// Syscall makes a system call in a child that has the calling thread's ids, and
// of its descriptors only keep, or none if keep is negative. A descriptor that
// the call opens ends with the child.
//
// made is false if there could be no such child: on other processors than x86-64,
// or at a limit on processes.
//
//go:uintptrescapes
func Syscall(keep int, number, a1, a2, a3, a4, a5 uintptr) (result int, errno unix.Errno, made bool) {
	steps, cloneFlags, err := stepsToClose(keep)
	if err != nil {
		return 0, 0, false
	}
	steps = append(steps, step{number: unix.SYS_PRCTL, args: [5]uintptr{unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL)}})
	// The result stays EINTR if the child is killed.
	steps = append(steps, step{number: number, args: [5]uintptr{a1, a2, a3, a4, a5}, result: -int(unix.EINTR)})

	started := runChild(cloneFlags, steps)
	if !started {
		return 0, 0, false
	}
	last := len(steps) - 1
	for _, preparation := range steps[:last] {
		if preparation.result < 0 && !preparation.mayFail {
			return 0, 0, false
		}
	}
	if steps[last].result < 0 {
		return -1, unix.Errno(-steps[last].result), true
	}
	return steps[last].result, 0, true
}

// runChild returns when the child has taken the steps, up to the first that fails.
func runChild(cloneFlags uintptr, steps []step) (started bool) {
	// The child must never run a signal handler, for it has this thread's stack.
	// It inherits the thread's mask.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before); err != nil {
		return false
	}
	// With no exit signal among the flags, the program gets no SIGCHLD, and its
	// own waits for any child pass this one over.
	pid := cloneAndRun(unix.CLONE_VM|unix.CLONE_VFORK|cloneFlags, &steps[0], len(steps))
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
	if pid < 0 {
		return false
	}
	for {
		_, err := unix.Wait4(pid, nil, unix.WCLONE, nil)
		if !errors.Is(err, unix.EINTR) {
			return true
		}
	}
}
