package spawn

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

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// Start is cmd.Start, with the command at p from its first instruction.
//
// There are three ways into a cgroup. On v2, clone3 creates the child there. On
// v1, the forking thread visits the cgroups, and the child inherits them. Where
// neither works, ptrace holds the child at the end of exec while it is moved.
//
// The caller's own thread forks wherever it can, since Pdeathsig, Ptrace and the
// namespaces of a locked thread all belong to that. What the chosen way cannot
// honour is refused with an error that matches [errors.ErrUnsupported].
//
// A caller that reaps with waitid(P_ALL) must not do so during Start, or it may
// take the stop of a traced child.
func Start(cmd *exec.Cmd, p Placement) error {
	if len(p.Env) > 0 {
		cmd.Env = append(slices.Clip(cmd.Environ()), p.Env...)
	}
	// Callers may share one SysProcAttr between commands, so we change a copy.
	original := cmd.SysProcAttr
	defer func() { cmd.SysProcAttr = original }()
	cmd.SysProcAttr = new(syscall.SysProcAttr)
	if original != nil {
		*cmd.SysProcAttr = *original
	}

	s := &start{cmd: cmd, placement: p}
	s.v1, s.v2 = byVersion(p.Cgroups)
	if s.v2 != nil && cmd.SysProcAttr.UseCgroupFD {
		return unsupported("SysProcAttr.UseCgroupFD would take the command out of its task's cgroup")
	}
	return s.onThisThread()
}

// start is one call of [Start].
type start struct {
	cmd       *exec.Cmd
	placement Placement
	v1        []Cgroup
	v2        *Cgroup

	cpus     unix.CPUSetDynamic // to give the child, as far as its cpuset allows
	isBound  bool               // cpus is the caller's own choice
	stranded bool               // the thread could not leave the task's cgroups
}

func (s *start) onThisThread() error {
	runtime.LockOSThread()
	err := s.chooseAndFork()
	// A thread that stays locked ends with its goroutine, and serves no other.
	if !s.stranded {
		runtime.UnlockOSThread()
	}
	return err
}

func (s *start) chooseAndFork() error {
	own, err := affinityOf(thisThread)
	if err != nil {
		return err
	}
	defer restoreAffinity(own)
	if s.cpus == nil { // otherwise this thread stands in for the main one, which has chosen
		s.cpus, s.isBound = everyCPU(), isBindingOfThread(own)
		if s.isBound {
			s.cpus = own
		}
	}

	if s.v2 != nil && !CanCloneInto() {
		return s.forkTraced()
	}
	homes, err := openHomes(s.v1)
	defer closeAll(homes)
	if isNoWayBack(err) {
		return s.forkTraced()
	}
	if err != nil {
		return err
	}
	if isMainThread() && slices.ContainsFunc(s.v1, hasMemory) {
		return s.forkForMainThread()
	}
	if s.v2 != nil && cloneMayIgnoreCpuset() {
		// A kernel of that age either ignores the cpuset or drops the binding.
		covered := s.narrowToCpuset()
		if s.isBound || !covered {
			return s.forkAndBind(homes)
		}
	}
	return s.forkInside(homes)
}

// forkAndBind is for a child that cannot inherit the right CPUs. Only under
// ptrace does it have them before its first instruction.
func (s *start) forkAndBind(homes []*os.File) error {
	if s.mayTrace() {
		return s.forkTraced()
	}
	if err := s.forkInside(homes); err != nil {
		return err
	}
	_ = setAffinity(s.cmd.Process.Pid, s.cpus) // it may have ended already
	return nil
}

func isMainThread() bool { return unix.Gettid() == unix.Getpid() }

func hasMemory(c Cgroup) bool { return slices.Contains(c.Options, "memory") }

// forkForMainThread keeps the main thread out of a v1 memory cgroup, where the
// whole process's memory would be charged for as long as it stayed.
func (s *start) forkForMainThread() error {
	attr := s.cmd.SysProcAttr
	threadMatters := attr.Ptrace || attr.Pdeathsig != 0 || hasOwnNamespaces()
	if threadMatters && s.mayTrace() {
		return s.forkTraced()
	}
	if attr.Ptrace {
		return unsupported("on cgroup v1 the main thread cannot start this command with Ptrace; start it from another locked thread")
	}
	// The goroutine cannot land on the main thread, which this one has locked.
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := s.onThisThread(); err != nil || attr.Pdeathsig == 0 {
			done <- err
			return
		}
		// The signal comes when this thread ends, so it must last as the main one would.
		child := s.cmd.Process.Pid
		done <- nil
		proc.AwaitExit(child)
	}()
	err := <-done
	s.stranded = false // that was the other thread
	return err
}

// hasOwnNamespaces reports whether the calling thread, which is locked, has left a
// namespace that the runtime's other threads are in.
func hasOwnNamespaces() bool {
	namespaces := func() (links []string) {
		for _, kind := range []string{"cgroup", "ipc", "mnt", "net", "pid_for_children", "time_for_children", "uts"} {
			link, _ := os.Readlink("/proc/thread-self/ns/" + kind) // a kernel may lack some
			links = append(links, link)
		}
		return links
	}
	return !slices.Equal(namespaces(), onAnotherThread(namespaces))
}

// onAnotherThread is for a caller whose own thread is locked.
func onAnotherThread[T any](ask func() T) T {
	answer := make(chan T)
	go func() { answer <- ask() }()
	return <-answer
}

// forkInside has the child born in its cgroups.
func (s *start) forkInside(homes []*os.File) error {
	attr := s.cmd.SysProcAttr
	if s.v2 != nil {
		dir, err := os.OpenFile(s.v2.Dir, unix.O_PATH|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		defer dir.Close()
		attr.UseCgroupFD, attr.CgroupFD = true, int(dir.Fd())
		// clone3 would root a new cgroup namespace at our cgroup, not the child's.
		attr.Unshareflags |= attr.Cloneflags & unix.CLONE_NEWCGROUP
		attr.Cloneflags &^= unix.CLONE_NEWCGROUP
	}
	err := visit(s.v1)
	if err == nil {
		err = setAffinity(thisThread, s.cpus)
	}
	if err == nil {
		err = s.fork()
	}
	if leaveErr := leave(homes); leaveErr != nil {
		s.stranded = true
		if err == nil {
			s.abandon()
		}
		return errors.Join(err, leaveErr)
	}
	return err
}

func (s *start) fork() error { return withOOMScore(taskScore(s.placement.OOMScore), s.cmd.Start) }

// abandon ends a child that cannot be given its placement.
func (s *start) abandon() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
	if pidfd := s.cmd.SysProcAttr.PidFD; pidfd != nil && *pidfd >= 0 {
		_ = unix.Close(*pidfd)
		*pidfd = -1
	}
}

// Check says why this process could start no command in c, which need not exist.
// That error matches [errors.ErrUnsupported].
func Check(c Cgroup) error {
	obstacle := "clone3 cannot start a task in a cgroup here"
	if c.V2 && CanCloneInto() {
		return nil
	}
	if !c.V2 {
		homes, err := openHomes([]Cgroup{c})
		closeAll(homes)
		if !isNoWayBack(err) {
			return err
		}
		obstacle = "the process may not write its own cgroup under " + c.Mount
	}
	err := probePtrace()
	if errors.Is(err, os.ErrPermission) || errors.Is(err, errors.ErrUnsupported) {
		return unsupported(fmt.Sprintf("%s, and ptrace is refused (%v)", obstacle, err))
	}
	return err
}

// CanCloneInto reports whether clone3 can start a child in a v2 cgroup. That
// takes Linux 5.7, and no seccomp filter against the call.
func CanCloneInto() bool {
	// A kernel that knows the last field finds it out of range; an older one says
	// E2BIG. A descriptor that is merely closed would be refused only after the
	// whole address space had been copied.
	args := [11]uint64{0: unix.CLONE_INTO_CGROUP, 10: 1<<32 | math.MaxInt32}
	_, _, errno := unix.RawSyscall(unix.SYS_CLONE3, uintptr(unsafe.Pointer(&args)), unsafe.Sizeof(args), 0)
	return errno == unix.EINVAL
}
