package proctree

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Group makes a [Step] a cgroupacct.Group.
type Group struct {
	step     *Step
	measures bool
	oomScore int
}

// NewGroup returns a group without tasks. One that does not measure has empty samples.
func (t *Table) NewGroup(measures bool, oomScore int) Group {
	return Group{t.NewStep(), measures, oomScore}
}

// Start starts cmd as part of a task.
func (g Group) Start(ctx context.Context, task int, cmd *exec.Cmd) error {
	return spawn.WhenReadable(ctx, cmd, func(cmd *exec.Cmd) error { return g.step.Start(task, cmd, g.oomScore) })
}

// Attach adopts a running process, with its present children.
func (g Group) Attach(_ context.Context, task, pid int) error {
	if err := CheckAdoptable(cgroupfs.Host{}, os.Getpid(), pid); err != nil {
		return err
	}
	return g.step.Attach(task, pid)
}

// Exited takes the last figures of a command from its rusage.
func (g Group) Exited(task int, state *os.ProcessState) { g.step.Exited(task, state) }

// Sample reads a task, or the whole step.
func (g Group) Sample(task int, usage *jobstep.Usage) error {
	if !g.measures {
		return nil
	}
	totals, err := g.step.Measure(task)
	if err != nil {
		return err
	}
	usage.Set(stat.MemoryCurrent, totals.Resident)
	if totals.Peak > 0 {
		usage.Set(stat.MemoryPeak, totals.Peak)
		usage.Set(stat.MemoryPeakIsSampled, 1)
	}
	usage.Set(stat.MemoryRSS, totals.Anonymous)
	usage.Set(stat.MemoryShared, totals.Shared)
	usage.Set(stat.MemorySwap, totals.Swap)
	usage.Set(stat.MajorFaults, totals.MajorFaults)
	usage.Set(stat.CPUUser, uint64(totals.User))
	usage.Set(stat.CPUSystem, uint64(totals.System))
	return nil
}

// Signal sends a signal once to every process of the step.
func (g Group) Signal(_ context.Context, signal syscall.Signal) error {
	_, err := g.step.Signal(signal)
	return err
}

// Empty reports whether no process is left.
func (g Group) Empty() (bool, error) {
	pids, err := g.step.Signal(0)
	if len(pids) > 0 {
		return false, nil // even one that we may not signal
	}
	return err == nil, err
}

// Kill returns once no process is left, or names them when ctx ends.
func (g Group) Kill(ctx context.Context) error {
	pause := syncx.Backoff{Max: 50 * time.Millisecond}
	for {
		pids, err := g.step.Kill()
		if len(pids) == 0 && !isShortage(err) {
			return err
		}
		waitErr := pause.Wait(ctx)
		if waitErr != nil && len(pids) == 0 {
			return errors.Join(err, waitErr)
		}
		if waitErr != nil {
			return failure.Survivors(pids, os.ReadFile, errors.Join(waitErr, err))
		}
	}
}

// Remove has nothing to delete.
func (Group) Remove(context.Context) error { return nil }

// Close forgets the step's processes.
func (g Group) Close() error {
	g.step.Close()
	return nil
}
