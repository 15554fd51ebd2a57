package jobstep

import (
	"math/bits"
	"slices"
	"time"
)

// track follows one task, or the whole step.
type track struct {
	task    int
	sampled time.Time
	cells   []cell // one for each of the source's metrics
}

// cell follows one metric of one track.
type cell struct {
	last, high uint64
	measured   bool
	// For a gauge: the integral of its level over time, and that time.
	area, seconds float64
}

// integrate adds the interval that ends with a gauge's new reading.
func (c *cell) integrate(value uint64, seconds float64) {
	c.area += (float64(c.last) + float64(value)) / 2 * seconds
	c.seconds += seconds
}

func (t *track) started() bool {
	return slices.ContainsFunc(t.cells, func(c cell) bool { return c.measured })
}

func (t *track) usage(metrics []Metric, value func(cell) uint64) Usage {
	var usage Usage
	for i, c := range t.cells {
		if c.measured {
			usage.Set(metrics[i], value(c))
		}
	}
	return usage
}

// residentMemory names a gauge that is above zero in every process that runs.
const residentMemory = "memory_rss_bytes"

// wasRunningThroughout is false if a track's last reading or its new one found no process.
func (s *schema) wasRunningThroughout(t *track, reading Usage) bool {
	i, declared := s.index[residentMemory]
	if !declared {
		return true
	}
	resident, measured := reading.Get(s.metrics[i])
	isEmpty, wasEmpty := measured && resident == 0, t.cells[i].measured && t.cells[i].last == 0
	return !isEmpty && !wasEmpty
}

// wasNeverSeenRunning is true for a task that was read only before its start or after its end.
func (s *schema) wasNeverSeenRunning(t *track) bool {
	i, declared := s.index[residentMemory]
	return declared && t.cells[i].measured && t.cells[i].high == 0
}

// statOf sums up the metric at index i. ok is false if nothing is known of it.
func (s *schema) statOf(whole *track, tasks []*track, i int) (stat Stat, ok bool) {
	tracks := tasks
	if !slices.ContainsFunc(tasks, func(t *track) bool { return t.cells[i].measured }) {
		tracks = []*track{whole}
	}
	var overflow uint64
	var area, seconds float64
	for _, t := range tracks {
		c := t.cells[i]
		// The zero of a task that was not there says nothing of its level while it ran.
		isEmptyLevel := s.metrics[i].Kind == Gauge && c.high == 0 && s.wasNeverSeenRunning(t)
		if !c.measured || isEmptyLevel {
			continue
		}
		stat.widen(Stat{Max: c.high, MaxTask: t.task, Min: c.high, MinTask: t.task})
		var carry uint64
		stat.Total, carry = bits.Add64(stat.Total, c.high, 0)
		overflow += carry
		stat.Count++
		area, seconds = area+c.area, seconds+c.seconds
	}
	if stat.Count == 0 {
		return Stat{}, false
	}
	stat.setSum(overflow, stat.Total)
	stat.OverTime = timeAverage(area, seconds)
	return stat, true
}

// subtraction is the baseline of a node-scope gatherer that brings none.
type subtraction struct {
	previous, totals Usage
	started          bool
}

// advance sets the counters' totals, and the other metrics as they are. exact
// is false if some growth could not be counted.
func (b *subtraction) advance(reading Usage, usage *Usage) (exact bool) {
	exact = true
	for m, value := range reading.All() {
		if m.Kind != Counter {
			usage.Set(m, value)
			continue
		}
		previous, known := b.previous.Get(m)
		b.previous.Set(m, value)
		total, _ := b.totals.Get(m)
		switch {
		case known && value >= previous:
			total += value - previous
		case known:
			// It may have restarted from zero or lost one of its parts. Adding
			// the new value could charge the step for the node's whole life.
			exact = false
		case b.started:
			exact = false
			continue
		}
		b.totals.Set(m, total)
		usage.Set(m, total)
	}
	b.started = true
	return exact
}
