package filemon

import (
	"cmp"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

// engine is what the sensors share: the table of watches, the schedule, the
// judging of checks and the delivery of alerts.
//
// One goroutine, the scheduler, begins the checks that are due and notices those
// that are overdue. Others make the calls that can block: a few for each mount,
// one for each reading of counters, and one for each requester with alerts.
//
// mu is the only lock. It guards the fields below it, the watches and the
// sensor's own state, and is never held during a call that can block. Unexported
// methods expect it to be held, unless they take it themselves.
type engine struct {
	checker         checker
	logger          *slog.Logger
	maxPerRequester int
	kernelFiles     fs.FS // nil beside a made-up FS that has none

	mu         sync.Mutex
	closed     bool
	clock      clock
	watches    map[watchKey]*watch
	requesters map[string]*requester
	waiters    map[*watch]chan error // told when the watch is stopped
	calendar   calendar
	burst      burst
	nextRound  moment
	tally      tally
	waitIDs    uint64 // how many ids have been made up for waits

	wake syncx.Wakeup
	done chan struct{} // closed when the scheduler has ended
}

// A checker is the part in which sensors differ.
type checker interface {
	// accept starts a watch, or says why the request is not for this sensor.
	accept(req Request) (*watch, error)
	// check begins a check, which ends in a call of engine.finish.
	check(w *watch, now moment)
}

// A roundObserver is a checker with work of its own around each round of checks.
type roundObserver interface {
	// beforeRound is called without the lock.
	beforeRound()
	// afterRound returns when it wants the next round.
	afterRound(now moment) moment
	// afterLastRound is called without the lock.
	afterLastRound()
}

type watchKey struct {
	owner *requester
	id    string
}

// A requester exists while it has watches or its handler runs.
type requester struct {
	name    string
	watches watchList
	count   int
	beats   int64
	warned  bool

	undelivered []delivery
	delivering  bool // a goroutine is working through undelivered
}

type tally struct {
	checks, skipped uint64
	worstDelay      time.Duration // from when a check was due until it began
}

func (e *engine) init(cfg Config, c checker) {
	e.checker = c
	e.logger = cfg.Logger
	e.maxPerRequester = cmp.Or(cfg.MaxPerRequester, 1<<20)
	e.kernelFiles = cfg.KernelFiles
	if cfg.FS == nil && cfg.KernelFiles == nil {
		e.kernelFiles = os.DirFS("/")
	}
	e.clock = newClock(cfg.Now)
	e.watches = make(map[watchKey]*watch)
	e.requesters = make(map[string]*requester)
	e.waiters = make(map[*watch]chan error)
	e.calendar.slots = make(map[moment]*slot)
	e.nextRound = never
	e.wake = syncx.NewWakeup()
	e.done = make(chan struct{})
	go e.run()
}

func (e *engine) startWatch(req Request) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, err := e.checker.accept(req)
	return err
}

// endWatch goes by the watch, not its id, which may be another's by now.
func (e *engine) endWatch(w *watch) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.waiters, w)
	if w.phase != stopped {
		e.forget(w)
	}
}

// add makes the watch for a request whose signs of life the sensor has accepted.
func (e *engine) add(req *Request) (*watch, error) {
	if err := req.validate(); err != nil {
		return nil, req.refuse(err)
	}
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
		code: req.Code, alertRange: req.Range,
		interval: max(req.Interval, minInterval), timeout: req.timeout(), graceEnd: req.Grace,
		allowed: int32(max(req.Misses, 1)), signs: req.Signs, repeat: req.Repeat, refresh: req.Refresh,
	}
	for _, counter := range req.Counters {
		rare := w.needRare()
		rare.counters = append(rare.counters, counterState{Counter: counter})
	}
	e.watches[watchKey{owner, w.id}] = w
	owner.watches.push(byRequester, w)
	owner.count++
	e.begin(w)
	return w, nil
}

// unschedule takes w off the schedule. A check that is running goes on.
func (e *engine) unschedule(w *watch) {
	e.calendar.remove(w)
	if w.stage == queued {
		w.queue.remove(w)
	}
}

// forget ends w, and discards the alerts that it has yet to deliver.
func (e *engine) forget(w *watch) {
	e.unschedule(w)
	w.phase = stopped
	if w.rare != nil && w.rare.cancelRead != nil {
		w.rare.cancelRead()
	}
	delete(e.watches, watchKey{w.owner, w.id})
	w.owner.watches.remove(byRequester, w)
	w.owner.count--
	e.forgetIfUnused(w.owner)
}

func (e *engine) forgetIfUnused(r *requester) {
	if r.count == 0 && !r.delivering {
		delete(e.requesters, r.name)
	}
}

func (e *engine) stop(w *watch) {
	e.forget(w)
	waiter := e.waiters[w]
	if waiter != nil {
		cause := ErrStopped
		if e.closed {
			cause = fs.ErrClosed
		}
		waiter <- cause
	}
}

func (e *engine) pause(w *watch) {
	if w.phase != active {
		return
	}
	e.unschedule(w)
	w.phase = paused
	w.graceEnd = max(w.graceEnd-e.clock.now(), 0)
	if w.rare != nil {
		w.rare.inOutage = false // the pause is not to count as part of an outage
	}
}

func (e *engine) resume(w *watch) {
	if w.phase == paused {
		w.phase = active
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
