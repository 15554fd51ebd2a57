package probes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Traffic is part of what one task has done on one file system.
type Traffic struct {
	Task     int // jobstep.WholeStep for processes outside every task
	Type     Type
	Device   string // "MAJOR:MINOR", or "" for a wait whose file system is not known
	Counters fsacct.Counters
	Metadata fsacct.Metadata
	Wait     time.Duration
	// Mapped is true if the task has mapped a file, and so may have moved more.
	Mapped bool
}

// Cause is a reason why traffic may have gone uncounted.
type Cause string

// The causes of gaps. They are saved in states.
const (
	CallDropped    Cause = "a map was full, or a call's result was not seen"
	CallUnfinished Cause = "a call or request has no result"
	ProbeMissed    Cause = "the kernel missed a probe"
	ProbeAbsent    Cause = "a probe could not be placed, or was removed"
	ModuleReloaded Cause = "the module was loaded again"
	ProbesOff      Cause = "kernel.ftrace_enabled or debugfs's kprobes/enabled is 0"
	SpliceUnseen   Cause = "this client's sendfile and splice may read without meeting a probe"
)

// Status is what is known of one type of file system, beside its traffic.
type Status struct {
	// Present is false while the kernel has had no client for the type.
	Present bool
	// Causes are those that can be seen now. One may later go out of sight.
	Causes []Cause
}

// Step is a step that is being counted. It is safe for concurrent use. checking
// guards before and examined, and is taken before the node lock. mu guards tasks
// and waits.
type Step struct {
	set    *set
	kernel *kernelLayout
	id     uint64

	checking syncx.Mutex
	before   [TypeCount]health
	examined [TypeCount]uint64 // the module whose functions have been looked for

	mu    sync.Mutex
	tasks map[uint64]int           // task numbers by cgroup id
	waits map[rowKey]time.Duration // the longest that have been reported

	// hasGap means that a note may be left from a call that has long ended.
	hasGap atomic.Bool
}

func (n *Node) newStep(s *set, id uint64, before [TypeCount]health) *Step {
	return &Step{set: s, kernel: n.kernel, id: id, before: before, tasks: map[uint64]int{}, waits: map[rowKey]time.Duration{}}
}

// HasOnlyCounters is true of a step that an earlier release began to count. Its
// metadata calls, waits and mappings are unknown.
func (st *Step) HasOnlyCounters() bool { return st.set.place.format == trafficOnlyFormat }

// Traffic returns the totals of one task or, for jobstep.WholeStep, of all.
func (st *Step) Traffic(task int) ([]Traffic, error) {
	keys, err := st.set.rowsOf(st.id)
	if err != nil {
		return nil, err
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	wanted := func(number int) bool { return task == jobstep.WholeStep || task == number }
	var traffic []Traffic
	for _, key := range keys {
		if number, known := st.tasks[key.Task]; known && !wanted(number) {
			continue
		}
		r, err := st.set.maps.totals.get(key)
		if err != nil {
			return nil, fmt.Errorf("read a total: %v", err) //nolint:errorlint // ErrNotExist would mean an unknown step
		}
		number := taskNumber(unix.ByteSliceToString(r.Name[:]))
		st.tasks[key.Task] = number
		if !wanted(number) {
			continue
		}
		part := trafficOf(number, key, r)
		if part.Wait, err = st.waitOf(key, r); err != nil {
			return nil, err
		}
		traffic = append(traffic, part)
	}
	return traffic, nil
}

// waitOf returns a row's wait with that of its calls under way. It never falls,
// though a call that is just ending is in neither.
func (st *Step) waitOf(key rowKey, r row) (time.Duration, error) {
	wait := time.Duration(r.Wait)
	if !st.HasOnlyCounters() && !st.hasGap.Load() {
		underWay, err := st.set.waitUnderWay(key)
		if err != nil {
			return 0, err
		}
		wait += underWay
	}
	st.waits[key] = max(st.waits[key], wait)
	return st.waits[key], nil
}

// taskNumber reads "task_N". It does not use cgroupfs, which links D-Bus.
func taskNumber(cgroupName string) int {
	digits, isTask := strings.CutPrefix(cgroupName, "task_")
	number, err := strconv.ParseUint(digits, 10, 31)
	if !isTask || err != nil {
		return jobstep.WholeStep
	}
	return int(number)
}

func trafficOf(task int, key rowKey, r row) Traffic {
	const minorBits = 20
	part := Traffic{Task: task, Type: key.Type, Metadata: r.Metadata, Mapped: r.Mappings > 0}
	if key.Device != 0 {
		part.Device = fmt.Sprintf("%d:%d", key.Device>>minorBits, key.Device&(1<<minorBits-1))
	}
	if key.Writes == 1 {
		part.Counters = fsacct.Counters{Writes: r.Calls, WriteBytes: r.Bytes}
	} else {
		part.Counters = fsacct.Counters{Reads: r.Calls, ReadBytes: r.Bytes, Writes: r.Writes, WriteBytes: r.WriteBytes}
	}
	return part
}

// Check looks for gaps. ended says that the step has no process left, so that a
// call without a result is one.
func (st *Step) Check(ctx context.Context, ended bool) (all [TypeCount]Status, err error) {
	if err := st.checking.Lock(ctx); err != nil {
		return all, err
	}
	defer st.checking.Unlock()
	entry, err := st.set.maps.steps.get(st.id)
	if errors.Is(err, fs.ErrNotExist) {
		return all, errors.New("a sweep has dropped the totals, because the step's cgroup is gone")
	} else if err != nil {
		return all, err
	}
	now, err := st.set.healthSince(ctx, st.before)
	if err != nil {
		return all, err
	}
	off := kprobesAreOff()
	for t := range Type(TypeCount) {
		all[t], err = st.judge(ctx, t, now[t])
		if err != nil {
			return all, err
		}
		if off && all[t].Present {
			all[t].Causes = append(all[t].Causes, ProbesOff)
		}
		if entry.Gaps[t] > 0 {
			all[t].Causes = append(all[t].Causes, CallDropped)
		}
		if len(all[t].Causes) > 0 {
			st.hasGap.Store(true)
		}
	}
	if !ended {
		return all, nil
	}
	for _, table := range st.set.noteTables() {
		notes, listErr := table.of(st.id)
		err = errors.Join(err, listErr)
		for _, n := range notes {
			all[n.Row.Type].Causes = append(all[n.Row.Type].Causes, CallUnfinished)
		}
	}
	return all, err
}

// judge compares the probes' health with that at the step's start.
func (st *Step) judge(ctx context.Context, t Type, now health) (Status, error) {
	before := &st.before[t]
	if before.Module == 0 {
		before.Module = now.Module
	}
	status := Status{Present: before.Module != 0}
	if now.Missed != before.Missed || now.Skipped > before.Skipped {
		status.Causes = append(status.Causes, ProbeMissed)
		before.Skipped = max(before.Skipped, now.Skipped) // so that the next check does not wait for them
	}
	if now.Module == 0 {
		return status, nil
	}
	if now.Module != before.Module {
		// The probes are back in place, but the kernel has forgotten their misses.
		status.Causes = append(status.Causes, ModuleReloaded)
	}
	if st.set.lacksProbe(t) {
		status.Causes = append(status.Causes, ProbeAbsent)
	} else if now.Module != st.examined[t] {
		causes, err := st.set.examineModule(ctx, t, st.kernel)
		if err != nil {
			return status, err
		}
		status.Causes = append(status.Causes, causes...)
		st.examined[t] = now.Module
	}
	return status, nil
}

// Release ends the counting and drops the totals.
func (st *Step) Release(ctx context.Context) error {
	lock, err := lockNode(ctx)
	if err != nil {
		return err
	}
	defer lock.unlock()
	return st.set.unregister(lock, st.id)
}
