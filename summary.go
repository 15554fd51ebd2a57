package jobstep

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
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

// statOf sums up the metric at index i. ok is false if no track has it.
func statOf(tracks []*track, i int) (stat Stat, ok bool) {
	var overflow uint64
	for _, t := range tracks {
		c := t.cells[i]
		if !c.measured {
			continue
		}
		if stat.Count == 0 || c.high > stat.Max || c.high == stat.Max && t.task < stat.MaxTask {
			stat.Max, stat.MaxTask = c.high, t.task
		}
		if stat.Count == 0 || c.high < stat.Min || c.high == stat.Min && t.task < stat.MinTask {
			stat.Min, stat.MinTask = c.high, t.task
		}
		var carry uint64
		stat.Total, carry = bits.Add64(stat.Total, c.high, 0)
		overflow += carry
		stat.Count++
	}
	if stat.Count == 0 {
		return Stat{}, false
	}
	stat.Average, _ = bits.Div64(overflow, stat.Total, uint64(stat.Count))
	if overflow > 0 {
		stat.Total = math.MaxUint64
	}
	return stat, true
}

func (st *sampledStep) summary() Summary {
	summary := Summary{Step: st.id, Start: st.start.UTC(), Tasks: []TaskUsage{}, Stats: map[string]Stat{}}
	byTask := map[int]*Usage{WholeStep: &summary.Usage}
	for _, task := range st.taskNumbers() {
		byTask[task] = &Usage{}
	}
	for _, se := range st.series {
		se.summarize(&summary, byTask)
	}
	for task, usage := range byTask {
		if task != WholeStep {
			summary.Tasks = append(summary.Tasks, TaskUsage{task, *usage})
		}
	}
	slices.SortFunc(summary.Tasks, func(a, b TaskUsage) int { return cmp.Compare(a.Task, b.Task) })
	return summary
}

func (se *series) summarize(summary *Summary, byTask map[int]*Usage) {
	se.mu.Lock()
	defer se.mu.Unlock()
	for _, t := range se.tracks {
		if usage := byTask[t.task]; usage != nil { // nil for a task added just now
			usage.Merge(t.usage(se.source.metrics, func(c cell) uint64 { return c.last }))
		}
	}
	for i, m := range se.source.metrics {
		stat, ok := statOf(se.tracks[1:], i)
		if !ok {
			stat, ok = statOf(se.tracks[:1], i)
		}
		if ok {
			summary.Stats[m.Name] = stat
		}
	}
	if (se.lossy || se.stale) && !slices.Contains(summary.Incomplete, se.source.name) {
		summary.Incomplete = append(summary.Incomplete, se.source.name)
	}
}
