package keeper

import (
	"context"
	"errors"
	"maps"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"golang.org/x/sys/unix"
)

// reaper is the [Processes] of a keeper that has a process of its own. That process
// adopts every orphan beneath it, so the step is its descendants and whatever else
// has been put in the step's cgroups. One thread waits for all of them.
//
// freezing is held while the freezer is changed, or is relied on. mu guards the
// fields below it, and is held from a fork until the child is noted, and for each
// reaping. It is taken last.
type reaper struct {
	forker   *spawn.Forker
	onParent chan func() // see lendThread

	freezing sync.Mutex
	cgroups  []spawn.Cgroup
	freezer  *spawn.Cgroup
	writers  *spawn.Writers // nil unless output is relayed
	isFrozen bool

	mu       sync.Mutex
	forked   *sync.Cond
	forks    int
	firsts   map[int]func(wire.Exit) // by pid, until each is reaped
	taskOf   map[int]int             // by process group, which is the pid of a task's first process
	orphans  map[int]proc.Rusage     // by task
	peaks    map[int]uint64          // by pid, of children when they were last signalled
	total    proc.Rusage
	ownPeak  uint64 // as last read
	measures bool   // there are no cgroups to do that
	isKilled bool
}

func newReaper() (*reaper, error) {
	r := &reaper{
		onParent: make(chan func()),
		firsts:   map[int]func(wire.Exit){}, taskOf: map[int]int{}, orphans: map[int]proc.Rusage{}, peaks: map[int]uint64{},
	}
	r.forked = sync.NewCond(&r.mu)
	go r.run()
	return r, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
}

func (r *reaper) Prepare(plan *wire.Plan) (canFreeze bool, err error) {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cgroups, r.freezer, r.measures = plan.Cgroups, plan.Freezer, len(plan.Cgroups) == 0
	if r.forker, err = spawn.NewForker(plan.Cgroups, plan.MostWriters()); err != nil {
		return false, err
	}
	r.forker.Shield()
	if plan.Relays() {
		r.writers, err = spawn.NewWriters(r.forker)
	}
	return plan.Freezer != nil, err
}

func (r *reaper) Writers() *spawn.Writers { return r.writers }

// lendThread makes the caller's thread the parent of every task, until exit is closed.
// A task that asks to be traced, as some licence checks do, is traced by that thread,
// and no other can let it go.
func (r *reaper) lendThread(exit <-chan struct{}) {
	runtime.LockOSThread()
	for {
		select {
		case work := <-r.onParent:
			work()
		case <-exit:
			return
		}
	}
}

func (r *reaper) Start(_ context.Context, task int, program spawn.Program, exited func(wire.Exit)) (child spawn.Child, err error) {
	done := make(chan struct{})
	r.onParent <- func() {
		defer close(done)
		child, err = r.fork(task, program, exited)
	}
	<-done
	return child, err
}

func (r *reaper) fork(task int, program spawn.Program, exited func(wire.Exit)) (spawn.Child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	child, err := r.forker.Start(program)
	if err == nil {
		r.firsts[child.Pid], r.taskOf[child.Pid] = exited, task
		r.forks++
		r.forked.Signal()
	}
	return child, err
}

// Launched leaves the manager's directory, so that we keep no mount busy.
func (r *reaper) Launched() {
	r.forker.Close()
	_ = os.Chdir("/")
}

func (r *reaper) Descriptors(_, _ int) int { return 0 }

func (r *reaper) Outcome() (proc.Outcome, map[int]proc.Rusage) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return proc.Outcome{Reaped: r.total, NoneLeft: isChildless()}, maps.Clone(r.orphans)
}

func isChildless() bool {
	_, err := endedChild(unix.WNOHANG)
	return errors.Is(err, unix.ECHILD)
}

// endedChild returns the pid of a child that has ended, and leaves it to be reaped.
// It sees no writer. It sees every orphan, to which the kernel gives SIGCHLD for its end.
func endedChild(options int) (pid int, err error) {
	// The start of a siginfo_t, whose union is aligned as a pointer is.
	type childInfo struct {
		_   [3]int32
		_   [0]uintptr
		pid int32
	}
	var info unix.Siginfo
	err = unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOWAIT|options, nil)
	return int((*childInfo)(unsafe.Pointer(&info)).pid), err
}

func (r *reaper) run() {
	for {
		r.mu.Lock()
		forks := r.forks
		r.mu.Unlock()
		pid, err := endedChild(0)

		r.mu.Lock()
		for errors.Is(err, unix.ECHILD) && r.forks == forks {
			r.forked.Wait()
		}
		report := func() {}
		if err == nil {
			report = r.reap(pid)
		}
		r.mu.Unlock()
		report()
	}
}

// reap needs mu, and report must be called without it.
func (r *reaper) reap(pid int) (report func()) {
	group, _ := unix.Getpgid(pid)
	if r.isKilled {
		killGroup(group)
	}
	var status syscall.WaitStatus
	var rusage syscall.Rusage
	if reaped, _ := syscall.Wait4(pid, &status, syscall.WNOHANG, &rusage); reaped != pid {
		return func() {}
	}
	if status.Stopped() { // it asked to be traced by its parent, which debugs nothing
		return func() { r.onParent <- func() { stopTracing(pid, status.StopSignal()) } }
	}
	var usage proc.Rusage
	if r.measures {
		// Our own peak only rises, so it is read again only for a child that seems to pass it.
		if proc.RusageOf(&rusage, r.ownPeak).Peak > 0 {
			r.ownPeak = proc.OwnPeak()
		}
		usage = proc.RusageOf(&rusage, r.ownPeak)
		usage.Peak = max(usage.Peak, r.peaks[pid])
		delete(r.peaks, pid)
	}
	r.total = r.total.With(usage)
	exited, isFirst := r.firsts[pid]
	if isFirst {
		delete(r.firsts, pid)
		return func() { exited(wire.Exit{Status: status, Rusage: usage}) }
	}
	if task, isKnown := r.taskOf[group]; isKnown {
		r.orphans[task] = r.orphans[task].With(usage)
	}
	return func() {}
}

// stopTracing passes on the signal that stopped the process, unless that is the trap of an exec.
func stopTracing(pid int, signal syscall.Signal) {
	if signal == unix.SIGTRAP {
		signal = 0
	}
	_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(pid), 0, uintptr(signal), 0, 0)
}

// killGroup takes the process group of a descendant, which can hold only others, or
// us. Unlike a search it misses no process that is just replacing itself by a child.
func killGroup(group int) {
	if group > 1 && group != unix.Getpgrp() {
		_ = unix.Kill(-group, unix.SIGKILL)
	}
}
