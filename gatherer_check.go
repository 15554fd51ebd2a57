package jobstep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"
)

// CheckConfig says what [CheckGatherer] asks for and expects.
type CheckConfig struct {
	// Target is a task or step that the gatherer can measure. Leave it zero for
	// a node-scope gatherer.
	Target Target
	// Want holds values that every reading of Target must have. Give it for a
	// fake tree that does not change: it catches readings that pile up.
	Want Usage
}

// CheckGatherer tests that g keeps the contract of [Gatherer], and that of
// [Baseliner] if it is one, and returns an error that lists each breach. It is
// for an author's unit tests, which should run with the race detector:
//
//	if err := jobstep.CheckGatherer(t.Context(), g, jobstep.CheckConfig{}); err != nil {
//		t.Fatal(err)
//	}
//
// It gives up on a gatherer that hangs when ctx ends, or after a minute.
func CheckGatherer(ctx context.Context, g Gatherer, cfg CheckConfig) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	c := &gathererCheck{gatherer: g, cfg: cfg}
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.guard(func() { c.run(ctx) })
	}()
	select {
	case <-done:
	case <-ctx.Done():
		c.failf("it hangs: %w", ctx.Err())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.breaches) > 0 {
		return fmt.Errorf("jobstep: gatherer %T breaks the contract:\n%w", g, errors.Join(c.breaches...))
	}
	return nil
}

type gathererCheck struct {
	gatherer Gatherer
	cfg      CheckConfig
	metrics  []Metric

	mu       sync.Mutex
	breaches []error
}

func (c *gathererCheck) failf(format string, args ...any) {
	breach := fmt.Errorf(format, args...)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.ContainsFunc(c.breaches, func(err error) bool { return err.Error() == breach.Error() }) {
		c.breaches = append(c.breaches, breach)
	}
}

func (c *gathererCheck) guard(check func()) {
	if err := catchPanic(func() error { check(); return nil }); err != nil {
		c.failf("%w", err)
	}
}

func (c *gathererCheck) run(ctx context.Context) {
	c.metrics = slices.Clone(c.gatherer.Metrics())
	if len(c.metrics) == 0 {
		c.failf("Metrics lists nothing")
		return
	}
	if err := checkMetrics(c.metrics); err != nil {
		c.failf("%w", err)
		return
	}
	target, scope := c.cfg.Target, c.metrics[0].Scope
	if !suitsScope(target, scope) {
		c.failf("CheckConfig.Target is %s, which does not suit a gatherer of %s scope", describeTarget(target), scope)
		return
	}

	c.checkReadings(ctx, target, c.cfg.Want)
	if scope == TaskScope {
		c.checkReadings(ctx, Target{target.Step, WholeStep}, Usage{})
	}
	c.checkUsageIsBorrowed(ctx)
	if scope != NodeScope {
		c.checkUnknownStep(ctx)
	} else if baseliner, ok := c.gatherer.(Baseliner); ok {
		c.checkBaseline(ctx, baseliner)
	}

	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	_ = c.gatherer.Gather(cancelled, target, &Usage{}) // either outcome will do, if it returns

	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() { c.guard(func() { c.checkReadings(ctx, target, c.cfg.Want) }) })
	}
	readers.Wait()
	if !slices.Equal(c.metrics, c.gatherer.Metrics()) {
		c.failf("Metrics changed between calls")
	}
}

func describeTarget(target Target) string {
	switch {
	case target == Target{}:
		return "the node"
	case target.Task == WholeStep:
		return fmt.Sprintf("step %q", target.Step)
	}
	return fmt.Sprintf("task %d of step %q", target.Task, target.Step)
}

func (c *gathererCheck) gather(ctx context.Context, target Target, usage *Usage) {
	if err := c.gatherer.Gather(ctx, target, usage); err != nil {
		c.failf("Gather failed: %w", err)
	}
}

func (c *gathererCheck) checkReadings(ctx context.Context, target Target, want Usage) {
	var previous Usage
	for range 8 {
		var usage Usage
		c.gather(ctx, target, &usage)
		if usage.Len() == 0 {
			c.failf("Gather measured nothing for %s", describeTarget(target))
		}
		for m, value := range usage.All() {
			if !slices.Contains(c.metrics, m) {
				c.failf("Gather set %+v, which Metrics does not list", m)
			}
			if before, _ := previous.Get(m); m.Kind != Gauge && value < before {
				c.failf("%s %s fell: report running totals, not changes", m.Kind, m.Name)
				return
			}
		}
		for m, wanted := range want.All() {
			if value, ok := usage.Get(m); !ok || value != wanted {
				c.failf("want %s=%d in every reading, got {%v}", m.Name, wanted, usage)
				return
			}
		}
		previous = usage.Clone()
	}
}

// checkUsageIsBorrowed checks that Gather neither resets, adds to nor keeps the
// Usage that it is given.
func (c *gathererCheck) checkUsageIsBorrowed(ctx context.Context) {
	const marker = 1<<64 - 1<<40 // above any real value, with room to add to
	foreign := Metric{"check_foreign_count", Count, Counter, c.metrics[0].Scope}
	var fresh, used Usage
	c.gather(ctx, c.cfg.Target, &fresh)
	used.Set(foreign, marker)
	for m := range fresh.All() {
		used.Set(m, marker)
	}
	c.gather(ctx, c.cfg.Target, &used)
	if value, _ := used.Get(foreign); value != marker {
		c.failf("Gather removed or changed another gatherer's value: do not reset or replace usage")
	}
	for m := range fresh.All() {
		if value, _ := used.Get(m); value >= marker {
			c.failf("Gather did not replace the value of %s that usage held", m.Name)
		}
		fresh.Set(m, marker)
	}
	c.gather(ctx, c.cfg.Target, &Usage{})
	for _, value := range fresh.All() {
		if value != marker {
			c.failf("Gather changed the usage of an earlier call: do not keep it")
		}
	}
}

func (c *gathererCheck) checkUnknownStep(ctx context.Context) {
	var usage Usage
	err := c.gatherer.Gather(ctx, Target{MustStepID("no-such-job.0"), c.cfg.Target.Task}, &usage)
	if !errors.Is(err, fs.ErrNotExist) {
		c.failf("Gather of an unknown step must give an error that matches fs.ErrNotExist")
	}
	if usage.Len() > 0 {
		c.failf("Gather of an unknown step set {%v}: unmeasured is not zero", usage)
	}
}

func (c *gathererCheck) checkBaseline(ctx context.Context, baseliner Baseliner) {
	var state []byte
	for _, stage := range []string{"new", "restored"} {
		baseline, err := baseliner.NewBaseline(state)
		if err != nil {
			c.failf("NewBaseline of a %s step failed: %w", stage, err)
			return
		}
		var totals Usage
		c.gather(ctx, Target{}, &Usage{})
		if exact := baseline.Advance(&totals); !exact && state == nil {
			c.failf("a new Baseline is not exact although nothing has happened")
		}
		for m, value := range totals.All() {
			_, steady := c.cfg.Want.Get(m)
			mustBeZero := m.Kind == Counter && (state == nil || steady)
			if mustBeZero && value != 0 {
				c.failf("a %s Baseline gave %s=%d although nothing has happened", stage, m.Name, value)
			}
		}
		state, err = baseline.State()
		if err != nil || len(state) == 0 {
			c.failf("Baseline.State failed: %w", cmp.Or(err, errors.New("the state is empty")))
			return
		}
	}
}

// suitsScope reports whether a gatherer of that scope is ever asked about target.
func suitsScope(target Target, scope Scope) bool {
	switch scope {
	case NodeScope:
		return target == Target{}
	case StepScope:
		return !target.Step.IsZero() && target.Task == WholeStep
	default:
		return !target.Step.IsZero()
	}
}
