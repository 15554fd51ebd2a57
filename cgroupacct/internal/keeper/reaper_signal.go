package keeper

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/syncx"
	"golang.org/x/sys/unix"
)

// members are the processes of a task or a step.
type members struct {
	byPid     map[int]bool // in its cgroups, or first processes that /proc may hide
	byDescent []proc.Process
}

// find needs freezing.
func (r *reaper) find(task int) members {
	found := members{byPid: map[int]bool{}}
	if task == wire.WholeStep {
		pidsIn(r.cgroups, found.byPid)
	} else {
		pidsIn(spawn.OfTask(r.cgroups, task), found.byPid)
	}
	maps.DeleteFunc(found.byPid, func(pid int, _ bool) bool { return r.writers.Has(pid) })
	r.mu.Lock()
	for pid := range r.firsts {
		if task == wire.WholeStep || r.taskOf[pid] == task {
			found.byPid[pid] = true
		}
	}
	r.mu.Unlock()

	self, _ := proc.Identify(os.Getpid())
	for _, child := range self.Children() {
		if r.writers.Has(child.Pid) {
			continue
		}
		family := []proc.Process{child}
		for i := 0; i < len(family); i++ {
			family = append(family, family[i].Children()...)
		}
		r.notePeak(child)
		owner, isKnown := r.noteOwner(family)
		if task == wire.WholeStep || (isKnown && owner == task) {
			isListed := func(p proc.Process) bool { return found.byPid[p.Pid] }
			found.byDescent = append(found.byDescent, slices.DeleteFunc(family, isListed)...)
		}
	}
	return found
}

// notePeak is for a child that may be about to die. If it is small, its rusage will
// not tell its peak from ours.
func (r *reaper) notePeak(child proc.Process) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.measures && child.Check() == nil {
		r.peaks[child.Pid] = proc.PeakOf(child.Pid)
	}
}

// noteOwner returns the task of a child and its descendants, and remembers it for
// their process groups. An orphan that has left its task's is known by a variable.
func (r *reaper) noteOwner(family []proc.Process) (task int, isKnown bool) {
	groupOf := func(p proc.Process) int {
		group, _ := unix.Getpgid(p.Pid)
		return group
	}
	r.mu.Lock()
	key := groupOf(family[0])
	if r.firsts[family[0].Pid] != nil {
		key = family[0].Pid
	}
	task, isKnown = r.taskOf[key]
	measures := r.measures
	r.mu.Unlock()
	if !isKnown && measures {
		task, isKnown = taskInEnvironment(family[0].Pid)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range family {
		if group := groupOf(p); isKnown && group > 0 && r.firsts[group] == nil {
			r.taskOf[group] = task
		}
	}
	return task, isKnown
}

func taskInEnvironment(pid int) (task int, found bool) {
	if stat, _ := proc.ReadStat(pid); stat.State == 'D' {
		return 0, false // reading its environment could hang with it
	}
	environment, _ := proc.ReadEnvironment(pid) // the process may have gone
	numbers := environment.Values("JOBSTEP_TASK")
	if len(numbers) == 0 {
		return 0, false
	}
	task, err := strconv.Atoi(numbers[0])
	return task, err == nil
}

// send tries every process, and returns the first failure.
func (m members) send(signal syscall.Signal) (first error) {
	note := func(pid int, err error) {
		if first == nil && err != nil && !errors.Is(err, syscall.ESRCH) {
			first = fmt.Errorf("pid %d: %w", pid, err)
		}
	}
	for _, pid := range slices.Sorted(maps.Keys(m.byPid)) {
		note(pid, syscall.Kill(pid, signal))
	}
	for _, p := range m.byDescent {
		note(p.Pid, p.Signal(signal))
	}
	return first
}

// Signal freezes the step for the length of the search, so that no process that is
// being forked is missed. If the step does not freeze, it goes on all the same.
func (r *reaper) Signal(task int, signals ...syscall.Signal) error {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	if r.freezer != nil && !r.isFrozen {
		_ = freeze(*r.freezer)
		defer func() { _ = thaw(*r.freezer) }() // fails only if the cgroup has gone
	}
	found := r.find(task)
	var errs []error
	for _, signal := range signals {
		errs = append(errs, found.send(signal))
	}
	// On v1 a frozen process dies only once it is thawed.
	if r.isFrozen && task == wire.WholeStep && slices.Contains(signals, syscall.SIGKILL) {
		thawForKill(*r.freezer)
	}
	return errors.Join(errs...)
}

func (r *reaper) Freeze() error {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	err := freeze(*r.freezer)
	r.isFrozen = err == nil
	return err
}

func (r *reaper) Thaw() error {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	if !r.isFrozen {
		return nil
	}
	err := thaw(*r.freezer)
	r.isFrozen = err != nil
	return err
}

func (r *reaper) IsEmpty() bool {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	if !isChildless() {
		return false
	}
	if r.writers != nil {
		return len(r.find(wire.WholeStep).byPid) == 0
	}
	return !slices.ContainsFunc(r.cgroups, isPopulated)
}

func (r *reaper) Count() int {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	found := r.find(wire.WholeStep)
	return len(found.byPid) + len(found.byDescent)
}

func (r *reaper) Kill(ctx context.Context) error {
	r.mu.Lock()
	r.isKilled = true
	r.mu.Unlock()
	pause := syncx.Backoff{Max: 100 * time.Millisecond}
	for !r.IsEmpty() {
		r.killOnce()
		if err := pause.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *reaper) killOnce() {
	r.freezing.Lock()
	defer r.freezing.Unlock()
	// Linux 5.14 has this file, which misses no process that is forking. It would take
	// the writers too, before they have written the last output.
	isKilled := false
	for _, c := range r.cgroups {
		if c.V2 && r.writers == nil {
			isKilled = writeControl(c.Dir+"/cgroup.kill", "1") == nil
		}
	}
	if r.freezer != nil {
		if !isKilled {
			_ = freeze(*r.freezer)
		}
		r.isFrozen = false
		defer thawForKill(*r.freezer)
	}
	_ = r.find(wire.WholeStep).send(syscall.SIGKILL) // what survives is reported in the end
}
