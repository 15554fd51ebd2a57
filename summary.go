package jobstep

import (
	"time"
)

// Summary is what a [Sampler] has measured for one step.
type Summary struct {
	Step  StepID    `json:"step"`
	Start time.Time `json:"start"`
	End   time.Time `json:"end,omitzero"` // zero while the step runs

	// Usage holds the last value of each metric for the step as a whole. That
	// of a node-scope counter is the node's total since the step began.
	Usage Usage `json:"usage"`
	// Tasks holds the last values of each task, in order of task number.
	Tasks []TaskUsage `json:"tasks"`
	// Stats holds the statistics of each measured metric, by its name.
	Stats map[string]Stat `json:"stats"`

	// Incomplete lists the Name of each source whose counters may be too low,
	// because its baseline or its latest reading failed, or the node's counters
	// were reset or went away.
	Incomplete []string `json:"incomplete,omitempty"`
}

// TaskUsage is the usage of one task.
type TaskUsage struct {
	Task  int   `json:"task"`
	Usage Usage `json:"usage"`
}

// Stat sums up one metric as sacct does (MaxRSS, MaxRSSTask, AveRSS): each task
// that was measured contributes its highest reading. A metric that was measured
// only for the whole step or node has one contribution, that of [WholeStep].
type Stat struct {
	Max     uint64 `json:"max"`
	MaxTask int    `json:"max_task"` // the lowest-numbered task that had Max
	Min     uint64 `json:"min"`
	MinTask int    `json:"min_task"`
	Average uint64 `json:"average"` // rounded down
	Total   uint64 `json:"total"`   // stops at the largest uint64
	Count   int    `json:"count"`   // of contributions
}

// widen takes in other's extremes. Of two tasks that tie, the lower is named.
func (s *Stat) widen(other Stat) {
	winsMaxTie := other.Max == s.Max && other.MaxTask < s.MaxTask
	if s.Count == 0 || other.Max > s.Max || winsMaxTie {
		s.Max, s.MaxTask = other.Max, other.MaxTask
	}
	winsMinTie := other.Min == s.Min && other.MinTask < s.MinTask
	if s.Count == 0 || other.Min < s.Min || winsMinTie {
		s.Min, s.MinTask = other.Min, other.MinTask
	}
}
