package filemon

const lazyWarning = "the mount does not record every read in the access time"

// A mailbox holds a requester's undelivered alerts. It has no limit, as none may
// be lost: a watch adds to it only when its health changes.
type mailbox struct{ letters []letter }

// A letter is a call of the user's code on behalf of a watch.
type letter struct {
	from *watch
	last bool // the watch ends with it
	call func()
}

// raise posts an alert.
func (e *engine) raise(w *watch, reason Reason, err error, now moment) {
	alert := Alert{
		Requester: w.owner.name, ID: w.id, Path: w.path, Code: w.code, Range: w.reach,
		Reason: reason, Misses: int(w.misses), Time: e.clock.wall(),
	}
	if w.seen {
		alert.LastActive = alert.Time.Add(w.activeAt - now)
	}
	if w.seen && w.path != "" {
		alert.Last, alert.LastSeen = unpack(w.last), alert.Time.Add(w.seenAt-now)
	}
	switch {
	case reason == Missing || reason == Unreadable:
		alert.Err = err
	case reason == NotAnswering:
		alert.Mount, alert.Err = w.lane.mount.Point, w.lane.shortage
	case reason == Stalled && w.lazy:
		alert.Warning = lazyWarning
	}

	w.alerted = reason != Recovered
	if !w.repeat {
		w.spent = true
		e.halt(w)
	}
	handler := w.handler
	e.post(letter{from: w, last: w.spent, call: func() { handler(alert) }})
}

// warnLazy logs once for a requester, not for each of its thousands of watches.
func (e *engine) warnLazy(w *watch, mountPoint string) {
	if e.logger == nil || w.owner.warned {
		return
	}
	w.owner.warned = true
	requester, id, path := w.owner.name, w.id, w.path
	e.post(letter{from: w, call: func() {
		e.logger.Warn("filemon: "+lazyWarning+": watch size or modification time, or mount with strictatime",
			"requester", requester, "id", id, "path", path, "mount", mountPoint)
	}})
}

func (e *engine) post(l letter) {
	owner := l.from.owner
	if owner.mail == nil {
		owner.mail = &mailbox{}
		go func() {
			for call := e.nextCall(owner); call != nil; call = e.nextCall(owner) {
				call()
			}
		}()
	}
	owner.mail.letters = append(owner.mail.letters, l)
}

// nextCall takes the next letter whose watch was not stopped, or else removes
// the mailbox and returns nil.
func (e *engine) nextCall(owner *requester) func() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for mail := owner.mail; len(mail.letters) > 0; {
		l := mail.letters[0]
		mail.letters[0] = letter{}
		mail.letters = mail.letters[1:]
		if l.from.stopped {
			continue
		}
		if l.last {
			e.drop(l.from) // first, so that the handler can use the id again
		}
		return l.call
	}
	owner.mail = nil
	e.retire(owner)
	return nil
}
