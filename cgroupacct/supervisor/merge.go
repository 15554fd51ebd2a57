package supervisor

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

// byGravity has the states in rising order. A failure comes after a cancellation,
// since a manager answers the first on one node with the second on the others.
var byGravity = []jobstep.StepState{
	jobstep.StepCompleted, jobstep.StepCancelled, jobstep.StepFailed, jobstep.StepOutOfMemory,
	jobstep.StepStalled, jobstep.StepTimeout, jobstep.StepLost,
}

// Merge joins the records of one step from its nodes, which may have been read
// from JSON. No two may have a task of the same number: see [Spec.FirstTask].
//
// The state is the gravest of any node. The cause and culprit are from the first node
// to end so, by the nodes' own clocks. Host lists the nodes with commas, Stats cover
// every task, and Usage is the sum over the nodes, so a peak in it need never have
// been reached at one moment. A metric that some node lacks is named in Incomplete.
// Limits and Note are kept where every node has the same.
//
// If the task numbers from 0 have a hole, or end before [Record.TotalTasks], a node is
// missing. Incomplete then has "nodes", and the state is lost unless it is worse than completed.
func Merge(records ...Record) (Record, error) {
	if len(records) == 0 {
		return Record{}, errors.New("supervisor: merge: there are no records")
	}
	first := records[0]
	merged := first
	merged.State, merged.Cause = jobstep.StepCompleted, ""
	merged.Tasks, merged.Usage, merged.Stats, merged.Incomplete = []TaskRecord{}, jobstep.Usage{}, map[string]jobstep.Stat{}, nil
	merged.Job = mergeJobs(records)
	merged.Culprit, merged.PlannedTasks, merged.LeftoversKilled = nil, 0, 0
	var hosts, gatherers []string
	measuredOn := map[string]int{}
	for _, node := range records {
		if node.Step != first.Step {
			return Record{}, fmt.Errorf("supervisor: merge: %s has step %s, and %s has step %s", first.Host, first.Step, node.Host, node.Step)
		}
		merged.add(node)
		hosts, gatherers = append(hosts, node.Host), append(gatherers, node.Accounting)
		for m := range node.Usage.All() {
			measuredOn[m.Name]++
		}
	}
	for name, nodes := range measuredOn {
		if nodes < len(records) {
			merged.Incomplete = append(merged.Incomplete, name)
		}
	}
	merged.Host, merged.Accounting = strings.Join(hosts, ","), strings.Join(sortedSet(gatherers), ",")
	merged.Incomplete = sortedSet(merged.Incomplete)

	slices.SortFunc(merged.Tasks, func(a, b TaskRecord) int { return a.Task - b.Task })
	for i := 1; i < len(merged.Tasks); i++ {
		if task := merged.Tasks[i].Task; task == merged.Tasks[i-1].Task {
			return Record{}, fmt.Errorf("supervisor: merge: two records of step %s have a task %d; give each node its own first task", first.Step, task)
		}
	}
	merged.takeCause(records)
	merged.noteMissingNodes()
	return merged, nil
}

// takeCause blames the node that failed first, since that often brings the others down.
func (r *Record) takeCause(nodes []Record) {
	var earliest time.Time
	for _, node := range nodes {
		if node.State == jobstep.StepCompleted || node.Cause == missingNodes {
			continue
		}
		at := node.failedAt()
		isEarlier := !at.IsZero() && (earliest.IsZero() || at.Before(earliest))
		if graver := gravity(node.State) - gravity(r.State); graver > 0 || (graver == 0 && isEarlier) {
			r.State, r.Cause, r.Culprit, earliest = node.State, node.Host+": "+node.Cause, node.Culprit, at
		}
	}
}

// failedAt prefers the culprit's end, since the other tasks may have had a grace after it.
func (r Record) failedAt() time.Time {
	for _, task := range r.Tasks {
		if r.Culprit != nil && task.Task == *r.Culprit && !task.End.IsZero() {
			return task.End
		}
	}
	return r.End
}

const (
	incompleteNodes = "nodes"
	missingNodes    = "the records of some nodes are missing"
)

func (r *Record) noteMissingNodes() {
	size := r.TotalTasks
	if len(r.Tasks) > 0 {
		size = max(size, r.Tasks[len(r.Tasks)-1].Task+1)
	}
	if r.PlannedTasks >= size {
		return
	}
	r.Incomplete = sortedSet(append(r.Incomplete, incompleteNodes))
	if r.State == jobstep.StepCompleted {
		r.State, r.Cause = jobstep.StepLost, missingNodes
	}
}

func sortedSet(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func gravity(state jobstep.StepState) int {
	if i := slices.Index(byGravity, state); i >= 0 {
		return i
	}
	return slices.Index(byGravity, jobstep.StepFailed) // an attendant's own
}

func (r *Record) add(node Record) {
	// An earlier Merge may have lacked the nodes that this one has.
	node.Incomplete = slices.DeleteFunc(slices.Clone(node.Incomplete), func(name string) bool { return name == incompleteNodes })
	r.PlannedTasks += max(node.PlannedTasks, len(node.Tasks))
	r.TotalTasks = max(r.TotalTasks, node.TotalTasks)
	r.LeftoversKilled += node.LeftoversKilled
	if node.Start.Before(r.Start) {
		r.Start = node.Start
	}
	if node.End.After(r.End) {
		r.End = node.End
	}
	r.Suspended = max(r.Suspended, node.Suspended)
	if !reflect.DeepEqual(r.Limits, node.Limits) {
		r.Limits = cgroupacct.Limits{}
	}
	if !slices.Equal(r.Note, node.Note) {
		r.Note = nil
	}
	r.Tasks = append(r.Tasks, node.Tasks...)
	r.Incomplete = append(r.Incomplete, node.Incomplete...)
	for name, stat := range node.Stats {
		r.Stats[name] = r.Stats[name].Merge(stat)
	}
	for m, value := range node.Usage.All() {
		sum, _ := r.Usage.Get(m)
		if m.Name == cgroupacct.MemoryPeakIsSampled.Name { // a flag
			r.Usage.Set(m, max(sum, value))
		} else {
			r.Usage.Set(m, sum+min(value, math.MaxUint64-sum))
		}
	}
}
