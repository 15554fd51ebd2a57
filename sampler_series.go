package jobstep

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// stepInfo is what all the series of a step share.
type stepInfo struct {
	id      StepID
	start   time.Time
	uid     *uint32 // nil if unknown
	host    string
	ticking atomic.Bool // true between the first reading and the last
	// checkpoint saves the step for the next manager, and is nil unless that can be done.
	checkpoint func() error
}

// schema is what all the series of a source share. It never changes.
type schema struct {
	name     string // the Source's
	scope    Scope
	metrics  []Metric
	index    map[string]int // into metrics, by name
	counters int            // how many of the metrics are counters
}

func newSchema(name string, metrics []Metric) *schema {
	s := &schema{name: name, scope: metrics[0].Scope, metrics: metrics, index: make(map[string]int, len(metrics))}
	for i, m := range metrics {
		s.index[m.Name] = i
		if m.Kind == Counter {
			s.counters++
		}
	}
	return s
}

// find returns the index of a metric. It tries guess first, because a gatherer
// usually sets its metrics in the order in which it lists them.
func (s *schema) find(name string, guess int) (i int, declared bool) {
	if guess < len(s.metrics) && s.metrics[guess].Name == name {
		return guess, true
	}
	i, declared = s.index[name]
	return i, declared
}

// occasion is why a reading is taken.
type occasion int

const (
	firstReading occasion = iota
	tickReading
	lastReading
)

// series is what one source has measured for one step.
type series struct {
	*schema
	step   *stepInfo
	slot   *slot
	queue  *sinkQueue // nil without a sink
	ended  atomic.Bool
	inTick atomic.Bool // a tick's reading is under way, so the next tick skips it

	// nextTrack is where a reading begins. Only the holder of the slot uses it.
	nextTrack int

	// For the node's scope. Only the holder of the slot advances them.
	baseline    Baseline // nil unless the gatherer is a Baseliner
	subtraction subtraction

	resumed       bool   // the baseline was taken before a restart
	savedBaseline []byte // of a retired source, kept to be saved again

	mu       sync.Mutex
	tracks   []*track // the whole step, then the tasks; only ever appended to
	unsaved  []Sample // wait for a checkpoint, so that no later manager counts their deltas again
	hasRisen bool     // a gauge is at a new high since the last checkpoint
	opened   bool     // a node-scope baseline has been taken
	lossy    bool     // some growth of a counter was missed for good
	low      bool     // the latest totals were too low, perhaps not for good
	stale    bool     // the latest reading failed
}

func (se *series) addTrack(task int) {
	se.mu.Lock()
	defer se.mu.Unlock()
	se.tracks = append(se.tracks, &track{task, se.step.start, make([]cell, len(se.metrics))})
}

func (se *series) currentTracks() []*track {
	se.mu.Lock()
	defer se.mu.Unlock()
	return se.tracks
}

// wants is false for a tick that Finish has overtaken, so that the final sample
// is the last.
func (se *series) wants(why occasion) bool {
	overtaken := why == tickReading && !se.step.ticking.Load()
	return !se.ended.Load() && !overtaken
}

func (se *series) noteOutcome(err error, why occasion) {
	se.mu.Lock()
	defer se.mu.Unlock()
	se.stale = err != nil
	isBaseline := why == firstReading && se.scope == NodeScope && !se.resumed
	if err != nil && isBaseline {
		se.lossy = true
	}
}

// advance turns a reading of the node into the step's totals and records them.
func (se *series) advance(reading Usage, totals *Usage, why occasion) {
	var exact bool
	if se.baseline != nil {
		exact = se.baseline.Advance(totals)
	} else {
		exact = se.subtraction.advance(reading, totals)
	}
	recovering, canTell := se.baseline.(RecoveringBaseline)
	mayRecover := canTell && recovering.MayRecover()
	se.mu.Lock()
	opening, whole := !se.opened, se.tracks[0]
	se.opened, se.low = true, !exact
	se.lossy = se.lossy || (!exact && !mayRecover)
	se.mu.Unlock()
	se.record(whole, *totals, why, opening)
}

// record takes in a reading and queues it for the sink. It reports whether the
// track has ever been measured.
//
// The zeros of an opening reading go to the sink but not into the summary: if
// no later reading succeeds, the step's totals are unknown and not zero.
func (se *series) record(t *track, reading Usage, why occasion, opening bool) (started bool) {
	now, queue := time.Now(), se.queue
	var usage, delta Usage
	if queue != nil && reading.Len() > 0 {
		n := reading.Len()
		// One allocation serves both.
		entries := make([]usageEntry, n+se.counters)
		usage.entries, delta.entries = entries[:0:n], entries[n:n]
	}

	se.mu.Lock()
	defer se.mu.Unlock()
	elapsed := max(now.Sub(t.sampled), 0)
	seconds, wasRunning := elapsed.Seconds(), se.wasRunningThroughout(t, reading)
	for position, e := range reading.entries {
		i, declared := se.find(e.metric.Name, position)
		if !declared {
			continue
		}
		m, c, value := &se.metrics[i], &t.cells[i], e.value
		if m.Kind != Gauge {
			value = max(value, c.last)
		} else if c.measured && wasRunning {
			c.integrate(value, seconds)
		}
		if queue != nil {
			usage.entries = append(usage.entries, usageEntry{*m, value})
			if m.Kind == Counter {
				delta.entries = append(delta.entries, usageEntry{*m, value - c.last})
			}
		}
		se.hasRisen = se.hasRisen || (m.Kind != Counter && value > c.high)
		if !opening || m.Kind != Counter {
			c.last, c.high, c.measured = value, max(value, c.high), true
		}
	}
	if usage.Len() > 0 && !se.ended.Load() {
		se.emit(Sample{
			Time: now.UTC(), Step: se.step.id, Task: t.task, Source: se.name, Scope: se.scope,
			Usage: usage, Delta: delta, Elapsed: elapsed, Final: why == lastReading,
			UID: se.step.uid, Host: se.step.host,
		})
	}
	if reading.Len() > 0 {
		t.sampled = now
	}
	return t.started()
}

// emit needs mu.
func (se *series) emit(sample Sample) {
	if se.step.checkpoint == nil {
		se.queue.put(sample)
	} else {
		se.unsaved = append(se.unsaved, sample)
	}
}

// endReading saves what a crash would otherwise lose or repeat, and only then lets the sink have it.
func (se *series) endReading() {
	if se.step.checkpoint == nil {
		return
	}
	se.mu.Lock()
	samples, hasRisen := se.unsaved, se.hasRisen
	se.unsaved, se.hasRisen = nil, false
	se.mu.Unlock()
	if len(samples) > 0 || hasRisen {
		_ = se.step.checkpoint() // the supervisor's own saves report a disk that fails
	}
	for _, sample := range samples {
		se.queue.put(sample)
	}
}

func (se *series) summarize(summary *Summary, byTask map[int]*Usage) {
	se.mu.Lock()
	defer se.mu.Unlock()
	for _, t := range se.tracks {
		if usage := byTask[t.task]; usage != nil { // nil for a task added just now
			usage.Merge(t.usage(se.metrics, func(c cell) uint64 { return c.last }))
		}
	}
	for i, m := range se.metrics {
		if stat, ok := se.statOf(se.tracks[0], se.tracks[1:], i); ok {
			summary.Stats[m.Name] = stat
		}
	}
	mayBeTooLow := se.lossy || se.low || se.stale
	if mayBeTooLow && !slices.Contains(summary.Incomplete, se.name) {
		summary.Incomplete = append(summary.Incomplete, se.name)
	}
}
