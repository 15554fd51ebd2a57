package fsacct

import (
	"errors"
	"slices"
)

// maxGoneMounts bounds what an automounter can make a ledger remember. Beyond
// it the oldest lose their own rows, and stay in the total.
const maxGoneMounts = 1024

// ledger turns readings into one consumer's totals. Its exported fields are the
// saved state.
type ledger struct {
	Started  bool       `json:"started"`  // it has seen a reading
	Listed   bool       `json:"listed"`   // it has seen a list of mounts, so any other is new
	Measured bool       `json:"measured"` // some mount's growth has been worked out
	Total    amounts    `json:"total"`
	Gaps     uint64     `json:"gaps"`
	LossGaps uint64     `json:"loss_gaps,omitempty"` // of Gaps, those for a loss whose size is estimated
	Accounts []*account `json:"mounts"`              // oldest first

	// HasSkippedWrites is false in the state of a release that took the number of
	// writes from write_bytes alone.
	HasSkippedWrites bool `json:"has_skipped_writes,omitempty"`
	// HasMetadata is false for a Reader that counts none, and in the state of a
	// release that took no baseline for them.
	HasMetadata bool `json:"has_metadata,omitempty"`

	fromZero bool                                             // the first mounts count from zero, not from a baseline
	onGap    func(mount string, cause gapCause, opening bool) // may be nil
	opening  bool                                             // the reading being entered is the baseline

	known bool                // Total says something, as of the latest reading
	delta amounts             // of the latest reading
	byID  map[string]*account // the newest account of each ID
}

// advance takes in a reading.
func (l *ledger) advance(r reading) {
	// The first reading is the baseline. A ledger that counts from zero needs none,
	// so for it every reading is the first until some mount could be read.
	awaitsFirstMount := l.fromZero && !l.Measured
	l.opening = !l.Started || awaitsFirstMount
	l.Started, l.known, l.delta = true, l.Measured, amounts{}
	for _, a := range l.Accounts {
		a.listed, a.gapCause, a.delta, a.err = false, "", amounts{}, nil
		a.lossBefore = a.loss(a.Total.Counters)
	}
	if r.err != nil {
		// Known mounts keep their baselines: if they are only out of sight,
		// counting them from zero on their return would add their whole past.
		for _, a := range l.Accounts {
			if !a.Gone {
				a.err = r.err
			}
		}
		l.Listed = l.Listed || errors.Is(r.err, ErrNoFileSystem)
		return
	}
	for i := range r.mounts {
		l.enter(&r.mounts[i])
	}
	l.Listed, l.HasSkippedWrites = true, true
	l.known = l.known || l.Measured
	l.noteLosses()
	l.closeUnlisted()
}

// enter takes in one mount's reading.
func (l *ledger) enter(m *Mount) {
	a := l.byID[m.ID]
	switch {
	case a == nil:
		a = l.open(m)
		a.HasLast = l.Listed && !l.opening // a new mount counts from zero
		a.HasNetwork = a.HasLast || l.fromZero
	case a.listed:
		return // a bind mount
	case !l.HasSkippedWrites && a.HasLast && a.continuesAs(m):
		// The baseline lacks the small writes, most of which came before it.
		a.Last.Writes = min(a.Last.Writes+m.skippedWrites, m.Counters.Writes)
	}
	a.listed, a.err = true, m.Err
	if m.Err != nil {
		return // whether a mount that had gone is back shows once it can be read
	}

	a = l.creditGrowth(a, m)
	a.advance(m)
	if m.filtered || a.Filtered {
		l.noteGap(a, wasFiltered)
	}
	a.keep(m)
}

// creditGrowth adds what the mount has done since its last reading. It returns
// the mount's account, which is new if another file system has taken over the ID.
func (l *ledger) creditGrowth(a *account, m *Mount) *account {
	switch {
	case !a.HasLast && l.opening && l.fromZero:
		l.credit(a, m.amounts())
	case !a.HasLast && l.opening:
		a.SkippedWrites = m.skippedWrites
		l.known = true // zero, at this moment
	case !a.HasLast:
		a.SkippedWrites = m.skippedWrites
		l.noteGap(a, lateBaseline)
	case a.continuesAs(m):
		l.credit(a, m.amounts().minus(a.Last))
	default:
		if !a.Gone {
			l.noteGap(a, wasReset)
		}
		if a.Name != m.Name {
			a.Gone = true
			a = l.open(m)
			a.listed = true
		}
		a.SkippedWrites, a.SeenAt = 0, 0
		l.credit(a, m.amounts())
	}
	return a
}

func (l *ledger) open(m *Mount) *account {
	a := &account{ID: m.ID, Name: m.Name}
	if l.byID == nil {
		l.byID = map[string]*account{}
	}
	l.Accounts, l.byID[m.ID] = append(l.Accounts, a), a
	return a
}

func (l *ledger) credit(a *account, growth amounts) {
	a.delta, a.Total = growth, a.Total.plus(growth)
	total := l.Total.plus(growth)
	l.delta, l.Total, l.Measured = l.delta.plus(total.minus(l.Total)), total, true
}

func (l *ledger) noteGap(a *account, cause gapCause) {
	a.gapCause = cause
	l.Gaps++
	if l.onGap != nil {
		l.onGap(a.ID, cause, l.opening)
	}
}

func (l *ledger) closeUnlisted() {
	gone := 0
	for _, a := range l.Accounts {
		if !a.listed && !a.Gone {
			// If the ID comes back, it is a new mount that counts from zero.
			a.Gone, a.HasLast = true, true
			l.noteGap(a, wasUnmounted)
		}
		if a.Gone {
			gone++
		}
	}
	if gone <= maxGoneMounts {
		return
	}
	l.Accounts = slices.DeleteFunc(l.Accounts, func(a *account) bool {
		if !a.Gone || gone <= maxGoneMounts {
			return false
		}
		gone--
		if l.byID[a.ID] == a {
			delete(l.byID, a.ID)
		}
		return true
	})
}

// reboot keeps the totals and drops the baselines. No step outlives a reboot,
// so what the node has done since is not the step's.
func (l *ledger) reboot() {
	l.Listed = false
	l.Gaps++
	for _, a := range l.Accounts {
		a.Gone, a.Rebooted = true, true
	}
	clear(l.byID)
}
