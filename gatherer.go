package jobstep

import "context"

// WholeStep stands in place of a task number for the step as a whole.
const WholeStep = -1

// Target is what a [Gatherer] is asked to measure: one task, a whole step
// (Task is [WholeStep]), or the node (the zero Target).
type Target struct {
	Step StepID
	Task int
}

// Gatherer measures a fixed set of metrics, which all have one [Scope].
//
// A node-scope gatherer is asked about the zero Target, a step-scope one about
// whole steps, and a task-scope one about single tasks and whole steps.
//
// Counters are cumulative and never fall: those of a task or step count from
// its start, and those of the node from any moment, since each consumer keeps a
// baseline of its own. So one reading never changes what the next one returns.
//
// A Gatherer must be safe for concurrent use. One that holds resources also
// implements [io.Closer], which whoever opened it calls.
type Gatherer interface {
	// Metrics lists everything that Gather may set. It never changes.
	Metrics() []Metric

	// Gather sets in usage what it could measure and leaves the rest unset,
	// never zero. It neither resets nor keeps usage. When it returns an error,
	// the values that it did set still hold.
	Gather(ctx context.Context, target Target, usage *Usage) error
}

// Baseliner is an optional interface for a node-scope [Gatherer] whose counters
// take more than a subtraction to turn into a step's totals, such as those of
// file systems that are reset or mounted meanwhile. It also lets a step count
// what happened while its manager was down.
type Baseliner interface {
	// NewBaseline returns a Baseline for one step, without reading anything.
	// state is nil for a new step, or else what [Baseline.State] returned,
	// perhaps in an earlier process.
	NewBaseline(state []byte) (Baseline, error)
}

// Baseline is one step's view of a node-scope gatherer. Its methods must not
// block, and must be safe for concurrent use.
type Baseline interface {
	// Advance takes in the gatherer's most recent Gather, failed or not, and
	// sets in usage what is known, with counters counted from the first Advance.
	// It is not called for a Gather that panicked or was cancelled.
	//
	// exact is false if some growth has been missed for good, as in a reset.
	// The source is then listed in [Summary.Incomplete]. See also [RecoveringBaseline].
	Advance(usage *Usage) (exact bool)

	// State returns what NewBaseline needs to carry on from here.
	State() ([]byte, error)
}

// RecoveringBaseline is a [Baseline] whose totals can become exact again, as when
// a few lost bytes cease to be a real share of them.
type RecoveringBaseline interface {
	Baseline
	// MayRecover is asked after Advance. While it is true, only the latest Advance
	// decides whether the source is listed in [Summary.Incomplete].
	MayRecover() bool
}
