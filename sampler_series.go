package jobstep

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// sampledStep is a step that a Sampler knows.
type sampledStep struct {
	id      StepID
	start   time.Time
	series  []*series   // one for each of the Sampler's sources, then retired ones
	ticking atomic.Bool // true between the first reading and the last

	mu    sync.Mutex
	tasks map[int]struct{}
}

func newSampledStep(id StepID, start time.Time) *sampledStep {
	return &sampledStep{id: id, start: start, tasks: map[int]struct{}{}}
}

func (st *sampledStep) addTask(task int) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if _, known := st.tasks[task]; known {
		return
	}
	st.tasks[task] = struct{}{}
	for _, se := range st.series {
		if se.source.scope == TaskScope {
			se.addTrack(task)
		}
	}
}

func (st *sampledStep) taskNumbers() []int {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.Sorted(maps.Keys(st.tasks))
}

// series is what one source has measured for one step.
type series struct {
	source *source
	step   *sampledStep
	lane   *lane
	ended  atomic.Bool
	inTick atomic.Bool // a tick's reading is under way, so the next tick skips it

	// nextTrack is where a reading begins. Only the holder of the lane uses it.
	nextTrack int

	// For the node's scope. Only the holder of the lane advances them.
	baseline    Baseline // nil unless the gatherer is a Baseliner
	subtraction subtraction

	resumed       bool   // the baseline was taken before a restart
	savedBaseline []byte // of a retired source, kept to be saved again

	mu     sync.Mutex
	tracks []*track // the whole step, then the tasks; only ever appended to
	opened bool     // a node-scope baseline has been taken
	lossy  bool     // some growth of a counter was missed for good
	stale  bool     // the latest reading failed
}

// track follows one task, or the whole step.
type track struct {
	task    int
	sampled time.Time
	cells   []cell // one for each of the source's metrics
}

type cell struct {
	last, high uint64
	measured   bool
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

func newSeries(src *source, st *sampledStep, savedBaseline []byte) (*series, error) {
	se := &series{source: src, step: st, lane: src.nodeLane}
	se.addTrack(WholeStep)
	if src.scope != NodeScope {
		se.lane = newLane()
	} else if baseliner, ok := src.gatherer.(Baseliner); ok {
		err := catchPanic(func() (err error) {
			se.baseline, err = baseliner.NewBaseline(savedBaseline)
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("source %s: %w", src.name, err)
		}
	}
	return se, nil
}

func (se *series) addTrack(task int) {
	se.mu.Lock()
	defer se.mu.Unlock()
	se.tracks = append(se.tracks, &track{task, se.step.start, make([]cell, len(se.source.metrics))})
}

func (se *series) currentTracks() []*track {
	se.mu.Lock()
	defer se.mu.Unlock()
	return se.tracks
}

// wants is false for a tick that Finish has overtaken, so that the final sample
// is the last.
func (se *series) wants(why occasion) bool {
	return !se.ended.Load() && (why != tickReading || se.step.ticking.Load())
}

func (se *series) end() {
	se.ended.Store(true)
	if se.source.scope != NodeScope {
		se.source.excuse(se.lane)
	}
}

func (se *series) noteOutcome(err error, why occasion) {
	se.mu.Lock()
	defer se.mu.Unlock()
	se.stale = err != nil
	if err != nil && why == firstReading && se.source.scope == NodeScope && !se.resumed {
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
	se.mu.Lock()
	opening, whole := !se.opened, se.tracks[0]
	se.opened, se.lossy = true, se.lossy || !exact
	se.mu.Unlock()
	se.record(whole, *totals, why, opening)
}

// record takes in a reading and queues it for the sink. It reports whether the
// track has ever been measured.
//
// The zeros of an opening reading go to the sink but not into the summary: if
// no later reading succeeds, the step's totals are unknown and not zero.
func (se *series) record(t *track, reading Usage, why occasion, opening bool) (started bool) {
	src, now := se.source, time.Now()
	queue := src.sampler.queue
	var usage, delta Usage
	if queue != nil && reading.Len() > 0 {
		n := reading.Len()
		entries := make([]usageEntry, n+src.counters)
		usage.entries, delta.entries = entries[:0:n], entries[n:n]
	}

	se.mu.Lock()
	defer se.mu.Unlock()
	for _, e := range reading.entries {
		i, declared := src.index[e.metric.Name]
		if !declared {
			continue
		}
		m, c, value := &src.metrics[i], &t.cells[i], e.value
		if m.Kind != Gauge {
			value = max(value, c.last)
		}
		if queue != nil {
			usage.entries = append(usage.entries, usageEntry{*m, value})
			if m.Kind == Counter {
				delta.entries = append(delta.entries, usageEntry{*m, value - c.last})
			}
		}
		if !opening || m.Kind != Counter {
			*c = cell{last: value, high: max(value, c.high), measured: true}
		}
	}
	if usage.Len() > 0 && !se.ended.Load() {
		queue.put(Sample{
			Time: now.UTC(), Step: se.step.id, Task: t.task, Source: src.name, Scope: src.scope,
			Usage: usage, Delta: delta, Elapsed: max(now.Sub(t.sampled), 0), Final: why == lastReading,
		})
	}
	if reading.Len() > 0 {
		t.sampled = now
	}
	return t.started()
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
