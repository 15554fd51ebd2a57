package fsacct

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/statefile"
)

const (
	meterStateKind    = "fsacct.meter"
	meterStateVersion = 1
)

// Meter measures the node's traffic from a baseline of its own, so that no
// other reader changes its results. It is safe for concurrent use, and holds
// nothing that needs closing.
type Meter struct {
	gatherer *Gatherer
	ledger   ledger // guarded by gatherer.mu
	gaps     uint64 // as of the previous Report
}

// Report is a [Meter]'s view of the whole node's traffic.
type Report struct {
	// Measured is false while no mount's traffic is known. Total and Delta are
	// then unknown, not zero.
	Measured bool
	Total    Counters // since the baseline; it never falls
	Delta    Counters // since the previous Read

	// Metadata is since the baseline too. It is unknown without HasMetadata, as for
	// a [Reader] of your own or a Meter that an earlier release began.
	Metadata    Metadata
	HasMetadata bool

	// Gap is true if traffic may have gone uncounted since the previous Read,
	// and Gaps counts such events since the baseline. See [Metrics].
	Gap  bool
	Gaps uint64
	// Incomplete is true while Total may be too low by a real share. A gap of
	// unknown size makes it so for good. One of known size can be outgrown.
	Incomplete bool

	// Mounts has the mounts in order of appearance, and the last 1,024 that are gone.
	Mounts []MountReport
}

// MountReport is one mount's part of a [Report].
type MountReport struct {
	ID, Name     string
	Total, Delta Counters
	Gap          bool  // some of its traffic since the previous Read may have gone uncounted
	Gone         bool  // it is no longer mounted
	Err          error // why it could not be read this time; Total is from before
	// GapCause says why there is a Gap, and gives the remedy if there is one.
	GapCause string
	Metadata Metadata // since the baseline; see [Report.HasMetadata]
}

// Start takes a baseline. The Meter is usable even if there is an error: a mount
// that could not be read gets its baseline when it first can be.
func (g *Gatherer) Start(ctx context.Context) (*Meter, error) {
	m := g.newMeter()
	_, err := m.Read(ctx)
	return m, err
}

func (g *Gatherer) newMeter() *Meter {
	return &Meter{gatherer: g, ledger: ledger{HasMetadata: g.hasMetadata}}
}

// Read takes a reading. With an error, the Report still holds all that is known.
func (m *Meter) Read(ctx context.Context) (Report, error) {
	var report Report
	var problem error
	err := m.gatherer.read(ctx, func(r reading) {
		m.ledger.advance(r)
		report, problem = m.report(), m.gatherer.problem(r)
		if problem == nil && len(r.mounts) == 0 && m.gatherer.reader != nil {
			problem = fmt.Errorf("fsacct: %s: %w", m.gatherer.fsType, ErrNoMounts)
		}
	})
	if err != nil {
		m.gatherer.mu.Lock()
		defer m.gatherer.mu.Unlock()
		m.ledger.advance(reading{err: err})
		report = m.report()
	}
	return report, cmp.Or(err, problem)
}

func (m *Meter) report() Report {
	l := &m.ledger
	report := Report{
		Measured: l.known, Total: l.Total.Counters, Delta: l.delta.Counters,
		Gap: l.Gaps > m.gaps, Gaps: l.Gaps, Incomplete: l.isIncomplete(),
		Mounts: make([]MountReport, len(l.Accounts)),
	}
	if l.known && l.HasMetadata {
		report.Metadata, report.HasMetadata = l.Total.Metadata, true
	}
	m.gaps = l.Gaps
	for i, a := range l.Accounts {
		report.Mounts[i] = MountReport{
			ID: a.ID, Name: a.Name, Total: a.Total.Counters, Delta: a.delta.Counters,
			Gap: a.gapCause != "", GapCause: string(a.gapCause), Gone: a.Gone, Err: a.err,
		}
		if report.HasMetadata {
			report.Mounts[i].Metadata = a.Total.Metadata
		}
	}
	return report
}

type savedMeter struct {
	Type   string `json:"type"`
	BootID string `json:"boot_id,omitempty"`
	ledger
}

// State returns what [Gatherer.Restore] needs to carry on after the manager
// restarts, as one line of JSON. Taking it reads nothing.
func (m *Meter) State() ([]byte, error) {
	g := m.gatherer
	g.mu.Lock()
	defer g.mu.Unlock()
	return statefile.Encode(meterStateKind, meterStateVersion, savedMeter{g.fsType, g.bootID, m.ledger})
}

// Restore returns the Meter that [Meter.State] saved, whose next Read counts the
// traffic since then. After a reboot it keeps the totals, counts a gap and takes
// a new baseline. A bad state gives [jobstep.ErrStateCorrupt] or
// [jobstep.ErrStateTooNew].
func (g *Gatherer) Restore(state []byte) (*Meter, error) {
	saved, err := statefile.Decode[savedMeter](state, meterStateKind, meterStateVersion)
	switch {
	case err != nil:
	case saved.Type != g.fsType:
		err = fmt.Errorf("%w: it is for %.80q", jobstep.ErrStateCorrupt, saved.Type)
	case slices.Contains(saved.Accounts, nil):
		err = fmt.Errorf("%w: a mount is null", jobstep.ErrStateCorrupt)
	}
	if err != nil {
		return nil, fmt.Errorf("fsacct: %s: restore a meter: %w", g.fsType, err)
	}
	m := &Meter{gatherer: g, ledger: saved.ledger, gaps: saved.Gaps}
	m.ledger.byID = map[string]*account{}
	for _, a := range saved.Accounts {
		if !a.Rebooted {
			m.ledger.byID[a.ID] = a
		}
	}
	bothKnown := saved.BootID != "" && g.bootID != ""
	if bothKnown && saved.BootID != g.bootID {
		m.ledger.reboot()
	}
	return m, nil
}

// NewBaseline implements [jobstep.Baseliner], through which a [jobstep.Sampler]
// gives each step a Meter and feeds them all from one reading.
func (g *Gatherer) NewBaseline(state []byte) (jobstep.Baseline, error) {
	if state == nil {
		return sharedMeter{g.newMeter()}, nil
	}
	m, err := g.Restore(state)
	if err != nil {
		return nil, err
	}
	return sharedMeter{m}, nil
}

// sharedMeter is a Meter that lives on the readings that Gather takes.
type sharedMeter struct{ *Meter }

func (m sharedMeter) Advance(usage *jobstep.Usage) (exact bool) {
	g := m.gatherer
	g.mu.Lock()
	defer g.mu.Unlock()
	m.ledger.advance(g.latest)
	g.setTotals(&m.ledger, usage)
	return !m.ledger.isIncomplete()
}

// MayRecover implements [jobstep.RecoveringBaseline].
func (m sharedMeter) MayRecover() bool {
	m.gatherer.mu.Lock()
	defer m.gatherer.mu.Unlock()
	return !m.ledger.hasLastingGap()
}
