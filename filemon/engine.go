package filemon

import (
	"cmp"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"time"
)

// engine is what the file and heartbeat sensors share: the table of watches,
// the schedule, and the delivery of alerts. Nothing that can block is done
// under its lock.
type engine struct {
	checker         checker
	logger          *slog.Logger
	maxPerRequester int

	mu         sync.Mutex
	closed     bool
	clock      clock
	watches    map[watchKey]*watch
	requesters map[string]*requester
	waiters    map[*watch]chan error // told when the watch is stopped
	calendar   calendar
	burst      burst
	alarm      moment // when the scheduler will next look
	tally      tally

	wake chan struct{}
	done chan struct{} // closed when the scheduler has ended
}

// A checker is the part in which sensors differ.
type checker interface {
	// prepare comes before each round of checks, without the lock.
	prepare()
	// check begins a check, which ends in a call of engine.finish.
	check(w *watch, now moment)
	// tend comes after each round, and returns when it wants the next.
	tend(now moment) moment
	// release comes after the last round, without the lock.
	release()
}

type watchKey struct {
	owner *requester
	id    string
}

// A requester exists while it has watches or its handler runs.
type requester struct {
	name    string
	watches list
	count   int
	beats   int64
	mail    *mailbox // nil unless a goroutine is delivering
	warned  bool
}

type tally struct {
	checks, skipped uint64
	worstDelay      time.Duration // from when a check was due until it began
}

func (e *engine) init(cfg Config, c checker) {
	e.checker = c
	e.logger = cfg.Logger
	e.maxPerRequester = cmp.Or(cfg.MaxPerRequester, 1<<20)
	e.clock = newClock(cfg.Now)
	e.watches = make(map[watchKey]*watch)
	e.requesters = make(map[string]*requester)
	e.waiters = make(map[*watch]chan error)
	e.calendar.slots = make(map[moment]*slot)
	e.alarm = never
	e.wake = make(chan struct{}, 1)
	e.done = make(chan struct{})
	go e.run()
}

// add makes the watch for a valid request. The caller holds the lock.
func (e *engine) add(req *Request) (*watch, error) {
	if e.closed {
		return nil, req.refuse(fs.ErrClosed)
	}
	owner := e.requesters[req.Requester]
	switch {
	case owner == nil:
		owner = &requester{name: req.Requester}
		e.requesters[owner.name] = owner
	case e.watches[watchKey{owner, req.ID}] != nil:
		return nil, req.refuse(ErrDuplicate)
	case owner.count >= e.maxPerRequester:
		return nil, req.refuse(fmt.Errorf("%w: Config.MaxPerRequester is %d", ErrLimit, e.maxPerRequester))
	}
	w := &watch{
		owner: owner, id: req.ID, path: req.Path, handler: req.Handler,
		code: req.Code, reach: req.Range,
		interval: max(req.Interval, minInterval), timeout: req.timeout(), graceEnd: req.Grace,
		allowed: int32(max(req.Misses, 1)), signs: req.Signs, repeat: req.Repeat, refresh: req.Refresh,
	}
	e.watches[watchKey{owner, w.id}] = w
	owner.watches.push(byRequester, w)
	owner.count++
	e.begin(w)
	return w, nil
}

// halt takes w off the schedule. A check that a thread already has goes on.
func (e *engine) halt(w *watch) {
	e.calendar.remove(w)
	if w.queued {
		w.lane.dequeue(w)
		w.lane = nil
	}
}

// drop forgets w, and with it the alerts that it has yet to deliver.
func (e *engine) drop(w *watch) {
	e.halt(w)
	w.stopped = true
	delete(e.watches, watchKey{w.owner, w.id})
	w.owner.watches.remove(byRequester, w)
	w.owner.count--
	e.retire(w.owner)
}

func (e *engine) retire(r *requester) {
	if r.count == 0 && r.mail == nil {
		delete(e.requesters, r.name)
	}
}

func (e *engine) stop(w *watch) {
	e.drop(w)
	if waiter := e.waiters[w]; waiter != nil {
		cause := ErrStopped
		if e.closed {
			cause = fs.ErrClosed
		}
		waiter <- cause
	}
}

func (e *engine) pause(w *watch) {
	if !w.paused && !w.spent {
		e.halt(w)
		w.paused = true
		w.graceEnd = max(w.graceEnd-e.clock.now(), 0)
	}
}

func (e *engine) resume(w *watch) {
	if w.paused {
		w.paused = false
		if !w.failing {
			w.misses = 0
		}
		e.begin(w)
	}
}

func (e *engine) withWatch(requester, id string, do func(*watch)) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	w := e.watches[watchKey{e.requesters[requester], id}]
	if w != nil {
		do(w)
	}
	return w != nil
}

func (e *engine) withWatches(requester string, do func(*watch)) int {
	e.mu.Lock()
	defer e.mu.Unlock()
	owner := e.requesters[requester]
	if owner == nil {
		return 0
	}
	count := owner.count
	owner.watches.each(byRequester, do)
	return count
}

// Watching reports whether a watch is running, paused, or has yet to deliver
// its last alert.
func (e *engine) Watching(requester, id string) bool {
	return e.withWatch(requester, id, func(*watch) {})
}

// Stop ends a watch, discards its undelivered alerts, and reports whether there
// was one. It waits neither for a check nor for a handler that was already
// handed an alert, so a handler may call it.
func (e *engine) Stop(requester, id string) bool { return e.withWatch(requester, id, e.stop) }

// StopAll is Stop for each of a requester's watches, and counts them.
func (e *engine) StopAll(requester string) int { return e.withWatches(requester, e.stop) }

// Pause suspends a watch's checks and its grace period, and reports whether the
// watch exists. Alerts that were raised before are still delivered.
func (e *engine) Pause(requester, id string) bool { return e.withWatch(requester, id, e.pause) }

// Resume gives a paused watch a new baseline and its whole allowance of misses,
// and reports whether the watch exists.
func (e *engine) Resume(requester, id string) bool { return e.withWatch(requester, id, e.resume) }

// PauseAll is Pause for each watch that a requester has now, and counts them.
func (e *engine) PauseAll(requester string) int { return e.withWatches(requester, e.pause) }

// ResumeAll is Resume for each of a requester's watches, and counts them.
func (e *engine) ResumeAll(requester string) int { return e.withWatches(requester, e.resume) }

// Close stops every watch. Like Stop, it waits for no check and no handler:
// the goroutine of each ends when its call returns.
func (e *engine) Close() error {
	e.mu.Lock()
	e.closed = true
	for _, owner := range e.requesters {
		owner.watches.each(byRequester, e.stop)
	}
	e.wakeBy(0)
	e.mu.Unlock()
	<-e.done
	return nil
}
