package filemon

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jobstep/jobstep"
)

// Counter is a number that grows while a job is alive, such as its CPU time or
// the kernels that its GPU has run. It is all that a sensor of your own needs to
// supply: see [Request.Counters].
type Counter struct {
	// Name stands for the counter in alerts.
	Name string
	// Read returns the present value. A watch makes one call at a time, and ends
	// ctx after [Request.Timeout] or when it is stopped. A call that fails or
	// blocks is never the job's fault: it leads to [NotAnswering].
	Read func(ctx context.Context) (uint64, error)
	// MinGrowth is the least growth from one check to the next that is life;
	// 0 means 1. A fall is always life, as the counter has started again.
	MinGrowth uint64
}

// StepCounter is one of a step's metrics as a sign of life, such as
// cgroupacct.CPUUser from a cgroupacct.Node.
func StepCounter(accounting jobstep.Gatherer, step jobstep.StepID, metric jobstep.Metric) Counter {
	return Counter{Name: metric.Name, Read: func(ctx context.Context) (uint64, error) {
		var usage jobstep.Usage
		err := accounting.Gather(ctx, jobstep.Target{Step: step, Task: jobstep.WholeStep}, &usage)
		value, measured := usage.Get(metric)
		switch {
		case measured:
			return value, nil // any error is about another metric
		case err != nil:
			return 0, err
		}
		return 0, errors.New("it was not measured")
	}}
}

// A counterState belongs to the goroutine that reads it, but for its Counter,
// which never changes.
type counterState struct {
	Counter
	last uint64
	seen bool
}

// grew reads the counter, and reports whether it shows life.
func (c *counterState) grew(ctx context.Context) (bool, error) {
	value, err := c.Read(ctx)
	if err != nil {
		return false, fmt.Errorf("read counter %s: %w", c.Name, err)
	}
	isBaseline := !c.seen || value < c.last
	growth := value - c.last
	c.last, c.seen = value, true
	return isBaseline || growth >= max(c.MinGrowth, 1), nil
}

func (w *watch) hasCounters() bool { return w.rare != nil && len(w.rare.counters) > 0 }

func (w *watch) counterNames() string {
	if !w.hasCounters() {
		return ""
	}
	names := make([]string, len(w.rare.counters))
	for i := range names {
		names[i] = w.rare.counters[i].Name
	}
	return strings.Join(names, ", ")
}

// readCounters is the second half of a check. It adds to result on a goroutine
// of its own, since the user's code may block.
func (e *engine) readCounters(w *watch, result checkResult, began moment) {
	ctx, cancel := context.WithTimeout(context.Background(), w.timeout)
	w.stage, w.rare.cancelRead = running, cancel
	counters, threads, needsThreads := w.rare.counters, w.rare.threads, w.needsThreads(&result)
	go func() {
		defer cancel()
		for i := range counters {
			grew, err := counters[i].grew(ctx)
			result.counterGrew = result.counterGrew || grew
			result.counterErr = errors.Join(result.counterErr, err)
		}
		if needsThreads && !result.counterGrew {
			threads.look(ctx, &result)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		w.stage, w.rare.cancelRead = idle, nil
		if w.phase == active {
			e.conclude(w, &result, began, e.clock.now())
		}
	}()
}

// counterSensor alerts when counters stop growing. It takes requests that have
// Counters and no other sign of life.
type counterSensor struct{ engine }

// newCounterSensor returns a running sensor, which the caller closes.
func newCounterSensor(cfg Config) (*counterSensor, error) {
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	s := &counterSensor{}
	s.init(cfg, s)
	return s, nil
}

// Start begins a watch. A bad request's error matches [ErrInvalid],
// [ErrDuplicate] or [ErrLimit].
func (s *counterSensor) Start(req Request) error { return s.startWatch(req) }

func (s *counterSensor) accept(req Request) (*watch, error) {
	if !req.hasOnlyCounters() {
		return nil, req.refuse(invalid("the counter sensor needs Counters, and none of Path, Signs and Heartbeat"))
	}
	return s.add(&req)
}

func (s *counterSensor) check(w *watch, now moment) { s.finish(w, &checkResult{}, now, now) }
