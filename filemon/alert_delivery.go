package filemon

import (
	"cmp"
	"strings"
)

const lazyWarning = "the mount does not record every read in the access time"

// A delivery is a call of the user's code on behalf of a watch.
type delivery struct {
	watch *watch
	last  bool // the watch ends with it
	call  func()
}

// raise queues an alert about what a check found.
func (e *engine) raise(w *watch, reason Reason, result *checkResult, now moment) {
	alert := Alert{
		Requester: w.owner.name, ID: w.id, Path: w.path, Counters: w.counterNames(), Code: w.code, Range: w.alertRange,
		Reason: reason, Misses: int(w.misses), Time: e.clock.wall(),
	}
	if w.seen {
		alert.LastActive = alert.Time.Add(w.activeAt - now)
	}
	if w.seen && w.path != "" {
		alert.Last, alert.LastSeen = unpack(w.last), alert.Time.Add(w.seenAt-now)
	}
	switch reason {
	case Missing, Unreadable:
		alert.Err, alert.Warning = result.err, result.warning
	case NotAnswering:
		alert.Err = cmp.Or(result.outage, result.counterErr, result.storageUnseen)
		if result.outage != nil || result.counterErr == nil {
			alert.Mount = result.mount
		}
	case Stalled:
		alert.Warning = result.warning
		if w.lazyAccessTime {
			alert.Warning = strings.TrimSuffix(lazyWarning+"; "+result.warning, "; ")
		}
	}

	if !w.repeat {
		w.phase = spent
		e.unschedule(w)
	}
	handler := w.handler
	e.deliver(delivery{watch: w, last: !w.repeat, call: func() { handler(alert) }})
}

// warnOfLazyAccessTime logs once for a requester, not for each of its thousands of watches.
func (e *engine) warnOfLazyAccessTime(w *watch, mountPoint string) {
	if e.logger == nil || w.owner.warned {
		return
	}
	w.owner.warned = true
	requester, id, path := w.owner.name, w.id, w.path
	e.deliver(delivery{watch: w, call: func() {
		e.logger.Warn("filemon: "+lazyWarning+": watch size or modification time, or mount with strictatime",
			"requester", requester, "id", id, "path", path, "mount", mountPoint)
	}})
}

// deliver queues d for its requester's goroutine, which it starts if need be.
// The queue has no limit, as no alert may be lost: a watch adds to it only when
// its health changes.
func (e *engine) deliver(d delivery) {
	owner := d.watch.owner
	owner.undelivered = append(owner.undelivered, d)
	if owner.delivering {
		return
	}
	owner.delivering = true
	go func() {
		for {
			call := e.nextCall(owner)
			if call == nil {
				return
			}
			call()
		}
	}()
}

// nextCall takes the next delivery whose watch was not stopped. If there is
// none it returns nil, and the goroutine must end.
func (e *engine) nextCall(owner *requester) func() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for len(owner.undelivered) > 0 {
		d := owner.undelivered[0]
		owner.undelivered[0] = delivery{}
		owner.undelivered = owner.undelivered[1:]
		if d.watch.phase == stopped {
			continue
		}
		if d.last {
			e.forget(d.watch) // first, so that the handler can use the id again
		}
		return d.call
	}
	owner.undelivered, owner.delivering = nil, false
	e.forgetIfUnused(owner)
	return nil
}
