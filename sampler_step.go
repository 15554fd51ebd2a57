package jobstep

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// sampledStep is a step that a Sampler knows.
type sampledStep struct {
	*stepInfo
	series []*series // one for each of the Sampler's sources, then retired ones

	saving sync.Mutex // keeps checkpoints in their order

	mu    sync.Mutex
	tasks map[int]struct{}
}

func newSampledStep(id StepID, start time.Time) *sampledStep {
	return &sampledStep{stepInfo: &stepInfo{id: id, start: start}, tasks: map[int]struct{}{}}
}

func (st *sampledStep) addTask(task int) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if _, known := st.tasks[task]; known {
		return
	}
	st.tasks[task] = struct{}{}
	for _, se := range st.series {
		if se.scope == TaskScope {
			se.addTrack(task)
		}
	}
}

func (st *sampledStep) taskNumbers() []int {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.Sorted(maps.Keys(st.tasks))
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
