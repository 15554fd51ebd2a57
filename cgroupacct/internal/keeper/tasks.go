package keeper

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/internal/stdio"
)

// outputLinger is how long a task's exit waits for children that keep its output open.
const outputLinger = time.Second

// task is one task of the plan. The Keeper's mu guards what changes.
type task struct {
	plan          *wire.TaskPlan
	rows, columns uint16

	hasStarted bool
	state      wire.TaskState
	streams    streams
	recent     [2]*stdio.Ring // of stdout and stderr; nil where the task writes directly
	unflushed  int            // relays that may yet bring output from before the exit
}

// startRelays needs mu.
func (k *Keeper) startRelays(t *task) {
	for stream, out := range t.streams.outputs {
		from := t.streams.Outputs[stream]
		if from == nil {
			continue
		}
		t.recent[stream] = stdio.NewRing(k.plan.BufferSize)
		relay := stdio.NewRelay(from, out.destination(), func(chunk []byte) { k.keepOutput(t, stream, chunk) })
		// A follower would miss part of any chunk that the buffer cannot hold with ease.
		relay.AllowWide(k.plan.BufferSize / 4)
		t.streams.relays = append(t.streams.relays, relay)
		t.unflushed++
		k.relaying++
		go k.relay(t, relay, out)
	}
	if t.streams.Terminal != nil {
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
	if err := errors.Join(relay.Err(), out.finish()); err != nil {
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

// exited may come before the task is known to have run its program.
func (k *Keeper) exited(t *task, exit wire.Exit) {
	k.rankExited(t, &exit)
	k.change(func() {
		now := k.now()
		t.state.Exit, t.state.EndedAt, t.state.SuspendedFor = &exit, now, k.step.SuspendedUntil(now)
		if t.hasStarted {
			k.endTask(t)
		}
	})
}

// endTask needs mu.
func (k *Keeper) endTask(t *task) {
	t.streams.Exited()
	t.interruptRelays()
	k.running--
	k.taskChanged(t)
	if k.plan.KillOnBadExit && t.state.HasFailed() && !k.step.IsStopped() {
		k.step.Culprit = &t.plan.Task
		k.stop(wire.Stop{State: "failed", Cause: t.state.DescribeExit()}, syscall.SIGTERM, k.plan.Grace)
	}
	k.noteEndOfTasks()
}

// input waits for a task that has yet to start.
func (k *Keeper) input(req *wire.Request) error {
	k.mu.Lock()
	t, err := k.task(req.Task)
	for !k.step.Launched && (!k.step.Planned || (err == nil && !t.hasStarted)) {
		k.changed.Wait()
		t, err = k.task(req.Task)
	}
	var input stdio.Input
	if err == nil {
		input = t.streams.Input
	}
	k.mu.Unlock()
	switch {
	case input == nil:
		return err
	case req.Op == wire.OpCloseInput:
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
	case t.streams.Terminal != nil:
		return t.streams.Terminal.Resize(rows, columns)
	}
	t.rows, t.columns = rows, columns
	return nil
}
