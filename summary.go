package jobstep

import (
	"math"
	"math/bits"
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
	// were reset or went away. After a takeover without saved state, all are.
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
// A task that ended before its memory was first read contributes no level of zero.
type Stat struct {
	Max     uint64 `json:"max"`
	MaxTask int    `json:"max_task"` // the lowest-numbered task that had Max
	Min     uint64 `json:"min"`
	MinTask int    `json:"min_task"`
	Average uint64 `json:"average"` // rounded down
	Total   uint64 `json:"total"`   // stops at the largest uint64
	Count   int    `json:"count"`   // of contributions

	// OverTime is a gauge's mean level. It is zero for other kinds of metric, and
	// until a task has been read twice.
	OverTime TimeAverage `json:"over_time,omitzero"`
}

// TimeAverage is the mean level of a gauge in one task, over all tasks and over
// the time between each one's first and last readings. Those of memory count only
// while the task runs. The level is taken to change evenly from one to the next.
type TimeAverage struct {
	Average uint64 `json:"average"` // rounded to the nearest
	// Seconds is the time that the average covers, added up over the tasks.
	Seconds float64 `json:"seconds"`
}

// timeAverage divides the integral of a level by its length.
func timeAverage(area, seconds float64) TimeAverage {
	if seconds <= 0 {
		return TimeAverage{}
	}
	average := math.Round(area / seconds)
	if average >= math.MaxUint64 {
		return TimeAverage{math.MaxUint64, seconds}
	}
	return TimeAverage{uint64(average), seconds}
}

func (a TimeAverage) area() float64 { return float64(a.Average) * a.Seconds }

// Merge returns the statistics of the tasks of both s and other, such as those of
// one step on two nodes. The zero Stat has no tasks.
func (s Stat) Merge(other Stat) Stat {
	if other.Count <= 0 {
		return s
	}
	if s.Count <= 0 {
		return other
	}
	high, low := s.sum()
	otherHigh, otherLow := other.sum()
	low, carry := bits.Add64(low, otherLow, 0)
	s.widen(other)
	s.Count += other.Count
	s.setSum(high+otherHigh+carry, low)
	s.OverTime = timeAverage(s.OverTime.area()+other.OverTime.area(), s.OverTime.Seconds+other.OverTime.Seconds)
	return s
}

// sum returns the total in 128 bits, from the average where Total has stopped.
func (s Stat) sum() (high, low uint64) {
	if s.Total < math.MaxUint64 {
		return 0, s.Total
	}
	high, low = bits.Mul64(s.Average, uint64(s.Count))
	if high == 0 {
		return 0, s.Total
	}
	return high, low
}

// setSum sets Total and Average from the 128-bit sum of Count contributions.
func (s *Stat) setSum(high, low uint64) {
	s.Average, _ = bits.Div64(high, low, uint64(s.Count))
	s.Total = low
	if high > 0 {
		s.Total = math.MaxUint64
	}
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
