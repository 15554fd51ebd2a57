package filemon

import (
	"math"
	"time"
)

const (
	// Checks are made in rounds this far apart, as waking costs more than a check.
	coarseTick = 10 * time.Millisecond
	fineTick   = time.Millisecond

	// When the scheduler is this late, the process was not running, and the job
	// and the storage may not have been either.
	processPause = 250 * time.Millisecond

	maxSecondLook = time.Second
)

// roundUp returns the moment of the first round at or after at.
func (w *watch) roundUp(at moment) moment {
	if w.interval < 16*coarseTick {
		return (at + fineTick - 1) / fineTick * fineTick
	}
	return (at + coarseTick - 1) / coarseTick * coarseTick
}

// tolerance is how late a check may be before it is in doubt.
func (w *watch) tolerance() time.Duration { return max(w.interval/4, processPause) }

// shortestGap is the least time between checks that gives the job its chance.
func (w *watch) shortestGap() time.Duration { return w.interval - w.interval/4 }

// A burst spreads watches that begin together over their interval, so that
// their checks do not all reach the servers at once.
type burst struct {
	began moment
	count int
}

// offset is zero for the first batch in any second. Later batches step by the
// golden ratio, which is even for any number of them.
func (b *burst) offset(now moment, interval time.Duration) time.Duration {
	const batch = 128
	if now-b.began >= time.Second {
		*b = burst{began: now}
	}
	_, fraction := math.Modf(float64(b.count/batch) * math.Phi)
	b.count++
	return time.Duration(fraction * float64(interval))
}

// begin schedules the baseline of a new or resumed watch, whose graceEnd holds
// the grace that is left.
func (e *engine) begin(w *watch) {
	now := e.clock.now()
	w.graceEnd += now
	w.restoreAllowance()
	w.due = w.roundUp(now + e.burst.offset(now, w.interval))
	if w.stage == idle {
		e.schedule(w, w.due)
	} else {
		e.setDeadline(w, now)
	}
}

// setDeadline says when a check that is under way will be overdue.
func (e *engine) setDeadline(w *watch, now moment) {
	if w.health.outageReported() {
		e.calendar.remove(w)
	} else {
		e.schedule(w, now+w.timeout)
	}
}

func (e *engine) schedule(w *watch, at moment) {
	at = w.roundUp(at)
	e.calendar.put(w, at)
	e.wakeBy(at)
}

func (e *engine) wakeBy(at moment) {
	if at < e.nextRound || e.closed {
		e.nextRound = at
		e.wake.Send()
	}
}

// run is the scheduler.
func (e *engine) run() {
	defer close(e.done)
	observer, _ := e.checker.(roundObserver)
	if observer != nil {
		defer observer.afterLastRound()
	}
	timer := time.NewTimer(never)
	defer timer.Stop()
	for {
		select {
		case <-e.wake:
		case <-timer.C:
		}
		if observer != nil {
			observer.beforeRound()
		}
		sleep, closed := e.round(observer)
		if closed {
			return
		}
		timer.Reset(sleep)
	}
}

// round attends to all that is due, and returns the time until more is.
func (e *engine) round(observer roundObserver) (sleep time.Duration, closed bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := e.clock.now()
	e.nextRound = 0 // awake, so nothing need wake it
	for {
		w, at := e.calendar.first()
		if at > now {
			e.nextRound = at
			break
		}
		if w.stage != idle {
			e.expire(w, now-at, now)
			continue
		}
		if now-at > w.tolerance() {
			w.excused = true
		}
		w.extended = false
		e.setDeadline(w, now)
		e.checker.check(w, now)
	}
	if observer != nil {
		e.nextRound = min(e.nextRound, observer.afterRound(now))
	}
	return e.nextRound - e.clock.now(), e.closed
}

// expire deals with a check that has not returned by its deadline.
func (e *engine) expire(w *watch, late time.Duration, now moment) {
	if late > processPause && !w.extended {
		w.extended = true
		e.schedule(w, now+w.timeout)
		return
	}
	e.calendar.remove(w)
	w.restoreAllowance()
	w.blameStorage()
	var result checkResult
	if w.queue != nil {
		result.mount = w.queue.mount.Point
	}
	e.raise(w, NotAnswering, &result, now)
}

// finish takes in what the sensor found, and goes on to the watch's counters and threads.
func (e *engine) finish(w *watch, result *checkResult, began, now moment) {
	if w.hasCounters() || w.needsThreads(result) {
		e.readCounters(w, *result, began)
	} else {
		e.conclude(w, result, began, now)
	}
}

// conclude judges a whole check, and schedules the next.
func (e *engine) conclude(w *watch, result *checkResult, began, now moment) {
	e.tally.checks++
	e.tally.worstDelay = max(e.tally.worstDelay, began-w.due)
	verdict := w.judge(result, now)
	if verdict.alert != "" {
		e.raise(w, verdict.alert, result, now)
	}
	if w.phase == spent {
		return
	}
	if verdict.lookAgain {
		w.due = now + min(w.interval/2, maxSecondLook)
		e.schedule(w, w.due)
		return
	}

	// Keep to the grid, but skip checks that would follow this one too closely.
	w.due += w.interval
	if now >= w.due || verdict.putOff {
		began = now
	}
	tooEarlyBy := began + w.shortestGap() - w.due
	if tooEarlyBy > 0 {
		skipped := (tooEarlyBy + w.interval - 1) / w.interval
		w.due += skipped * w.interval
		e.tally.skipped += uint64(skipped)
	}
	e.schedule(w, w.due)
}
