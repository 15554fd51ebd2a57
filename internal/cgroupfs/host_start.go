package cgroupfs

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// CanCloneInto implements [System]. It takes Linux 5.7, and no seccomp filter
// against clone3.
func (Host) CanCloneInto() bool {
	// A kernel that knows the last field finds it out of range; an older one says
	// E2BIG. A descriptor that is merely closed would be refused only after the
	// whole address space had been copied.
	args := [11]uint64{0: unix.CLONE_INTO_CGROUP, 10: 1<<32 | math.MaxInt32}
	_, _, errno := unix.RawSyscall(unix.SYS_CLONE3, uintptr(unsafe.Pointer(&args)), unsafe.Sizeof(args), 0)
	return errno == unix.EINVAL
}

// Start implements [System]. A child is born in its cgroups where possible:
// through clone3 on v2, and on v1 from a thread that visits them.
func (h Host) Start(cmd *exec.Cmd, in []Cgroup) error {
	// Callers may share one SysProcAttr between commands.
	var attr syscall.SysProcAttr
	if cmd.SysProcAttr != nil {
		attr = *cmd.SysProcAttr
	}
	defer func(original *syscall.SysProcAttr) { cmd.SysProcAttr = original }(cmd.SysProcAttr)
	cmd.SysProcAttr = &attr

	v1 := slices.DeleteFunc(slices.Clone(in), func(c Cgroup) bool { return c.V2 })
	v2 := slices.IndexFunc(in, func(c Cgroup) bool { return c.V2 })
	if v2 >= 0 && !h.CanCloneInto() {
		return startTraced(cmd, in)
	}
	homes, err := h.openHomes(v1)
	defer closeAll(homes)
	if errors.Is(err, os.ErrPermission) || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EROFS) {
		return startTraced(cmd, in) // the thread could not come back
	} else if err != nil {
		return err
	}
	if v2 >= 0 {
		dir, err := open(in[v2].Dir, unix.O_RDONLY|unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer dir.Close()
		attr.UseCgroupFD, attr.CgroupFD = true, int(dir.Fd())
	}
	if len(v1) == 0 {
		return cmd.Start()
	}
	return onSpareThread(func() (bool, error) { return h.startVisiting(cmd, v1, homes) })
}

// openHomes opens the "tasks" files by which a thread returns to the cgroups
// that the process is in.
func (h Host) openHomes(v1 []Cgroup) ([]*os.File, error) {
	var homes []*os.File
	for _, c := range v1 {
		home, err := c.Own(h)
		if err != nil {
			return homes, err
		}
		tasks, err := cgroups.OpenFile(home.Dir, "tasks", os.O_WRONLY)
		if err != nil {
			return homes, err
		}
		homes = append(homes, tasks)
	}
	return homes, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// startVisiting moves the calling thread into the cgroups, forks, and moves it
// back. It reports whether the thread is as it was.
func (h Host) startVisiting(cmd *exec.Cmd, v1 []Cgroup, homes []*os.File) (restored bool, err error) {
	var affinity unix.CPUSet // a visit to a cpuset overwrites it
	hasAffinity := unix.SchedGetaffinity(0, &affinity) == nil
	for _, c := range v1 {
		if err = h.WriteFile(c.File("tasks"), "0"); err != nil {
			break
		}
	}
	if err == nil {
		err = cmd.Start()
	}
	restored = true
	for _, home := range homes {
		if _, err := home.WriteString("0"); err != nil {
			restored = false
		}
	}
	if hasAffinity && slices.ContainsFunc(v1, func(c Cgroup) bool { return c.Has("cpuset") }) {
		_ = unix.SchedSetaffinity(0, &affinity)
	}
	return restored, err
}

// onSpareThread runs work on a thread of its own that is not the main one:
// on v1 the whole process's memory is charged to where its main thread is.
// A thread that work could not restore is ended.
func onSpareThread(work func() (restored bool, err error)) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			done <- onSpareThread(work) // cannot land here while this thread is locked
			return
		}
		restored, err := work()
		if restored {
			runtime.UnlockOSThread()
		}
		done <- err
	}()
	return <-done
}

// startTraced has the kernel stop the child at the end of exec, moves it, and
// lets it go. It is slower, and exec's own few pages are charged to the caller.
func startTraced(cmd *exec.Cmd, in []Cgroup) error {
	if cmd.SysProcAttr.Ptrace {
		return fmt.Errorf("a traced command cannot start inside a cgroup on this host: %w", errors.ErrUnsupported)
	}
	cmd.SysProcAttr.Ptrace = true
	runtime.LockOSThread() // only the forking thread may detach
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return err
	}
	err := moveTraced(cmd.Process.Pid, in)
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	return err
}

func moveTraced(pid int, in []Cgroup) error {
	var info unix.Siginfo
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
	}
	if err != nil {
		return os.NewSyscallError("waitid", err)
	}
	for _, c := range in {
		if err := cgroups.WriteCgroupProc(c.Dir, pid); err != nil {
			return err
		}
	}
	return os.NewSyscallError("ptrace", unix.PtraceDetach(pid))
}
