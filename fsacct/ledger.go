package fsacct

import (
	"errors"
	"slices"
	"time"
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
	Total    Counters   `json:"total"`
	Gaps     uint64     `json:"gaps"`
	Accounts []*account `json:"mounts"` // oldest first

	fromZero bool                      // the first mounts count from zero, not from a baseline
	onGap    func(mount, cause string) // may be nil

	known bool                // Total says something, as of the latest reading
	delta Counters            // of the latest reading
	byID  map[string]*account // the newest account of each ID
}

// account is the part of a ledger for one mount.
type account struct {
	ID       string        `json:"id"`
	Name     string        `json:"name"`
	HasLast  bool          `json:"has_last"` // false until the mount gets its baseline
	Last     Counters      `json:"last"`
	Epoch    uint64        `json:"epoch,omitempty"`
	Age      time.Duration `json:"age_nanoseconds,omitempty"`
	Total    Counters      `json:"total"`
	Gone     bool          `json:"gone,omitempty"`
	Rebooted bool          `json:"rebooted,omitempty"` // it is of an earlier boot, so its ID means nothing now

	// Of the latest reading.
	listed bool
	gap    bool
	delta  Counters
	err    error
}

func (l *ledger) advance(r reading) {
	// Until it has counted something, a ledger that counts from zero has no past.
	opening := !l.Started || l.fromZero && !l.Measured
	l.Started, l.known, l.delta = true, l.Measured, Counters{}
	for _, a := range l.Accounts {
		a.listed, a.gap, a.delta, a.err = false, false, Counters{}, nil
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
		l.post(&r.mounts[i], opening)
	}
	l.Listed = true
	l.known = l.known || l.Measured
	l.closeUnlisted()
}

// post enters one mount's reading.
func (l *ledger) post(m *Mount, opening bool) {
	a := l.byID[m.ID]
	switch {
	case a == nil:
		a = l.open(m)
		a.HasLast = l.Listed && !opening // a new mount counts from zero
	case a.listed:
		return // a bind mount
	case a.Gone && m.Err != nil:
		a.listed, a.err = true, m.Err // whether it is the old mount shows once it can be read
		return
	}
	a.listed, a.err = true, m.Err
	if m.Err != nil {
		return
	}

	switch {
	case !a.HasLast && opening && l.fromZero:
		l.credit(a, m.Counters)
	case !a.HasLast && opening:
		l.known = true // zero, at this moment
	case !a.HasLast:
		l.noteGap(a, "its baseline is late")
	case a.continuesAs(m):
		l.credit(a, m.Counters.minus(a.Last))
	default:
		if !a.Gone {
			l.noteGap(a, "its counters were reset")
		}
		if a.Name != m.Name { // another file system has taken over the ID
			a.Gone = true
			a = l.open(m)
			a.listed = true
		}
		l.credit(a, m.Counters)
	}
	a.HasLast, a.Gone, a.Last, a.Epoch, a.Age = true, false, m.Counters, m.Epoch, m.Age
}

// continuesAs reports whether m is a later reading of the same counters.
func (a *account) continuesAs(m *Mount) bool {
	if a.Gone && (m.Epoch == 0 || m.Epoch != a.Epoch) {
		return false
	}
	newEpoch := a.Epoch != 0 && m.Epoch != 0 && a.Epoch != m.Epoch
	younger := m.Age != 0 && m.Age < a.Age
	return m.Counters.covers(a.Last) && !newEpoch && !younger
}

func (l *ledger) open(m *Mount) *account {
	a := &account{ID: m.ID, Name: m.Name}
	if l.byID == nil {
		l.byID = map[string]*account{}
	}
	l.Accounts, l.byID[m.ID] = append(l.Accounts, a), a
	return a
}

func (l *ledger) credit(a *account, growth Counters) {
	a.delta, a.Total = growth, a.Total.plus(growth)
	total := l.Total.plus(growth)
	l.delta, l.Total, l.Measured = l.delta.plus(total.minus(l.Total)), total, true
}

func (l *ledger) noteGap(a *account, cause string) {
	a.gap = true
	l.Gaps++
	if l.onGap != nil {
		l.onGap(a.ID, cause)
	}
}

func (l *ledger) closeUnlisted() {
	gone := 0
	for _, a := range l.Accounts {
		if !a.listed && !a.Gone {
			// If the ID comes back, it is a new mount that counts from zero.
			a.Gone, a.HasLast = true, true
			l.noteGap(a, "it was unmounted")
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
