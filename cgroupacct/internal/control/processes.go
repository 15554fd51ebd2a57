// Package control finds, signals, freezes and kills the processes of a step that
// has cgroups. It makes and removes none.
package control

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Step is where one step's cgroups are. They change with its limits, and as it is removed.
type Step interface {
	ID() jobstep.StepID
	// Cgroups returns the step's in each hierarchy.
	Cgroups() []cgroupfs.Cgroup
	// FreezerCgroup returns the one that freezes it, if it has one.
	FreezerCgroup() (c cgroupfs.Cgroup, ok bool)
}

// Processes is what one step has running, in its cgroups or escaped from them.
//
// A signal takes starts and then the freezer's lock, or only tries for starts. The
// lock of commands comes last.
type Processes struct {
	sys      cgroupfs.Files
	kernel   kernel.Signaller
	step     Step
	freezer  *Freezer
	commands *Commands
	starts   startGate
}

// NewProcesses takes the commands that all the steps of a node share.
func NewProcesses(sys cgroupfs.Files, k kernel.Signaller, step Step, freezer *Freezer, commands *Commands) *Processes {
	return &Processes{sys: sys, kernel: k, step: step, freezer: freezer, commands: commands}
}

// Launch calls start while nothing stops or freezes the step, and remembers the
// process as a command of the task.
func (ps *Processes) Launch(ctx context.Context, task int, start func() (proc.Process, error)) error {
	if err := ps.starts.begin(ctx); err != nil {
		return err
	}
	defer ps.starts.end()
	process, err := start()
	if err == nil {
		ps.Remember(task, process)
	}
	return err
}

// listing is what a step had running at one look.
type listing struct {
	inside  []int // in its cgroups, sorted; 0 stands for those of another pid namespace
	escaped []command
}

func (p listing) pids() []int {
	pids := slices.Clone(p.inside)
	for _, cmd := range p.escaped {
		pids = append(pids, cmd.Pid)
	}
	return pids
}

// list returns what it could find beside an error.
func (ps *Processes) list() (listing, error) {
	inside, insideErr := ps.pids()
	escaped, escapedErr := ps.escapedCommands(inside)
	return listing{inside, escaped}, errors.Join(insideErr, escapedErr)
}

// pids looks in every hierarchy: on v1 a job can leave one and stay in another.
func (ps *Processes) pids() ([]int, error) {
	var all []int
	var errs []error
	for _, c := range ps.step.Cgroups() {
		pids, err := cgroupfs.TreePids(ps.sys, c.Dir)
		all, errs = append(all, pids...), append(errs, err)
	}
	slices.Sort(all)
	// We are listed while a thread of ours visits to start a task.
	all = slices.DeleteFunc(slices.Compact(all), func(pid int) bool { return pid == ps.kernel.Self() })
	return all, errors.Join(errs...)
}

// Empty trusts cgroup.events first: a listing can miss a process that moves.
func (ps *Processes) Empty() (bool, error) {
	for _, c := range ps.step.Cgroups() {
		if !c.V2 {
			continue
		}
		if populated, err := cgroupfs.Populated(ps.sys, c); err != nil || populated {
			return false, err
		}
	}
	found, err := ps.list()
	return len(found.pids()) == 0 && err == nil, err
}

// Pids lists the processes of a task or the whole step that the caller can see.
func (ps *Processes) Pids(task int) ([]int, error) {
	found, err := ps.listOf(task)
	pids := slices.DeleteFunc(found.pids(), func(pid int) bool { return pid == 0 })
	slices.Sort(pids)
	return pids, err
}

// listOf is list for one task, or the whole step.
func (ps *Processes) listOf(task int) (listing, error) {
	if task == jobstep.WholeStep {
		return ps.list()
	}
	inside, err := ps.PidsInside(task)
	// A command that is not here may be in another task, and must not pass for escaped.
	isOutside := func(cmd command) bool {
		_, isInside := slices.BinarySearch(inside, cmd.Pid)
		return cmd.task == task && !isInside && !errors.Is(ps.kernel.SignalProcess(cmd.Process, 0), syscall.ESRCH)
	}
	if !slices.ContainsFunc(ps.commands.of(ps), isOutside) {
		return listing{inside: inside}, err
	}
	all, allErr := ps.list()
	escaped := slices.DeleteFunc(all.escaped, func(cmd command) bool { return cmd.task != task })
	return listing{inside, escaped}, errors.Join(err, allErr)
}

// PidsInside returns the sorted pids in a task's cgroups of every hierarchy.
func (ps *Processes) PidsInside(task int) ([]int, error) {
	var all []int
	var errs []error
	for _, c := range ps.step.Cgroups() {
		pids, err := cgroupfs.TreePids(ps.sys, c.Child(cgroupfs.TaskName(task)).Dir)
		all, errs = append(all, pids...), append(errs, err)
	}
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(pid int) bool { return pid == ps.kernel.Self() }), errors.Join(errs...)
}
