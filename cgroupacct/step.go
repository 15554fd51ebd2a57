package cgroupacct

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Step is the tasks of one job step on this node. It is safe for concurrent use.
// Tasks are numbered from 0 to 2,147,483,647 as the manager likes, and each may
// have several processes.
type Step struct {
	// A step is open, then killed, then finished, and at last released, by Remove
	// or by the node's Close. mu guards that state and the map of tasks, and is
	// never held across a wait. changing and ending are, and come before mu; an
	// account's own lock comes after it.

	node    *Node
	id      jobstep.StepID
	uid     uint32
	group   Group
	cgroups cgroupGroup // the same group, or nil if it is not on cgroups
	whole   *account

	sideDoor
	outlivesNode atomic.Bool // whatever its state, since it has a keeper

	changing syncx.Mutex // held for a change of limits or suspension; each join passes through
	ending   syncx.Mutex // held for the length of a Finish, Remove or Close

	mu       sync.RWMutex
	tasks    map[int]*account
	limits   knownLimits
	joining  int                                   // Start and Attach calls under way
	starts   map[*exec.Cmd]context.CancelCauseFunc // end the waits of those that are a Start
	killed   bool
	finished bool
	released bool // the group is closed
	removed  bool
	ended    chan struct{} // closed when it is finished or released
}

func newStep(node *Node, id jobstep.StepID, uid uint32, group Group) *Step {
	s := &Step{node: node, id: id, uid: uid, group: group, whole: newAccount(), tasks: map[int]*account{}, ended: make(chan struct{}), starts: map[*exec.Cmd]context.CancelCauseFunc{}}
	s.cgroups, _ = group.(cgroupGroup)
	s.sideDoor = newSideDoor(s)
	return s
}

// ID returns the step's id.
func (s *Step) ID() jobstep.StepID { return s.id }

// UID returns the step's [StepConfig.UID].
func (s *Step) UID() uint32 { return s.uid }

// Tasks returns the tasks that were started, attached or recovered, in order.
func (s *Step) Tasks() []int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Sorted(maps.Keys(s.tasks))
}

// Dir returns the step's directory in the memory hierarchy. ok is false without
// cgroups, on a fake tree, and once the step is removed.
func (s *Step) Dir() (dir string, ok bool) {
	if s.cgroups == nil {
		return "", false
	}
	return s.cgroups.Dir()
}

// Start is cmd.Start, with the command accounted to a task from its first
// instruction. Follow it with [Step.Wait]. ctx bounds the waits for the lock and
// for the program's storage, not the command's life.
//
// On v1 the main thread cannot enter a memory cgroup, so another forks in its place.
// With Pdeathsig, Ptrace or namespaces of its own, it starts the command under ptrace
// instead. Failing that, its namespaces are lost and Ptrace is refused. To pass on
// anything else of one thread's, such as a seccomp filter, lock another than the main one.
//
// Before Linux 6.3 clone3 ignores the cpuset, so the CPUs are inherited from the
// forking thread, or set under ptrace. Before 6.2 a new cpuset controller resets
// affinities, so the threads are bound again.
//
// The command inherits neither the manager's CPU affinity nor its protection
// from the OOM killer. What this host's way of starting cannot honour in cmd is
// refused with an error that matches [errors.ErrUnsupported].
func (s *Step) Start(ctx context.Context, task int, cmd *exec.Cmd) error {
	err := s.join(ctx, task, func() error { return s.start(ctx, task, cmd) })
	if err == nil {
		proc.SparePidfd(cmd)
	}
	return s.wrapTask("start", task, err)
}

func (s *Step) start(ctx context.Context, task int, cmd *exec.Cmd) error {
	// Kill waits for every start, so it must end one that is waiting for storage.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	s.mu.Lock()
	s.starts[cmd] = cancel
	s.mu.Unlock()
	err := s.group.Start(ctx, task, cmd)
	s.mu.Lock()
	delete(s.starts, cmd)
	s.mu.Unlock()
	if errors.Is(err, context.Canceled) && errors.Is(context.Cause(ctx), ErrKilled) {
		return ErrKilled
	}
	return err
}

// Attach adopts a running process, with its threads and future children, into a
// task. Memory that it touched and CPU time that it used before are not counted,
// and its present children are not adopted. Prefer [Step.Start].
func (s *Step) Attach(ctx context.Context, task, pid int) error {
	return s.wrapTask("attach to", task, s.join(ctx, task, func() error {
		if pid <= 0 || pid > math.MaxInt32 {
			return fmt.Errorf("%d is not a pid", pid)
		}
		return s.group.Attach(ctx, task, pid)
	}))
}

func (s *Step) join(ctx context.Context, task int, add func() error) error {
	if task < 0 || task > math.MaxInt32 {
		return fmt.Errorf("tasks are numbered from 0 to %d", math.MaxInt32)
	}
	if err := s.admit(ctx); err != nil {
		return err
	}
	defer s.endJoin()
	err := add()
	if err == nil {
		s.addTask(task)
	}
	return err
}

func (s *Step) beginJoin() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.released:
		return errRemoved
	case s.killed:
		return ErrKilled
	}
	s.joining++
	return nil
}

func (s *Step) endJoin() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.joining--
}

func (s *Step) addTask(task int) *account {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tasks[task] == nil {
		s.tasks[task] = newAccount()
	}
	return s.tasks[task]
}

// Sample replaces usage with a reading of one task, or of [jobstep.WholeStep].
// After [Step.Finish] that is the last reading. The error for a task that was
// never started matches [fs.ErrNotExist].
//
// On cgroups it allocates nothing once usage has been filled before, except on
// v1 for the whole step or a task with sub-cgroups, whose OOM kills it adds up.
func (s *Step) Sample(task int, usage *jobstep.Usage) error {
	usage.Reset()
	return s.gather(task, usage)
}

func (s *Step) gather(task int, usage *jobstep.Usage) error {
	account, err := s.account(task)
	if err == nil {
		err = account.sample(s.group, task, usage)
	}
	return s.wrapTask("sample", task, err)
}

func (s *Step) account(task int) (*account, error) {
	if task == jobstep.WholeStep {
		return s.whole, nil
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	if account := s.tasks[task]; account != nil {
		return account, nil
	}
	return nil, failure.ErrNoTask
}

// Signal sends a signal once to every process of the step, forking and
// daemonised ones included, and to each started command that has left its cgroup.
// A signal that stops first waits for any [Step.Start] that is forking.
func (s *Step) Signal(ctx context.Context, signal syscall.Signal) error {
	s.mu.RLock()
	released := s.released
	s.mu.RUnlock()
	if released {
		return s.wrap("signal", errRemoved)
	}
	return s.wrap("signal", s.group.Signal(ctx, signal))
}

func (s *Step) wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cgroupacct: %s step %s: %w", action, s.id, typed(err))
}

func (s *Step) wrapTask(action string, task int, err error) error {
	samplesWholeStep := task == jobstep.WholeStep && action == "sample"
	if err == nil || samplesWholeStep {
		return s.wrap(action, err)
	}
	return s.wrap(fmt.Sprintf("%s task %d of", action, task), err)
}
