package keeper

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
)

// maxHold bounds a brief freeze, so that a manager which hangs in one does not stop the job.
const maxHold = 30 * time.Second

// signal takes a task that has not started for one that has no process.
func (k *Keeper) signal(number int, signal syscall.Signal, firstOnly bool) error {
	if number != wire.WholeStep {
		k.mu.Lock()
		_, err := k.task(number)
		k.mu.Unlock()
		if err != nil {
			return err
		}
	}
	if firstOnly {
		return k.signalFirsts(number, signal)
	}
	return errors.Join(k.processes.Signal(number, signal), k.askMembers(wire.Request{Op: wire.OpSignal, Task: wire.WholeStep, Signal: signal}))
}

// signalFirsts reaches the first process of one task, or of each.
func (k *Keeper) signalFirsts(number int, signal syscall.Signal) error {
	k.mu.Lock()
	var firsts []proc.Process
	for _, t := range k.started {
		if t.state.Exit == nil && (number == wire.WholeStep || number == t.plan.Task) {
			firsts = append(firsts, t.state.Process)
		}
	}
	k.mu.Unlock()
	return members{byDescent: firsts}.send(signal)
}

// suspend stops the clock first, and resume starts it last, so that the job never
// pays for the change.
func (k *Keeper) suspend(patience time.Duration) error {
	k.freezing.Lock()
	defer k.freezing.Unlock()
	k.mu.Lock()
	err, freezes := k.checkRunning(), k.step.Freezes
	if err == nil && k.step.SuspendedAt == 0 {
		k.step.SuspendedAt = k.now()
		k.stepChanged()
	}
	giveUp := k.after(patience)
	k.mu.Unlock()
	if err != nil || !freezes {
		return err
	}
	for {
		err := k.processes.Freeze()
		if err == nil {
			return nil
		}
		k.mu.Lock()
		isOver := k.isDue(giveUp) || k.checkRunning() != nil
		k.mu.Unlock()
		if isOver || !errors.Is(err, ErrNotFrozen) {
			k.restartClock()
			return err
		}
	}
}

// ErrNotFrozen is the error of a freeze that may work at another try.
var ErrNotFrozen = errors.New("the step does not freeze; a process may be waiting for storage")

func (k *Keeper) resume() error {
	k.freezing.Lock()
	defer k.freezing.Unlock()
	if k.holds == 0 {
		if err := k.processes.Thaw(); err != nil {
			return err
		}
	}
	k.restartClock()
	return nil
}

func (k *Keeper) restartClock() {
	k.change(func() { k.step.SuspendedFor, k.step.SuspendedAt = k.step.SuspendedUntil(k.now()), 0 })
}

// hold freezes the step while a manager moves its processes, and leaves the clock running.
func (k *Keeper) hold() (release func(), err error) {
	k.freezing.Lock()
	defer k.freezing.Unlock()
	if !k.current().Freezes {
		return nil, fmt.Errorf("the keeper has no freezer: %w", errors.ErrUnsupported)
	}
	k.holds++
	_ = k.processes.Freeze() // the manager can do without
	return func() {
		k.freezing.Lock()
		defer k.freezing.Unlock()
		k.holds--
		if k.holds == 0 && k.current().SuspendedAt == 0 {
			_ = k.processes.Thaw() // fails only if the cgroup has gone
		}
	}, nil
}

func (k *Keeper) current() wire.StepState {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.step
}

// killAfterOOM does what memory.oom.group does on v2.
func (k *Keeper) killAfterOOM(memory spawn.Cgroup) {
	for ticks := time.Tick(time.Second); !hasOOMKills(memory); {
		select {
		case <-ticks:
		case <-k.drained:
			return
		case <-k.exit:
			return
		}
	}
	_ = k.processes.Signal(wire.WholeStep, syscall.SIGKILL) // what survives is reported in the end
}
