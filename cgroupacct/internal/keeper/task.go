package keeper

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
	"github.com/jobstep/jobstep/internal/stdio"
)

// outputLinger is how long a task's exit waits for children that keep its output open.
const outputLinger = time.Second

// task is one task of the plan. The Keeper's mu guards what changes.
type task struct {
	plan          *TaskPlan
	rows, columns uint16

	hasStarted bool
	state      TaskState
	streams    streams
	recent     [2]*stdio.Ring // of stdout and stderr; nil where the task writes directly
	unflushed  int            // relays that may yet bring output from before the exit
}

// start starts a task and returns its pid. A second manager may ask again.
func (k *Keeper) start(req *request) (pid int, err error) {
	k.starting.Lock()
	defer k.starting.Unlock()

	k.mu.Lock()
	t, err := k.task(req.Task)
	isFirst, isOver := len(k.started) == 0, k.step.Launched
	k.mu.Unlock()
	switch {
	case err != nil:
		return 0, err
	case t.hasStarted:
		return t.state.Process.Pid, nil
	case isOver:
		return 0, ErrStopping
	}
	if isFirst {
		if err := checkDescriptors(k.plan, req.Output, k.processes); err != nil {
			return 0, err
		}
	}

	cmd, opened, err := k.files.prepare(k.plan, t.plan, req.Output)
	if err != nil {
		return 0, err
	}
	defer opened.closeTaskEnds()
	var at launch.Placement
	if req.Placement != nil {
		at = *req.Placement
	}
	if err := k.fork(t, cmd, at, opened); err != nil {
		opened.close()
		return 0, err
	}
	return t.state.Process.Pid, nil
}

func (k *Keeper) fork(t *task, cmd *exec.Cmd, at launch.Placement, opened streams) error {
	k.mu.Lock()
	if k.step.Launched { // while its files were being opened
		k.mu.Unlock()
		return ErrStopping
	}
	k.running++
	if opened.terminal != nil && t.rows != 0 {
		_ = opened.terminal.Resize(t.rows, t.columns) // it has the plan's size otherwise
	}
	k.mu.Unlock()

	wait, err := k.processes.Start(k.launching, t.plan.Task, cmd, at)

	k.mu.Lock()
	defer k.mu.Unlock()
	if err != nil {
		k.running--
		k.stepChanged()
		if k.step.Launched {
			return ErrStopping
		}
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Op == "fork/exec" {
			return &exec.Error{Name: cmd.Path, Err: pathErr.Err}
		}
		return err
	}
	t.hasStarted, t.streams = true, opened
	process, _ := launch.Identify(cmd.Process.Pid) // it may have exited already
	t.state = TaskState{Task: t.plan.Task, Process: process, Program: Text(cmd.Path)}
	if k.step.Stop != (Stop{}) { // during the fork, so the signal may have come too early
		_ = process.Signal(syscall.SIGTERM)
	}
	k.started = append(k.started, t)
	k.runWallTime()
	k.startRelays(t)
	k.taskChanged(t)
	k.changed.Broadcast()
	wait(func(exit Exit) { k.exited(t, exit) })
	return nil
}

// startRelays needs mu.
func (k *Keeper) startRelays(t *task) {
	for stream, out := range t.streams.outputs {
		if out.from == nil {
			continue
		}
		t.recent[stream] = stdio.NewRing(k.plan.BufferSize)
		relay := stdio.NewRelay(out.from, out.writer(), func(chunk []byte) { k.keepOutput(t, stream, chunk) })
		// A follower would miss part of any chunk that the buffer cannot hold with ease.
		if k.plan.BufferSize >= 4*stdio.WideChunk {
			relay.AllowWide()
		}
		t.streams.relays = append(t.streams.relays, relay)
		t.unflushed++
		k.relaying++
		go k.relay(t, relay, out)
	}
	if t.streams.terminal != nil {
		go t.streams.typeInput(k.plan.OpenStdin, k.noteTrouble)
	}
}

// relay is interrupted twice: once the task has exited, and once all that it left
// running has been killed. Whoever holds the pipe after that is no part of the step.
func (k *Keeper) relay(t *task, relay *stdio.Relay, out output) {
	isFlushed := false
	for ended := false; !ended; {
		ended = relay.Run()
		k.mu.Lock()
		if !isFlushed {
			isFlushed = true
			t.unflushed--
			k.taskChanged(t)
		}
		ended = ended || k.step.Killed
		k.mu.Unlock()
	}
	relay.Close()
	// NFS tells of a full disk as late as the close.
	if err := errors.Join(relay.Err(), out.done()); err != nil {
		k.noteTrouble(fmt.Errorf("output of task %d was lost: %w", t.plan.Task, err))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.relaying--
	k.stepChanged()
}

// interruptRelays needs mu.
func (t *task) interruptRelays() {
	for _, relay := range t.streams.relays {
		relay.Interrupt(time.Now().Add(outputLinger))
	}
}

func (k *Keeper) exited(t *task, exit Exit) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	t.state.Exit, t.state.EndedAt, t.state.SuspendedFor = &exit, now.UnixNano(), k.step.SuspendedUntil(now)
	if t.streams.input != nil {
		t.streams.input.Release()
	}
	t.interruptRelays()
	k.running--
	k.taskChanged(t)
	k.stepChanged()
}

// input waits for a task that has yet to start.
func (k *Keeper) input(req *request) error {
	k.mu.Lock()
	t, err := k.task(req.Task)
	for err == nil && !t.hasStarted && !k.step.Launched {
		k.changed.Wait()
	}
	var input stdio.Input
	if err == nil {
		input = t.streams.input
	}
	k.mu.Unlock()
	switch {
	case input == nil:
		return err
	case req.Op == opCloseInput:
		return input.CloseInput(context.Background())
	}
	return input.WriteInput(context.Background(), req.Data)
}

func (k *Keeper) resize(number int, rows, columns uint16) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	t, err := k.task(number)
	switch {
	case err != nil:
		return err
	case !k.plan.Terminal:
		return fmt.Errorf("task %d has no terminal: %w", number, errors.ErrUnsupported)
	case t.hasStarted:
		return t.streams.terminal.Resize(rows, columns)
	}
	t.rows, t.columns = rows, columns
	return nil
}
