package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
)

// maxUnconfirmed is how many tasks may be on their way from fork to exec.
const maxUnconfirmed = 8

// launch takes the plan and starts the clock. The tasks start after it has returned.
func (k *Keeper) launch(plan *wire.Plan, from *connection) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case plan == nil || (len(plan.Tasks) == 0 && plan.Job == nil) || k.step.Planned:
		return errors.New("a keeper takes exactly one plan, with tasks")
	case k.step.Launched:
		return wire.ErrStopping
	}
	canFreeze, err := k.processes.Prepare(plan)
	if err != nil {
		return err
	}
	k.files.startDir, _ = syscall.Getwd() // it may have been deleted
	k.plan, k.deposit, k.tasks = plan, plan.Deposit, make(map[int]*task, len(plan.Tasks))
	tasks := make([]task, len(plan.Tasks))
	for i := range tasks {
		tasks[i] = task{plan: &plan.Tasks[i], rows: plan.Rows, columns: plan.Columns}
		k.tasks[plan.Tasks[i].Task] = &tasks[i]
	}
	k.planMPI()
	k.step.Planned, k.step.Freezes, k.step.StartedAt, k.step.Time = true, canFreeze, k.now(), plan.Time
	k.openJob(from)
	k.stepChanged()

	if memory := slices.IndexFunc(plan.Cgroups, isV1Memory); plan.OOMKillsStep && memory >= 0 {
		go k.killAfterOOM(plan.Cgroups[memory])
	}
	ctx, cancel := context.WithCancel(context.Background())
	k.stopLaunch = cancel
	go func() {
		k.startTasks(ctx, tasks)
		k.processes.Launched()
		k.change(k.endLaunch)
	}()
	return nil
}

// endLaunch needs mu.
func (k *Keeper) endLaunch() {
	k.step.Launched = true
	k.stopLaunch()
	k.noteEndOfTasks()
	k.stepChanged()
}

// startTasks goes in order, but waits neither for a FIFO's other end nor for the
// exec of a program that has just worked.
func (k *Keeper) startTasks(ctx context.Context, tasks []task) {
	if err := checkDescriptors(k.plan, k.processes); err != nil {
		k.failLaunch(err)
		return
	}
	if err := k.startPMIx(ctx); err != nil {
		k.failLaunch(err)
		return
	}
	var starts sync.WaitGroup
	defer starts.Wait()
	unconfirmed := make(chan struct{}, maxUnconfirmed)
	opened, fifos := map[string]bool{}, &fifos{plan: k.plan, waiting: make(chan struct{}, maxWaiting)}
	for i := 0; i < len(tasks) && ctx.Err() == nil; i++ {
		t, turnIsOver := &tasks[i], make(chan struct{})
		endTurn := sync.OnceFunc(func() { close(turnIsOver) })
		turn := opening{plan: k.plan, task: t.plan, empties: firstUses(opened, k.plan, t.plan)}
		turn.openFIFO = func(path string, flags int) (*os.File, error) { return fifos.open(ctx, path, flags, endTurn) }
		isProven := i > 0 && len(t.plan.Command)+len(tasks[i-1].plan.Command) == 0
		starts.Go(func() {
			defer endTurn()
			program, streams, err := k.files.prepare(turn, k.processes.Writers())
			if err == nil {
				unconfirmed <- struct{}{}
				defer func() { <-unconfirmed }()
				// These can be large, so the many tasks that may wait for a FIFO get no copy before now.
				program.Args, program.Env = stringsOf(commandOf(k.plan, t.plan)), stringsOf(k.plan.Common.Env, t.plan.Env)
				err = k.connectRank(t, &program, &streams)
			}
			if err != nil {
				k.failLaunch(err)
				return
			}
			child, err := k.fork(ctx, t, program, streams)
			streams.closeTaskEnds()
			if err == nil && isProven {
				endTurn()
			}
			if err == nil {
				err = k.confirm(t, program, child)
			}
			if err != nil {
				streams.close()
				k.failLaunch(err)
			}
		})
		<-turnIsOver
	}
}

// firstUses returns the task's output files that are to be emptied, and that no earlier task has.
func firstUses(opened map[string]bool, plan *wire.Plan, task *wire.TaskPlan) map[string]bool {
	first := map[string]bool{}
	keeps := []bool{plan.KeepsOutput, plan.KeepsError}
	for i, name := range []wire.Text{task.Output, task.Error} {
		if path := filepath.Clean(within(dirOf(plan, task), string(name))); name != nil && !opened[path] {
			opened[path], first[path] = true, !keeps[i]
		}
	}
	return first
}

func (k *Keeper) fork(ctx context.Context, t *task, program spawn.Program, opened streams) (spawn.Child, error) {
	k.forking.Lock()
	defer k.forking.Unlock()
	k.mu.Lock()
	if k.step.Launched { // while its files were being opened
		k.mu.Unlock()
		return spawn.Child{}, wire.ErrStopping
	}
	k.running++
	t.streams = opened
	if opened.Terminal != nil && t.rows != 0 {
		_ = opened.Terminal.Resize(t.rows, t.columns) // it has the plan's size otherwise
	}
	k.mu.Unlock()

	child, err := k.processes.Start(ctx, t.plan.Task, program, func(exit wire.Exit) { k.exited(t, exit) })
	if err != nil {
		k.change(func() { k.running-- })
		return child, fmt.Errorf("start task %d: %w", t.plan.Task, err)
	}
	return child, nil
}

// confirm makes a child a task, once it runs its program.
func (k *Keeper) confirm(t *task, program spawn.Program, child spawn.Child) error {
	err := child.AwaitExec()
	k.change(func() {
		if err != nil {
			k.running--
			return
		}
		t.hasStarted = true
		t.state.Task, t.state.Process, t.state.Program = t.plan.Task, child.Process, wire.Text(program.Path)
		k.started = append(k.started, t)
		k.startRelays(t)
		k.taskChanged(t)
		if t.state.Exit != nil {
			k.endTask(t)
		}
	})
	return err
}

// failLaunch kills the tasks that have started, unless the step is being ended already.
func (k *Keeper) failLaunch(err error) {
	k.change(func() {
		if !k.step.Launched {
			k.step.Failure = wire.FailureOf(err)
			k.stop(wire.FailedStart(err), syscall.SIGKILL, 0)
		}
	})
}
