package life_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// This file models what is around a manager: a disk, cgroups, a keeper with its
// tasks, one attendant and a store. Times are in nanoseconds, as a keeper's are.

const (
	second = int64(time.Second)
	origin = 1_000_000 * second
	grace  = 2 * time.Second
)

// program is what a task does.
type program struct {
	runs        time.Duration
	status      int
	ignoresTerm bool
	isMissing   bool
}

type node struct {
	now int64

	hasDir          bool
	state, record   *life.Saved // nil if the file is missing
	isStateTorn     bool
	isMarked        bool
	isReadOnly      bool
	isFull          bool
	lastWords       string
	boot            int
	hasCgroups      bool
	isFrozen        bool
	memoryLimit     int
	keeper          *keeperModel // nil if none is alive
	running         map[int]bool // tasks
	starts          map[int]int
	wasPlanned      bool
	owesEnd         bool // an Attend has had no End
	stored          []string
	storeFailsUntil int64
	readings        int // each differs from the last, as real usage does
	reached         []timedWish
	storeSawProcess bool
	stepsStayUntil  int64 // a job's, whose own managers have yet to remove them
	overtookSteps   bool
}

type keeperModel struct {
	programs []program
	step     wire.StepState
	tasks    []wire.TaskState
	deposit  *life.Saved
	killAt   int64

	killsOnBadExit bool
}

func (n *node) killKeeper() { n.keeper = nil }

func (n *node) reboot() {
	n.boot++
	n.keeper, n.hasCgroups, n.isFrozen, n.isReadOnly = nil, false, false, false
	clear(n.running)
}

// managerLeft ends a keeper that never got its plan.
func (n *node) managerLeft() {
	if n.keeper != nil && !n.keeper.step.Planned {
		n.keeper, n.lastWords = nil, wire.NeverPlanned
	}
}

func (n *node) launch(s *scenario, deposit life.Saved) error {
	k := n.keeper
	if k.step.Launched {
		return wire.ErrStopping
	}
	n.wasPlanned, k.programs, k.deposit = true, s.programs, &deposit
	k.killsOnBadExit = s.killsOnBadExit
	k.step = wire.StepState{Planned: true, Freezes: !s.managerFreezes, StartedAt: n.now, Time: s.time, Launched: true}
	for task, p := range s.programs {
		if p.isMissing {
			err := errors.New("no such program")
			k.step.Failure = wire.FailureOf(err)
			n.stop(wire.FailedStart(err), syscall.SIGKILL, 0)
			break
		}
		n.starts[task]++
		n.running[task] = true
		k.tasks = append(k.tasks, wire.TaskState{Task: task, Process: proc.Process{Pid: 100 + task}})
	}
	return nil
}

func (n *node) request(r wire.Request) error {
	k := n.keeper
	switch {
	case k == nil:
		return wire.ErrGone
	case r.Op == wire.OpStop:
		n.stop(*r.Stop, r.Signal, r.Grace)
	case k.step.IsStopped() || k.step.EndedAt != 0:
		return wire.ErrStopping
	case r.Op == wire.OpSetTime:
		k.step.Time = r.Time
		n.runKeeper()
	case r.Op == wire.OpSignal:
	case r.Op == wire.OpSuspend && r.On:
		k.step.SuspendedAt = cmp.Or(k.step.SuspendedAt, n.now)
	case r.Op == wire.OpSuspend:
		k.step.SuspendedFor, k.step.SuspendedAt = k.step.SuspendedUntil(n.now), 0
	default:
		panic(fmt.Sprint("the model lacks ", r.Op))
	}
	if k.step.Freezes {
		n.isFrozen = k.step.SuspendedAt != 0 && !k.step.Killed
	}
	return nil
}

func (n *node) stop(why wire.Stop, signal syscall.Signal, grace time.Duration) {
	k := n.keeper
	if k.step.EndedAt != 0 {
		return
	}
	k.step.Stop, k.step.Launched = cmp.Or(k.step.Stop, why), true
	if k.step.SuspendedAt != 0 {
		grace = 0
	}
	k.killAt = min(cmp.Or(k.killAt, n.now+int64(grace)), n.now+int64(grace))
	for task := range k.tasks {
		if grace > 0 && !k.programs[task].ignoresTerm {
			n.exit(task, syscall.WaitStatus(signal))
		}
	}
	n.runKeeper()
}

func (n *node) exit(task int, status syscall.WaitStatus) {
	if t := &n.keeper.tasks[task]; t.Exit == nil {
		t.Exit, t.EndedAt = &wire.Exit{Status: status}, n.now
		delete(n.running, task)
		if k := n.keeper; k.killsOnBadExit && status != 0 && !k.step.IsStopped() {
			k.step.Culprit = &task
			n.stop(wire.Stop{State: "failed", Cause: t.DescribeExit()}, syscall.SIGTERM, grace)
		}
	}
}

// keeperAlarm returns when the keeper next does something by itself, or 0.
func (n *node) keeperAlarm() int64 {
	k := n.keeper
	if k == nil || k.step.Drained {
		return 0
	}
	times := []int64{k.killAt}
	if k.step.Planned && k.step.SuspendedAt == 0 {
		began := k.step.StartedAt + int64(k.step.SuspendedFor)
		if k.step.Time > 0 && !k.step.IsStopped() {
			times = append(times, began+int64(k.step.Time))
		}
		for task := range n.running {
			times = append(times, began+int64(k.programs[task].runs))
		}
	}
	return soonest(times...)
}

func soonest(times ...int64) int64 {
	times = slices.DeleteFunc(times, func(at int64) bool { return at == 0 })
	if len(times) == 0 {
		return 0
	}
	return slices.Min(times)
}

// runKeeper does what is due.
func (n *node) runKeeper() {
	k := n.keeper
	if k == nil || k.step.Drained || !k.step.Launched {
		return
	}
	ran := time.Duration(n.now-k.step.StartedAt) - k.step.SuspendedUntil(n.now)
	for task := range k.tasks {
		if p := k.programs[task]; ran >= p.runs {
			n.exit(task, syscall.WaitStatus(p.status<<8))
		} else if k.killAt != 0 && n.now >= k.killAt {
			n.exit(task, syscall.WaitStatus(syscall.SIGKILL))
		}
	}
	switch {
	case len(n.running) == 0:
		k.step.EndedAt, k.step.Killed, k.step.Drained = n.now, true, true
		n.isFrozen = n.isFrozen && !k.step.Freezes
	case k.step.Time > 0 && ran >= k.step.Time && !k.step.IsStopped():
		n.stop(wire.Stop{State: "timeout", Cause: "out of time"}, syscall.SIGTERM, grace)
	}
}

// pass lets time go by.
func (n *node) pass(until int64) {
	for at := n.keeperAlarm(); at != 0 && at <= until; at = n.keeperAlarm() {
		n.now = at
		n.runKeeper()
	}
	n.now = until
}

var errDisk = errors.New("the disk cannot be written")

func (n *node) write(file **life.Saved, state life.Saved) error {
	if n.isReadOnly || n.isFull {
		return errDisk
	}
	n.hasDir, *file = true, &state
	return nil
}

// read is what package statedir makes of the files.
func (n *node) read() (life.Saved, life.Disk) {
	var state life.Saved
	if n.state != nil {
		state = *n.state
	}
	switch {
	case n.record != nil:
		return *n.record, life.Whole
	case n.isMarked:
		return state, life.Marked
	case n.state != nil:
		return state, life.Whole
	case n.isStateTorn:
		return state, life.Torn
	}
	return state, life.Missing
}

// outcome is what a record says. Only its reading may differ between two runs.
type outcome struct {
	State, Cause string
	End          int64
	Statuses     []int
	Incomplete   []string
	Time         time.Duration
	MemoryLimit  int
	Reading      int
}

// do carries out an action that blocks, as the supervisor's effects do.
func (n *node) do(s *scenario, m *manager, effect life.Effect) (d life.Done) {
	state := effect.State
	hasSteps := n.wasPlanned && n.now < n.stepsStayUntil
	if slices.Contains([]life.Action{life.Read, life.Store, life.End, life.Remove}, effect.Action) && hasSteps {
		n.overtookSteps = true
	}
	switch effect.Action {
	case life.Collect:
		if hasSteps {
			d.Err = errors.New("the job still has steps")
		}
	case life.Save:
		d.Attendants = map[string][]byte{}
		if m.isAttended {
			d.Attendants["sampler"] = []byte("state")
		}
		state.Attendants, state.SavedAt = d.Attendants, time.Unix(0, n.now)
		d.Err = n.write(&n.state, state)
	case life.Contain:
		n.hasCgroups = true
	case life.StartKeeper:
		n.keeper, m.isConnected = new(keeperModel), true
	case life.Attend:
		n.owesEnd, m.isAttended = true, true
	case life.Launch:
		d.Err = wire.ErrGone
		if n.keeper != nil {
			d.Err = n.launch(s, state)
		}
	case life.Connect:
		m.isConnected, d.KeeperGone = n.keeper != nil, n.keeper == nil
		if n.keeper != nil {
			d.Deposit = n.keeper.deposit
		}
	case life.Pause, life.MatchPause:
		if !state.Step.Freezes && n.hasCgroups {
			n.isFrozen = effect.Suspend
		}
	case life.Freeze:
		d.Err = n.request(effect.Wish.Request)
	case life.Limit:
		n.memoryLimit, d.Limits = int(effect.Wish.Limits.Memory), *effect.Wish.Limits
	case life.Deposit:
		d.Err = wire.ErrGone
		if n.keeper != nil {
			n.keeper.deposit, d.Err = &state, nil
		}
	case life.Read:
		n.isFrozen = false
		clear(n.running)
	case life.Conclude:
		m.record = cmp.Or(string(state.Record), m.record)
	case life.Summarize:
		m.record = n.summarize(effect)
		d.Record = []byte(m.record)
	case life.SaveRecord:
		d.Err = n.write(&n.record, state)
		n.isMarked = n.isMarked || (d.Err != nil && !n.isReadOnly)
		d.IsMarked = n.isMarked && !n.isReadOnly
	case life.Dismiss:
		n.keeper, d.Death.LastWords = nil, n.lastWords
	case life.Store:
		n.storeSawProcess = n.storeSawProcess || len(n.running) > 0 || (n.keeper != nil && !n.isMarked)
		if n.now < n.storeFailsUntil {
			return life.Done{Err: errors.New("the store is down")}
		}
		n.stored = append(n.stored, m.record)
	case life.End:
		n.owesEnd = n.owesEnd && !m.isAttended
		m.isAttended = false
	case life.Remove:
		n.hasCgroups, n.isFrozen = false, false
		clear(n.running)
		if n.isReadOnly && n.hasDir {
			return life.Done{Err: errDisk}
		}
		n.hasDir, n.state, n.record, n.isStateTorn, n.isMarked = false, nil, nil, false, false
	}
	return d
}

func (n *node) summarize(effect life.Effect) string {
	n.readings++
	v := effect.Verdict
	o := outcome{string(v.State), v.Cause, v.End.UnixNano(), nil, v.Incomplete, effect.State.WallTime(), int(effect.State.Limits.Memory), n.readings}
	for _, task := range effect.State.TaskStates {
		status := -1
		if task.Exit != nil {
			status = int(task.Exit.Status)
		}
		o.Statuses = append(o.Statuses, status)
	}
	record, _ := json.Marshal(o)
	return string(record)
}
