package keeper

import (
	"fmt"
	"syscall"
	"time"
)

// Every function here but suspend, stop and timeIsUp needs the Keeper's mu.

func (k *Keeper) grace() time.Duration {
	if k.plan == nil {
		return 0
	}
	return k.plan.Grace
}

// runWallTime starts the clock, or lets it go on after a suspension.
func (k *Keeper) runWallTime() {
	if k.wallStart.IsZero() {
		k.wallStart = time.Now()
	}
	isOver := k.step.EndedAt != 0 || k.step.Stop != Stop{}
	if k.plan.Time > 0 && k.wallTime == nil && k.paused.IsZero() && !isOver {
		k.wallTime = time.AfterFunc(k.plan.Time-time.Since(k.wallStart), k.timeIsUp)
	}
}

func (k *Keeper) stopWallTime() {
	if k.wallTime != nil {
		k.wallTime.Stop()
		k.wallTime = nil
	}
}

func (k *Keeper) suspend(on bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case on && k.paused.IsZero():
		k.paused = time.Now()
		k.step.SuspendedAt = k.paused.UnixNano()
		k.stopWallTime()
	case !on && !k.paused.IsZero():
		pause := time.Since(k.paused)
		k.paused, k.step.SuspendedAt = time.Time{}, 0
		k.step.SuspendedFor += pause
		if !k.wallStart.IsZero() {
			k.wallStart = k.wallStart.Add(pause)
			k.runWallTime()
		}
	}
	k.stepChanged()
}

func (k *Keeper) timeIsUp() {
	cause := fmt.Sprintf("the wall time of %s ran out", k.plan.Time)
	if running := k.stop(Stop{State: "timeout", Cause: cause}, k.plan.Grace); running {
		k.processes.Signal(syscall.SIGTERM)
	}
}

// stop reports false if the step had ended. Its state is then the tasks' own affair.
func (k *Keeper) stop(why Stop, grace time.Duration) (running bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	running = k.step.EndedAt == 0
	if running && k.step.Stop == (Stop{}) {
		k.step.Stop = why
	}
	k.stopWallTime()
	k.killAfter(grace)
	k.endLaunch()
	return running
}

func (k *Keeper) stopKillTimer() {
	if k.killTimer != nil {
		k.killTimer.Stop()
	}
}

// killAfter can only bring the kill forward.
func (k *Keeper) killAfter(grace time.Duration) {
	at := time.Now().Add(grace)
	isDueSooner := !k.killAt.IsZero() && k.killAt.Before(at)
	if isDueSooner || k.isClosed {
		return
	}
	k.killAt = at
	k.stopKillTimer()
	k.killTimer = time.AfterFunc(grace, func() {
		k.processes.Signal(syscall.SIGKILL)
		k.mu.Lock()
		defer k.mu.Unlock()
		k.step.Killed = true
		for _, t := range k.started {
			t.interruptRelays()
		}
		k.stepChanged()
	})
}
