package jobstep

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
	// The source is then listed in [Summary.Incomplete].
	Advance(usage *Usage) (exact bool)

	// State returns what NewBaseline needs to carry on from here.
	State() ([]byte, error)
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
