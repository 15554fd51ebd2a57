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

// source runs one gatherer for all steps, and reports its outages.
type source struct {
	*schema
	gatherer Gatherer
	interval time.Duration
	runner   *runner
	queue    *sinkQueue // nil without a sink
	logger   *slog.Logger
	nodeSlot slot // used only if the scope is the node

	workers sync.WaitGroup // the goroutines of ticks, which a tick may leave running
	outages atomic.Uint64

	mu      sync.Mutex
	failing map[*slot]struct{}
	down    bool // an outage has been reported and has not ended
}

// newSeries begins this source's record of a step.
func (src *source) newSeries(step *stepInfo, savedBaseline []byte) (*series, error) {
	se := &series{schema: src.schema, step: step, slot: &src.nodeSlot, queue: src.queue}
	se.addTrack(WholeStep)
	if src.scope != NodeScope {
		se.slot = new(slot)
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

// tick reads for the steps that are due. It drops the errors, which read has reported.
func (src *source) tick(ctx context.Context, due []*series) {
	if src.scope == NodeScope && len(due) > 0 {
		_ = src.read(ctx, due, tickReading)
		return
	}
	// One goroutine takes the steps in turn, which disturbs the jobs least. If one
	// step takes it longer than maxStepDelay, a further goroutine takes the rest.
	var taken atomic.Int64
	for taken.Load() < int64(len(due)) {
		done := make(chan struct{})
		src.workers.Go(func() {
			defer close(done)
			for n := taken.Add(1); n <= int64(len(due)); n = taken.Add(1) {
				se := due[n-1]
				stillInLastTick := se.inTick.Swap(true)
				if !stillInLastTick {
					_ = src.read(ctx, due[n-1:n], tickReading)
					se.inTick.Store(false)
				}
			}
		})
		waitWhileRising(done, &taken)
	}
}

// waitWhileRising returns when done is closed, or count has stood for maxStepDelay.
func waitWhileRising(done <-chan struct{}, count *atomic.Int64) {
	for seen := int64(-1); seen != count.Load(); {
		seen = count.Load()
		select {
		case <-done:
			return
		case <-time.After(maxStepDelay):
		}
	}
}

// read takes one reading for series that share a slot, and reports its outcome.
func (src *source) read(ctx context.Context, group []*series, why occasion) error {
	err := src.runner.run(ctx, group[0].slot, func(ctx context.Context) error {
		if src.scope == NodeScope {
			return src.readNode(ctx, group, why)
		}
		return src.readTasks(ctx, group[0], why)
	})
	if src.runner.interrupted(ctx) != nil {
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

func (src *source) gather(ctx context.Context, s *slot, target Target) error {
	s.usage.Reset()
	s.setCallBegan(time.Now())
	return catchPanic(func() error { return src.gatherer.Gather(ctx, target, &s.usage) })
}

func (src *source) readNode(ctx context.Context, group []*series, why occasion) error {
	err := src.gather(ctx, &src.nodeSlot, Target{})
	_, panicked := errors.AsType[*panicError](err)
	cancelled := err != nil && ctx.Err() != nil
	if panicked || cancelled {
		return err // there is no reading for the baselines to take in
	}
	var totals Usage
	for _, se := range group {
		if se.wants(why) {
			totals.Reset()
			se.advance(src.nodeSlot.usage, &totals, why)
			se.endReading()
		}
	}
	return err
}

// readTasks reads a step as a whole and then each task. One that fails spoils
// no other, and one that uses up the time comes last in the next reading.
func (src *source) readTasks(ctx context.Context, se *series, why occasion) error {
	defer se.endReading()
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
		err := src.gather(ctx, se.slot, Target{se.step.id, t.task})
		started := se.record(t, se.slot.usage, why, false)
		yetToStart := !started && errors.Is(err, fs.ErrNotExist)
		if err == nil || yetToStart {
			continue
		}
		failures++
		if first == nil && t.task == WholeStep {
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
		delete(src.failing, se.slot)
		if src.down && len(src.failing) == 0 {
			src.down = false
			src.logger.Info("gatherer works again", "source", src.name)
		}
		return
	}
	if src.scope == NodeScope || !se.ended.Load() {
		src.failing[se.slot] = struct{}{}
	}
	if src.down {
		return
	}
	src.down = true
	src.outages.Add(1)
	attrs := []slog.Attr{slog.String("source", src.name), slog.Any("error", err)}
	if p, ok := errors.AsType[*panicError](err); ok {
		attrs = append(attrs, slog.String("stack", p.stack))
	}
	src.logger.LogAttrs(context.Background(), slog.LevelWarn, "gatherer fails", attrs...)
}

// endSeries stops a step's readings, and keeps it from prolonging an outage.
func (src *source) endSeries(se *series) {
	se.ended.Store(true)
	if src.scope == NodeScope {
		return
	}
	src.mu.Lock()
	defer src.mu.Unlock()
	delete(src.failing, se.slot)
}
