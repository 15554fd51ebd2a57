package filemon

import (
	"math"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

const (
	// Checks are made in rounds this far apart, as waking costs more than a check.
	coarseTick = 10 * time.Millisecond
	fineTick   = time.Millisecond

	// When the scheduler is this late, the process was not running, and the job
	// and the storage may not have been either.
	blackout = 250 * time.Millisecond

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
func (w *watch) tolerance() time.Duration { return max(w.interval/4, blackout) }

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
	w.excused = true
	w.due = w.roundUp(now + e.burst.offset(now, w.interval))
	switch {
	case !w.busy():
		e.schedule(w, w.due)
	case !w.silent:
		e.schedule(w, now+w.timeout)
	}
}

func (e *engine) schedule(w *watch, at moment) {
	at = w.roundUp(at)
	e.calendar.put(w, at)
	e.wakeBy(at)
}

func (e *engine) wakeBy(at moment) {
	if at < e.alarm || e.closed {
		e.alarm = at
		select {
		case e.wake <- struct{}{}:
		default:
		}
	}
}

// run is the scheduler.
func (e *engine) run() {
	defer close(e.done)
	defer e.checker.release()
	timer := time.NewTimer(never)
	defer timer.Stop()
	for {
		select {
		case <-e.wake:
		case <-timer.C:
		}
		e.checker.prepare()
		sleep, closed := e.round()
		if closed {
			return
		}
		timer.Reset(sleep)
	}
}

// round attends to all that is due, and returns the time until more is.
func (e *engine) round() (sleep time.Duration, closed bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := e.clock.now()
	e.alarm = 0 // awake, so nothing need wake it
	w, at := e.calendar.first()
	for ; at <= now; w, at = e.calendar.first() {
		if w.busy() {
			e.expire(w, now-at, now)
			continue
		}
		if now-at > w.tolerance() {
			w.excused = true
		}
		w.extended = false
		e.checker.check(w, now)
	}
	e.alarm = min(at, e.checker.tend(now))
	return e.alarm - e.clock.now(), e.closed
}

// expire deals with a check that has not returned by its deadline.
func (e *engine) expire(w *watch, late time.Duration, now moment) {
	if late > blackout && !w.extended {
		w.extended = true
		e.schedule(w, now+w.timeout)
		return
	}
	e.calendar.remove(w)
	w.silent = true
	e.raise(w, NotAnswering, nil, now)
}

// finish takes in the result of a check, and schedules the next.
func (e *engine) finish(w *watch, state hostfs.State, err error, began, now moment) {
	e.tally.checks++
	e.tally.worstDelay = max(e.tally.worstDelay, began-w.due)
	result := w.judge(state, err, now)
	if result.reason != "" {
		e.raise(w, result.reason, err, now)
	}
	if w.spent {
		return
	}
	if result.lookAgain {
		w.due = now + min(w.interval/2, maxSecondLook)
		e.schedule(w, w.due)
		return
	}

	// Keep to the grid, but skip checks that would follow this one too closely.
	w.due += w.interval
	if now >= w.due || result.putOff {
		began = now
	}
	if short := began + w.shortestGap() - w.due; short > 0 {
		skipped := (short + w.interval - 1) / w.interval
		w.due += skipped * w.interval
		e.tally.skipped += uint64(skipped)
	}
	e.schedule(w, w.due)
}
