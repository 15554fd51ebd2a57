package fsacct

import "time"

// account is the part of a [ledger] for one mount. Its exported fields are saved.
type account struct {
	ID       string        `json:"id"`
	Name     string        `json:"name"`
	HasLast  bool          `json:"has_last"` // false until the mount gets its baseline
	Last     amounts       `json:"last"`
	Epoch    uint64        `json:"epoch,omitempty"`
	Age      time.Duration `json:"age_nanoseconds,omitempty"`
	Total    amounts       `json:"total"`
	Gone     bool          `json:"gone,omitempty"`
	Rebooted bool          `json:"rebooted,omitempty"` // it is of an earlier boot, so its ID means nothing now

	// MountedBy and SeenAt are uptimes, or zero if unknown: the latest at which
	// the mount can have been made, and that of its last reading.
	MountedBy time.Duration `json:"mounted_by_nanoseconds,omitempty"`
	SeenAt    time.Duration `json:"seen_at_nanoseconds,omitempty"`
	traces
	// Filtered is true if the mount was filtered at its last reading.
	Filtered bool `json:"filtered,omitempty"`

	// Of the latest reading.
	listed     bool
	gapCause   gapCause
	delta      amounts
	lossBefore loss
	err        error
}

// gapCause says why some of a mount's traffic may have gone uncounted.
type gapCause string

const (
	lateBaseline gapCause = "its baseline is late"
	wasReset     gapCause = "its counters were reset"
	wasUnmounted gapCause = "it was unmounted"

	bypassed    gapCause = "more crossed the network than was counted, as with mmap or Lustre's direct asynchronous I/O"
	smallWrites gapCause = `Lustre leaves small writes out of its bytes; run "lctl set_param llite.*.tiny_write=0"`
	wasFiltered gapCause = `stats_track_pid, stats_track_ppid or stats_track_gid narrows what Lustre counts; run "lctl set_param llite.*.stats_track_pid=0"`
)

// continuesAs reports whether m is a later reading of the same counters.
func (a *account) continuesAs(m *Mount) bool {
	sameEpoch := m.Epoch != 0 && m.Epoch == a.Epoch
	if a.Gone && !sameEpoch {
		return false
	}
	newEpoch := a.Epoch != 0 && m.Epoch != 0 && !sameEpoch
	younger := m.Age != 0 && m.Age < a.Age
	return m.amounts().covers(a.Last) && !newEpoch && !younger && !a.wasRemountedAs(m)
}

// wasRemountedAs reports whether m's age has grown by less than the time gone by,
// and by so little that m was mounted after the last reading.
func (a *account) wasRemountedAs(m *Mount) bool {
	// An age is rounded down to seconds, and both clocks move in ticks.
	const ageStep, ticks = time.Second, 100 * time.Millisecond
	if a.SeenAt == 0 || !m.hasClock() {
		return false
	}
	earliest := m.uptimeBefore - m.Age - ageStep - ticks
	latest := m.uptimeAfter - m.Age + ticks
	return earliest > a.MountedBy && latest >= a.SeenAt
}

// keep makes m the reading from which the next growth is worked out.
func (a *account) keep(m *Mount) {
	a.HasLast, a.Gone = true, false
	a.Last, a.Epoch, a.Age, a.Filtered = m.amounts(), m.Epoch, m.Age, m.filtered
	if !m.hasClock() {
		return
	}
	mountedBy := m.uptimeAfter - m.Age
	if a.SeenAt == 0 || mountedBy < a.MountedBy {
		a.MountedBy = mountedBy
	}
	a.SeenAt = m.uptimeBefore
}
