package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// outputPatience is how long output may stay blocked after the kill, in a step that
// was stopped or has run out of time. Any other waits for as long as it takes.
const outputPatience = 5 * time.Second

const never = time.Duration(math.MaxInt64)

// live takes the step from its launch to its end.
func (k *Keeper) live() {
	k.await(func() bool { return k.tasksHaveEnded() || k.isDue(k.killAt) })
	k.closeMPI()

	// What the tasks have left gets the rest of the grace, or else time to linger.
	k.change(func() {
		if !k.step.IsStopped() {
			k.killAt = earlier(k.killAt, k.after(k.plan.Linger))
		}
	})
	pause := syncx.Backoff{Max: 100 * time.Millisecond}
	isEmpty := k.processes.IsEmpty()
	for !isEmpty && k.sleepUnlessKillIsDue(pause.Next()) {
		isEmpty = k.processes.IsEmpty()
	}
	if k.hasClosed() {
		return
	}
	k.killTheRest(isEmpty)
	k.endMPI()

	k.await(func() bool { return k.relaying == 0 || k.isDue(k.cutAt) })
	k.change(func() {
		if k.relaying == 0 {
			return
		}
		k.step.Trouble = cmp.Or(k.step.Trouble, "output was lost: its file or pipe was still blocked when the step had to end")
		if k.isOutOfTime {
			k.step.Stop = cmp.Or(k.step.Stop, k.timeout())
		}
	})
	k.tellUser()
	k.files.closeGiven()
	k.change(func() { k.step.Drained = true })
	close(k.drained)
}

func (k *Keeper) killTheRest(isEmpty bool) {
	k.mu.Lock()
	// A child that could not run its program is no task, and may still be on its way out.
	areLeftovers, patience := k.tasksHaveEnded() && k.step.Failure == nil, k.plan.KillTimeout
	isOver := isEmpty && k.tasksHaveEnded()
	k.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), max(patience, time.Second))
	defer cancel()

	leftovers, isStuck := 0, false
	if !isOver {
		k.awaitFork()
		if areLeftovers {
			leftovers = k.processes.Count()
		}
		k.change(func() { k.step.Killed = true })
		isStuck = k.processes.Kill(ctx) != nil
	}
	// A suspension that came just as the tasks ended has frozen only their writers.
	if isOver && k.current().SuspendedAt != 0 {
		_ = k.processes.Thaw() // fails only if the cgroup has gone
	}
	// The last statuses are on their way, unless their processes cannot die.
	lastCall := k.lockedAfter(5 * time.Second)
	k.await(func() bool { return k.running == 0 || isStuck || k.isDue(lastCall) }, lastCall)

	outcome, orphans := k.processes.Outcome()
	k.change(func() {
		k.step.Killed, k.step.Leftovers, k.step.Stuck, k.step.Outcome = true, leftovers, isStuck, outcome
		if k.step.IsStopped() {
			k.step.EndedAt, k.cutAt = k.now(), k.after(outputPatience)
		}
		for _, t := range k.started {
			t.state.Orphans = orphans[t.plan.Task]
			t.interruptRelays()
			k.taskChanged(t)
		}
	})
}

// await returns once isOver holds, or the keeper is closed. Meanwhile it runs the
// wall time and sends the signals of stops. isOver is asked under mu: after each
// change, and at the given times.
func (k *Keeper) await(isOver func() bool, alarms ...int64) {
	timer := time.NewTimer(never)
	defer timer.Stop()
	for {
		k.mu.Lock()
		sleep, isWarningDue := k.checkWallTime()
		signals := k.toSend
		k.toSend = nil
		done := k.isClosed || isOver()
		for _, at := range append(alarms, k.killAt, k.cutAt) {
			if at != 0 && !k.isDue(at) {
				sleep = min(sleep, time.Duration(at-k.now()))
			}
		}
		// A time may have come between the question and the sum.
		done = done || isOver()
		k.mu.Unlock()

		if isWarningDue {
			_ = k.signalFirsts(wire.WholeStep, k.plan.Warning) // nobody is there to be told
		}
		for _, signal := range signals {
			k.awaitFork()
			// A process that is stopped could not use its grace.
			_ = k.processes.Signal(wire.WholeStep, signal, syscall.SIGCONT) // the kill follows in any case
		}
		if done {
			return
		}
		timer.Reset(sleep)
		select {
		case <-k.news:
		case <-timer.C:
		}
	}
}

func (k *Keeper) sleepUnlessKillIsDue(pause time.Duration) (slept bool) {
	wake := k.lockedAfter(pause)
	k.await(func() bool {
		slept = !k.isDue(k.killAt)
		return !slept || k.isDue(wake)
	}, wake)
	return slept && !k.hasClosed()
}

// awaitFork lets a task that was being forked at a stop come into being.
func (k *Keeper) awaitFork() {
	k.forking.Lock()
	defer k.forking.Unlock()
}

func (k *Keeper) hasClosed() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.isClosed
}

func (k *Keeper) lockedAfter(d time.Duration) int64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.after(d)
}

// The methods from here on need mu.

func (k *Keeper) now() int64 { return k.plan.Clock.Now() }

func (k *Keeper) after(d time.Duration) int64 {
	now := k.now()
	return now + min(int64(d), math.MaxInt64-now)
}

func (k *Keeper) isDue(at int64) bool { return at != 0 && at <= k.now() }

func earlier(at, other int64) int64 { return min(cmp.Or(at, other), other) }

func (k *Keeper) tasksHaveEnded() bool { return k.step.Launched && k.running == 0 }

// noteEndOfTasks gives a step that ends by itself its end time.
func (k *Keeper) noteEndOfTasks() {
	if !k.tasksHaveEnded() || k.step.EndedAt != 0 || k.step.IsStopped() {
		return
	}
	for _, t := range k.started {
		k.step.EndedAt = max(k.step.EndedAt, t.state.EndedAt)
	}
	k.step.EndedAt = cmp.Or(k.step.EndedAt, k.now())
}

// checkWallTime stops a step whose time has run out, and returns when to look again.
func (k *Keeper) checkWallTime() (sleep time.Duration, isWarningDue bool) {
	isPaused := k.step.SuspendedAt != 0 && k.step.EndedAt == 0
	if k.step.IsStopped() || isPaused || k.cutAt != 0 {
		return never, false
	}
	left, untilWarning := k.timeLeft(), k.untilWarning()
	switch {
	case left <= 0:
		k.isOutOfTime = true
		k.stop(k.timeout(), syscall.SIGTERM, k.plan.Grace)
		return never, false
	case k.plan.Warning == 0 || k.hasWarned:
		return left, false
	case untilWarning > 0:
		return untilWarning, false
	}
	k.hasWarned = k.step.Launched // or some tasks would miss it
	return left, k.hasWarned
}

func (k *Keeper) timeLeft() time.Duration {
	if k.step.Time == 0 {
		return never
	}
	return k.step.TimeLeft(k.now())
}

// untilWarning goes by the step's limit or its job's, whichever comes first. A job that was
// past that point when the step began does not count, since the tasks could handle nothing yet.
func (k *Keeper) untilWarning() time.Duration {
	left, job := k.timeLeft(), k.jobTime
	if job.left != 0 && job.most > k.plan.WarnAt {
		if !job.since.IsZero() {
			job.left -= time.Since(job.since)
		}
		left = min(left, job.left)
	}
	return left - k.plan.WarnAt
}

// rearmWarning gives the warning again if a new limit leaves time for that.
func (k *Keeper) rearmWarning() { k.hasWarned = k.hasWarned && k.untilWarning() <= 0 }

func (k *Keeper) timeout() wire.Stop {
	return wire.Stop{State: "timeout", Cause: fmt.Sprintf("the wall time of %s ran out", k.step.Time)}
}

func (k *Keeper) setTime(whole time.Duration) error {
	if err := k.checkRunning(); err != nil {
		return err
	}
	k.step.Time = whole
	k.rearmWarning()
	return nil
}

// stop sends signal, and kills what is left after the grace. The first cause counts,
// and none once the tasks have ended by themselves. It can only bring the kill forward.
func (k *Keeper) stop(why wire.Stop, signal syscall.Signal, grace time.Duration) {
	if k.step.EndedAt != 0 {
		grace, k.cutAt = 0, earlier(k.cutAt, k.after(outputPatience))
	} else if !k.step.IsStopped() {
		k.step.Stop = why
	}
	if signal == syscall.SIGKILL || k.step.SuspendedAt != 0 {
		grace = 0
	}
	if grace > 0 {
		k.toSend = append(k.toSend, signal)
	}
	k.killAt = earlier(k.killAt, k.after(grace))
	k.closeJob(why, signal, grace)
	k.endLaunch()
}

// checkRunning returns the error for a request that would change how a step goes on.
func (k *Keeper) checkRunning() error {
	switch {
	case k.step.IsStopped() || k.step.EndedAt != 0:
		return wire.ErrStopping
	case !k.step.Planned:
		return errors.New("the step has not been launched")
	}
	return nil
}
