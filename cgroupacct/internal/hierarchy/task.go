package hierarchy

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Pids lists the processes of a task or the whole step that the caller can see.
func (g *Group) Pids(task int) ([]int, error) {
	found, err := g.processesOf(task)
	pids := slices.DeleteFunc(found.pids(), func(pid int) bool { return pid == 0 })
	slices.Sort(pids)
	return pids, err
}

// SignalTask sends a signal once to every process of a task.
func (g *Group) SignalTask(ctx context.Context, task int, signal syscall.Signal) error {
	return g.signalWith(ctx, signal, func() error {
		found, err := g.processesOf(task)
		return cmp.Or(err, g.send(found, signal))
	})
}

// processesOf is processes for one task, or the whole step.
func (g *Group) processesOf(task int) (processes, error) {
	if task == jobstep.WholeStep {
		return g.processes()
	}
	inside, err := g.pidsInside(task)
	// A command that is not here may be in another task, and must not pass for escaped.
	isOutside := func(cmd command) bool {
		_, isInside := slices.BinarySearch(inside, cmd.Pid)
		return cmd.task == task && !isInside && !errors.Is(g.kernel.SignalProcess(cmd.Process, 0), syscall.ESRCH)
	}
	if !slices.ContainsFunc(g.driver.commands.of(g), isOutside) {
		return processes{inside: inside}, err
	}
	all, allErr := g.processes()
	escaped := slices.DeleteFunc(all.escaped, func(cmd command) bool { return cmd.task != task })
	return processes{inside, escaped}, errors.Join(err, allErr)
}

// pidsInside returns the sorted pids in a task's cgroups of every tree.
func (g *Group) pidsInside(task int) ([]int, error) {
	var all []int
	var errs []error
	for _, p := range g.liveParts() {
		pids, err := cgroupfs.TreePids(g.sys, p.step.Child(cgroupfs.TaskName(task)).Dir)
		all, errs = append(all, pids...), append(errs, err)
	}
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(pid int) bool { return pid == g.kernel.Self() }), errors.Join(errs...)
}
