package cgroupacct

import (
	"sync"

	"github.com/jobstep/jobstep"
)

// account is what is known of one task, or of a whole step. mu guards it all, and
// is held while the driver reads, so that readings are kept in their order.
type account struct {
	mu      sync.Mutex
	latest  jobstep.Usage // counters and peaks in it never fall
	scratch jobstep.Usage
	details jobstep.Usage // as last read; apart from latest, so that no sample repeats them stale
	status  int
	sealed  bool // latest is the last reading
	closed  bool
}

func newAccount() *account { return &account{status: UnknownStatus} }

// sample takes a reading and adds it to usage.
func (a *account) sample(group Group, task int, usage *jobstep.Usage) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.sealed:
		usage.Merge(a.latest)
		return nil
	case a.closed:
		return errRemoved
	}
	a.scratch.Reset()
	err := group.Sample(task, &a.scratch)
	// A gauge that could not be read is absent, but what was counted stays.
	keepHighest(&a.scratch, a.latest)
	a.latest, a.scratch = a.scratch, a.latest
	usage.Merge(a.latest)
	return err
}

// keepHighest raises the counters and peaks in usage to those of an earlier
// reading.
func keepHighest(usage *jobstep.Usage, earlier jobstep.Usage) {
	for m, value := range earlier.All() {
		if m.Kind != jobstep.Gauge || m.Name == MemoryPeakIsSampled.Name {
			raise(usage, m, value)
		}
	}
}

func (a *account) exited(status int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.status = max(a.status, status)
}

// restore adds a reading from before a restart, which may have been the last.
func (a *account) restore(usage jobstep.Usage, status int, last bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if last {
		a.latest = usage
	} else {
		keepHighest(&a.latest, usage)
	}
	a.status = max(a.status, status)
}

func (a *account) snapshot() (usage jobstep.Usage, status int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.latest.Clone(), a.status
}

func (a *account) seal() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.latest.Merge(a.details)
	a.sealed = true
}

func (a *account) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
}
