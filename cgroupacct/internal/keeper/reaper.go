package keeper

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
	"golang.org/x/sys/unix"
)

// reaper is the [Processes] of a keeper that has a process of its own. That
// process adopts every orphan beneath it, so the step is exactly its descendants,
// with or without cgroups. One thread waits for all of them.
type reaper struct {
	mu      sync.Mutex
	changed *sync.Cond // a hold has ended
	holds   int
	starts  int // counts them, to tell whether a child is new
	tasks   map[int]child
	total   launch.Rusage
}

type child struct {
	exited     func(Exit)
	keeperPeak uint64 // when it was started
}

func newReaper() (*reaper, error) {
	r := &reaper{tasks: map[int]child{}}
	r.changed = sync.NewCond(&r.mu)
	go r.run()
	return r, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
}

func (r *reaper) Hold() (release func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.holds++
	return sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.holds--
		r.changed.Broadcast()
	})
}

func (r *reaper) Descriptors(_, _ int) int { return 0 }

func (r *reaper) Outcome() launch.Outcome {
	r.mu.Lock()
	defer r.mu.Unlock()
	return launch.Outcome{Reaped: r.total, NoneLeft: isChildless()}
}

func isChildless() bool {
	var info unix.Siginfo
	return errors.Is(unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil), unix.ECHILD)
}

func (r *reaper) Start(ctx context.Context, _ int, cmd *exec.Cmd, at launch.Placement) (func(func(Exit)), error) {
	// A task that signals its own process group must not reach the keeper.
	cmd.SysProcAttr.Setpgid = !cmd.SysProcAttr.Setsid
	var release func()
	// This may first start a shell that waits for the program's storage.
	err := launch.Dispatch(ctx, cmd, func(start launch.Starter) error {
		release = r.Hold() // a start may wait for its child too
		_, err := start(at)
		isShell := cmd.Process == nil
		if err != nil || isShell {
			release()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return func(exited func(Exit)) {
		defer release()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.starts++
		r.tasks[cmd.Process.Pid] = child{exited, launch.OwnPeak()}
		_ = cmd.Process.Release()
	}, nil
}

func (r *reaper) run() {
	for {
		r.mu.Lock()
		starts := r.starts
		r.mu.Unlock()

		var info unix.Siginfo
		err := unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOWAIT, nil)
		childless := errors.Is(err, unix.ECHILD)

		r.mu.Lock()
		for r.holds > 0 || (childless && r.starts == starts) {
			r.changed.Wait()
		}
		report := r.reapOne()
		r.mu.Unlock()
		report()
	}
}

// reapOne needs mu, and report must be called without it.
func (r *reaper) reapOne() (report func()) {
	var status syscall.WaitStatus
	var usage syscall.Rusage
	pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, &usage)
	task, isTask := r.tasks[pid]
	switch {
	case pid <= 0:
		return func() {}
	case status.Stopped(): // it asked to be traced by its parent, which debugs nothing
		return func() { _ = unix.PtraceDetach(pid) }
	case !isTask:
		r.count(launch.RusageOf(&usage, launch.OwnPeak()))
		return func() {}
	}
	delete(r.tasks, pid)
	exit := Exit{Status: status, Rusage: launch.RusageOf(&usage, task.keeperPeak)}
	r.count(exit.Rusage)
	return func() { task.exited(exit) }
}

func (r *reaper) count(usage launch.Rusage) {
	r.total.Counters = r.total.Plus(usage.Counters)
	r.total.Peak = max(r.total.Peak, usage.Peak)
}

// Signal repeats SIGKILL while it finds new processes, which were being forked
// as it looked.
func (r *reaper) Signal(signal syscall.Signal) {
	if isChildless() {
		return
	}
	signalled := map[launch.Process]bool{}
	for again := true; again; {
		again = false
		for _, p := range descendants() {
			if !signalled[p] {
				signalled[p], again = true, signal == syscall.SIGKILL
				_ = p.Signal(signal) // it may have just ended
			}
		}
	}
	// /proc may hide a task that is set-user-id. One that is not reaped still has its pid.
	r.mu.Lock()
	defer r.mu.Unlock()
	for pid := range r.tasks {
		if p, _ := launch.Identify(pid); !signalled[p] {
			_ = syscall.Kill(pid, signal)
		}
	}
}

func descendants() []launch.Process {
	self, _ := launch.Identify(os.Getpid())
	found := self.Children()
	for i := 0; i < len(found); i++ {
		found = append(found, found[i].Children()...)
	}
	return found
}
