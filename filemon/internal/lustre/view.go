package lustre

import (
	"fmt"
	"time"
)

// A server can sit on a request for minutes and still answer pings, so a target's
// state says little. One reading cannot tell such a target from a busy one. It
// takes two, with requests in flight at both and none completed between.

// View is what a series of readings shows. The zero View is ready for the first.
type View struct {
	// Unknown says why some target could not be read.
	Unknown error

	readAt time.Duration
	waits  map[string]wait // by device, for the targets that the client is waiting for
}

type wait struct {
	target
	since time.Duration // of the first reading after which nothing has completed
}

// Next returns the view after a reading that was made at the given moment.
func (v View) Next(r Reading, at time.Duration) View {
	next := View{Unknown: r.unknown, readAt: at, waits: make(map[string]wait)}
	for _, t := range r.targets {
		if t.connection != lost && !t.isAwaited() {
			continue
		}
		now := wait{t, at}
		before, wasAwaited := v.waits[t.device]
		if wasAwaited && before.connection == lost && t.connection == connecting {
			now.connection = lost // it goes to and fro while it tries to get back
		}
		if wasAwaited && !t.hasServedSince(&before.target) {
			now.since = before.since
		}
		next.waits[t.device] = now
	}
	return next
}

func (t *target) hasServedSince(before *target) bool {
	// Locks have threads of their own on the server, and our own checks ask for them.
	if t.transfersInFlight > 0 && before.transfersInFlight > 0 {
		return t.completed.transfers != before.completed.transfers
	}
	return t.completed.requests != before.completed.requests
}

// ReadAt returns the moment of the latest reading.
func (v View) ReadAt() time.Duration { return v.readAt }

// IsWaiting reports whether the client is waiting for any target. The next reading
// may show that as an outage.
func (v View) IsWaiting() bool { return len(v.waits) > 0 }

// Outage names a target that is in use and has lost its connection, or that has
// been awaited in vain for patience. Of several, it names the first.
func (v View) Outage(patience time.Duration) error {
	var first *wait
	for _, w := range v.waits {
		isOut := w.connection == lost || v.readAt-w.since >= patience
		if isOut && (first == nil || w.device < first.device) {
			first = &w
		}
	}
	switch {
	case first == nil:
		return nil
	case first.connection != connected:
		return fmt.Errorf("target %s is in state %s", first.name, first.state)
	}
	return fmt.Errorf("target %s has requests in flight, and has completed none in %v", first.name, (v.readAt - first.since).Round(time.Millisecond))
}
