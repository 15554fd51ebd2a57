package jobstep

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// occasion is why a reading is taken.
type occasion int

const (
	firstReading occasion = iota
	tickReading
	lastReading
)

// source runs one gatherer for all steps.
type source struct {
	sampler  *Sampler
	name     string
	gatherer Gatherer
	metrics  []Metric
	index    map[string]int // into metrics, by name
	counters int            // how many of the metrics are
	scope    Scope
	interval time.Duration
	nodeLane *lane // nil unless the scope is the node

	mu      sync.Mutex
	failing map[*lane]struct{}
	down    bool // an outage has been reported and has not ended
}

func newSource(s *Sampler, name string, g Gatherer, metrics []Metric, interval time.Duration) *source {
	src := &source{
		sampler: s, name: name, gatherer: g, metrics: metrics, scope: metrics[0].Scope, interval: interval,
		index: make(map[string]int, len(metrics)), failing: map[*lane]struct{}{},
	}
	for i, m := range metrics {
		src.index[m.Name] = i
		if m.Kind == Counter {
			src.counters++
		}
	}
	if src.scope == NodeScope {
		src.nodeLane = newLane()
	}
	return src
}

func (src *source) tickUntilClosed() {
	ticker := time.NewTicker(src.interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			src.tick(src.sampler.ctx)
		case <-src.sampler.ctx.Done():
			return
		}
	}
}

// tick reads for every step. It drops the errors, which read has reported.
func (src *source) tick(ctx context.Context) {
	due := src.sampler.seriesOf(src)
	if src.scope == NodeScope && len(due) > 0 {
		_ = src.read(ctx, due, tickReading)
		return
	}
	// One goroutine takes the steps in turn, which disturbs the jobs least. If it
	// lingers on one, another takes the rest.
	var taken atomic.Int64
	for taken.Load() < int64(len(due)) {
		done := make(chan struct{})
		src.sampler.tickers.Go(func() {
			defer close(done)
			for n := taken.Add(1); n <= int64(len(due)); n = taken.Add(1) {
				if se := due[n-1]; se.inTick.CompareAndSwap(false, true) {
					_ = src.read(ctx, due[n-1:n], tickReading)
					se.inTick.Store(false)
				}
			}
		})
		waitWhileRising(done, &taken)
	}
}

// waitWhileRising returns when done is closed, or count has stood for stepPatience.
func waitWhileRising(done <-chan struct{}, count *atomic.Int64) {
	for seen := int64(-1); seen != count.Load(); {
		seen = count.Load()
		select {
		case <-done:
			return
		case <-time.After(stepPatience):
		}
	}
}

// read takes one reading for series that share a lane, and reports its outcome.
func (src *source) read(ctx context.Context, group []*series, why occasion) error {
	l := group[0].lane
	err := src.sampler.inLane(ctx, l, func(ctx context.Context) error {
		if src.scope == NodeScope {
			return src.readNode(ctx, group, why)
		}
		return src.readTasks(ctx, group[0], why)
	})
	if src.sampler.interrupted(ctx) != nil {
		return err
	}
	if err == nil && src.scope != NodeScope && !group[0].wants(why) {
		return nil // Finish overtook the tick, which then read nothing
	}
	for _, se := range group {
		if se.wants(why) {
			se.noteOutcome(err, why)
		}
	}
	if err != nil {
		err = fmt.Errorf("source %s: %w", src.name, err)
	}
	src.reportOutcome(group[0], err)
	return err
}

func (src *source) gather(ctx context.Context, l *lane, target Target) error {
	l.usage.Reset()
	l.setCallBegan(time.Now())
	return catchPanic(func() error { return src.gatherer.Gather(ctx, target, &l.usage) })
}

func (src *source) readNode(ctx context.Context, group []*series, why occasion) error {
	err := src.gather(ctx, src.nodeLane, Target{})
	if _, panicked := errors.AsType[*panicError](err); panicked || err != nil && ctx.Err() != nil {
		return err // there is no reading for the baselines to take in
	}
	var totals Usage
	for _, se := range group {
		if se.wants(why) {
			totals.Reset()
			se.advance(src.nodeLane.usage, &totals, why)
		}
	}
	return err
}

// readTasks reads a step as a whole and then each task. One that fails spoils
// no other, and one that uses up the time comes last in the next reading.
func (src *source) readTasks(ctx context.Context, se *series, why occasion) error {
	var first error
	failures := 0
	tracks, begin := se.currentTracks(), se.nextTrack
	for i := range tracks {
		at := (begin + i) % len(tracks)
		if ctx.Err() != nil || !se.wants(why) {
			se.nextTrack = at
			return ctx.Err()
		}
		t := tracks[at]
		err := src.gather(ctx, se.lane, Target{se.step.id, t.task})
		started := se.record(t, se.lane.usage, why, false)
		if err == nil || !started && errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if failures++; first == nil && t.task == WholeStep {
			first = fmt.Errorf("step %s: %w", se.step.id, err)
		} else if first == nil {
			first = fmt.Errorf("step %s task %d: %w", se.step.id, t.task, err)
		}
	}
	if ctx.Err() == nil {
		se.nextTrack = 0
	}
	if failures > 1 {
		return fmt.Errorf("%w (and %d more)", first, failures-1)
	}
	return first
}

// reportOutcome logs the start and the end of an outage, which lasts until the
// gatherer works for every step again.
func (src *source) reportOutcome(se *series, err error) {
	src.mu.Lock()
	defer src.mu.Unlock()
	if err == nil {
		delete(src.failing, se.lane)
		if src.down && len(src.failing) == 0 {
			src.down = false
			src.sampler.logger.Info("gatherer works again", "source", src.name)
		}
		return
	}
	if src.scope == NodeScope || !se.ended.Load() {
		src.failing[se.lane] = struct{}{}
	}
	if src.down {
		return
	}
	src.down = true
	src.sampler.outages.Add(1)
	attrs := []slog.Attr{slog.String("source", src.name), slog.Any("error", err)}
	if p, ok := errors.AsType[*panicError](err); ok {
		attrs = append(attrs, slog.String("stack", p.stack))
	}
	src.sampler.logger.LogAttrs(context.Background(), slog.LevelWarn, "gatherer fails", attrs...)
}

// excuse stops a step that has ended from prolonging an outage.
func (src *source) excuse(l *lane) {
	src.mu.Lock()
	defer src.mu.Unlock()
	delete(src.failing, l)
}
