package cgrouptest

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Spawn returns the pid of a new made-up process outside any job, ready for
// Step.Attach. No real process has that pid.
func (t *Tree) Spawn() int { return t.SpawnIn() }

// SpawnIn is [Tree.Spawn] inside the given cgroups, at most one of each hierarchy.
func (t *Tree) SpawnIn(dirs ...string) (pid int) {
	t.tb.Helper()
	t.do(func() error {
		p := t.kernel.newProcess(0)
		pid = p.pid
		placed := map[*hierarchy]string{}
		for _, dir := range dirs {
			c := t.kernel.cgroups[dir]
			if c == nil {
				return fmt.Errorf("no cgroup %s", dir)
			}
			other, ok := placed[c.hierarchy]
			if ok {
				return fmt.Errorf("%s and %s are in the same hierarchy", other, dir)
			}
			placed[c.hierarchy] = dir
			if err := t.kernel.move(p, c); err != nil {
				return fmt.Errorf("spawn in %s: %w", dir, err)
			}
		}
		return nil
	})
	return pid
}

// Exit ends every process of a task, which frees its anonymous memory.
func (t *Tree) Exit(id jobstep.StepID, task int) {
	t.tb.Helper()
	t.onTask(id, task, func(cgroups []*cgroup) error {
		t.kernel.endAllIn(cgroups[0])
		return nil
	})
}

// ExitProcess ends one process, if it is still alive.
func (t *Tree) ExitProcess(pid int) {
	t.do(func() error {
		p := t.kernel.processes[pid]
		if p != nil {
			t.kernel.end(p)
		}
		return nil
	})
}

// OOMKill counts an OOM kill in a task, and ends its processes.
func (t *Tree) OOMKill(id jobstep.StepID, task int) {
	t.tb.Helper()
	t.onTask(id, task, func(cgroups []*cgroup) error {
		for _, c := range cgroups {
			c.set(oomKills, c.own[oomKills]+1)
		}
		t.kernel.endAllIn(cgroups[0])
		t.kernel.killOOMGroups(cgroups[0])
		return nil
	})
}

// SetUnkillable has a process ignore all signals, like one that waits on dead
// storage, until [Tree.Exit] or [Tree.ExitProcess].
func (t *Tree) SetUnkillable(pid int) {
	t.tb.Helper()
	t.do(func() error {
		p := t.kernel.processes[pid]
		if p == nil {
			return fmt.Errorf("no process %d", pid)
		}
		p.unkillable = true
		return nil
	})
}

// Signals returns the signals that a process was sent, in order. A made-up
// process ends on any whose default is to end it.
func (t *Tree) Signals(pid int) []syscall.Signal {
	t.kernel.mu.Lock()
	defer t.kernel.mu.Unlock()
	return slices.Clone(t.kernel.signals[pid])
}

// SetMemory sets a task's anonymous memory: [Tree.Set] of MemoryRSS.
func (t *Tree) SetMemory(id jobstep.StepID, task int, bytes uint64) {
	t.tb.Helper()
	t.Set(id, task, cgroupacct.MemoryRSS, bytes)
}

// Set gives a task a value of MemoryRSS, MemoryCache, MemoryShared, MemorySwap,
// MajorFaults, OOMKills, CPUUser or CPUSystem. The rest follows as it would:
// current memory is RSS plus cache, the cache is at least the shared memory and
// otherwise inactive, and peaks and the step's figures keep up. A limit is not
// enforced; ask [Tree.Allows], and call [Tree.OOMKill]. On [V1] CPU time is split
// between user and system by ticks, so give it in multiples of 10 ms.
//
// It also takes any detail but PidsPeak, which counts the processes. Throttling
// shows for the step or job that has a quota, and pressure once some has been set.
func (t *Tree) Set(id jobstep.StepID, task int, m jobstep.Metric, value uint64) {
	t.tb.Helper()
	t.onTask(id, task, func(cgroups []*cgroup) error {
		q, ok := map[string]quantity{
			cgroupacct.MemoryRSS.Name: anon, cgroupacct.MemoryCache.Name: cache, cgroupacct.MemoryShared.Name: shared,
			cgroupacct.MemorySwap.Name: swap, cgroupacct.MajorFaults.Name: majorFaults, cgroupacct.OOMKills.Name: oomKills,
			cgroupacct.CPUUser.Name: userTime, cgroupacct.CPUSystem.Name: systemTime,
			cgroupacct.HugePages.Name: hugePages, cgroupacct.BlockReads.Name: blockReads, cgroupacct.BlockReadBytes.Name: blockReadBytes,
			cgroupacct.BlockWrites.Name: blockWrites, cgroupacct.BlockWriteBytes.Name: blockWriteBytes,
			cgroupacct.CPUThrottled.Name: throttledTime, cgroupacct.CPUThrottledPeriods.Name: throttledPeriods,
			cgroupacct.MemoryPressure.Name: memoryPressure, cgroupacct.CPUPressure.Name: cpuPressure, cgroupacct.IOPressure.Name: ioPressure,
		}[m.Name]
		if !ok {
			return fmt.Errorf("%s cannot be set: it follows from other metrics", m.Name)
		}
		for _, c := range cgroups {
			if q >= majorFaults && value < c.own[q] {
				return fmt.Errorf("the counter %s cannot fall from %d to %d", m.Name, c.own[q], value)
			}
			switch q {
			case shared:
				c.set(cache, max(c.own[cache], value))
			case cache:
				c.set(shared, min(c.own[shared], value))
			}
			c.set(q, value)
		}
		return nil
	})
}

// StepDirs returns a step's directory in each hierarchy, that with the memory
// files first. It is empty once the step is removed.
func (t *Tree) StepDirs(id jobstep.StepID) []string {
	t.kernel.mu.Lock()
	defer t.kernel.mu.Unlock()
	var dirs []string
	for _, c := range t.kernel.stepCgroups(id) {
		dirs = append(dirs, c.dir)
	}
	return dirs
}

func (t *Tree) onTask(id jobstep.StepID, task int, change func([]*cgroup) error) {
	t.tb.Helper()
	t.do(func() error {
		var cgroups []*cgroup
		for _, step := range t.kernel.stepCgroups(id) {
			c := step.children[cgroupfs.TaskName(task)]
			if c != nil {
				cgroups = append(cgroups, c)
			}
		}
		if len(cgroups) == 0 {
			return fmt.Errorf("step %s has no task %d: start or attach it first", id, task)
		}
		return change(cgroups)
	})
}
