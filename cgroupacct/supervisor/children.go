package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
)

// ownChildren is the [keeper.Processes] of a keeper that runs inside the manager. It
// cannot adopt orphans there, so it reaches the tasks through the step's driver.
type ownChildren struct {
	step       *cgroupacct.Step
	hasCgroups bool
	forker     *spawn.Forker  // nil for a user's driver, which starts commands itself
	writers    *spawn.Writers // nil then too, and unless output is relayed
}

func (c *ownChildren) Prepare(plan *wire.Plan) (canFreeze bool, err error) {
	if kept.Of(c.step) != nil {
		if c.forker, err = spawn.NewForker(plan.Cgroups, plan.MostWriters()); err == nil && plan.Relays() {
			c.writers, err = spawn.NewWriters(c.forker)
		}
		return c.hasCgroups, err
	}
	isBound := func(t wire.TaskPlan) bool { return len(t.Binding.CPUs) > 0 || t.Binding.MemoryMode != 0 }
	settings := plan.Settings
	if len(settings.Rlimits) > 0 || settings.Nice != 0 || fs.FileMode(settings.Umask) != defaultUmask || isBound(plan.Common) || slices.ContainsFunc(plan.Tasks, isBound) {
		err = fmt.Errorf("a driver of your own starts its tasks itself, without limits, a umask, a nice value or a binding: %w", errors.ErrUnsupported)
	}
	return c.hasCgroups, err
}

func (c *ownChildren) Start(ctx context.Context, task int, program spawn.Program, exited func(wire.Exit)) (spawn.Child, error) {
	if c.forker == nil {
		return c.startCommand(ctx, task, program.Command(), exited)
	}
	// In a mere process group, reading the manager's terminal would stop the task.
	program.NewSession = true
	child, err := c.forker.Start(program)
	if err != nil {
		return child, err
	}
	// A signal may come before the step's goroutine has heard of the task.
	kept.Of(c.step).Tell(kept.Task{Number: task, First: child.Process})
	ownPeak := proc.OwnPeak()
	go func() {
		var exit wire.Exit
		var rusage syscall.Rusage
		proc.AwaitExit(child.Pid)
		if _, err := syscall.Wait4(child.Pid, &exit.Status, 0, &rusage); err != nil {
			exit.Unknown = err.Error() // as when the manager ignores SIGCHLD
		}
		exit.Rusage = proc.RusageOf(&rusage, ownPeak)
		exited(exit)
	}()
	return child, nil
}

func (c *ownChildren) startCommand(ctx context.Context, task int, cmd *exec.Cmd, exited func(wire.Exit)) (spawn.Child, error) {
	err := c.step.Start(ctx, task, cmd)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Op == "fork/exec" {
		err = &exec.Error{Name: cmd.Path, Err: pathErr.Err}
	}
	if err != nil {
		return spawn.Child{}, err
	}
	process, _ := proc.Identify(cmd.Process.Pid) // it may have exited already
	go func() {
		if _, err := c.step.Wait(task, cmd); cmd.ProcessState == nil {
			exited(wire.Exit{Unknown: err.Error()})
			return
		}
		exited(wire.Exit{Status: cmd.ProcessState.Sys().(syscall.WaitStatus)})
	}()
	return spawn.Child{Process: process, AwaitExec: func() error { return nil }}, nil
}

func (c *ownChildren) Writers() *spawn.Writers { return c.writers }

func (c *ownChildren) Launched() {
	if c.forker != nil {
		c.forker.Close()
	}
}

// Descriptors counts a pidfd for each task, and the files that make samples cheap.
func (c *ownChildren) Descriptors(tasks, limit int) int {
	if c.hasCgroups {
		return tasks + min(8*tasks, limit/4)
	}
	return tasks
}

func (c *ownChildren) Signal(task int, signals ...syscall.Signal) error {
	ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
	defer cancel()
	if !c.hasCgroups {
		_ = c.step.Sample(jobstep.WholeStep, new(jobstep.Usage)) // /proc has a peak only while its process lives
	}
	if slices.Contains(signals, syscall.SIGKILL) || slices.Contains(signals, syscall.SIGSTOP) { // writers block the others
		defer c.writers.Pause()()
	}
	var errs []error
	for _, signal := range signals {
		errs = append(errs, c.step.SignalTask(ctx, task, signal))
	}
	return errors.Join(errs...)
}

func (c *ownChildren) Freeze() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	err := c.step.Suspend(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		return keeper.ErrNotFrozen
	}
	return err
}

func (c *ownChildren) Thaw() error {
	if !c.hasCgroups {
		return nil
	}
	return c.step.Resume(context.Background())
}

// IsEmpty is true for a driver that cannot tell. The step's last reading kills the rest.
func (c *ownChildren) IsEmpty() bool { return c.Count() == 0 }

func (c *ownChildren) Count() int {
	pids, _ := c.step.Pids(jobstep.WholeStep)
	return len(slices.DeleteFunc(pids, c.writers.Has))
}

func (c *ownChildren) Kill(ctx context.Context) error {
	defer c.writers.Pause()()
	return c.step.Kill(ctx)
}

func (*ownChildren) Outcome() (proc.Outcome, map[int]proc.Rusage) { return proc.Outcome{}, nil }
