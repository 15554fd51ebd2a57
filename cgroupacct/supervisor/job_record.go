package supervisor

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
)

// JobRecord is what a job's [Record] has in place of tasks.
type JobRecord struct {
	// Status is that of the main step, or else the highest of any step.
	Status int `json:"status"`
	// Steps are in the order of their starts. Each has had a record of its own.
	Steps []StepOutcome `json:"steps"`
	// Adopted is the part of the job's usage that adopted processes had.
	Adopted jobstep.Usage `json:"adopted,omitzero"`
}

// StepOutcome says how one step of a job ended.
type StepOutcome struct {
	Step   jobstep.StepID    `json:"id"`
	State  jobstep.StepState `json:"state"`
	Status int               `json:"status"`
}

// incompleteSteps is in the record of a job that has lost what some step left for it.
const incompleteSteps = "steps"

// endedStep is what a step leaves for its job's record, and a stored format.
type endedStep struct {
	StepOutcome
	Start      time.Time `json:"start"`
	Cause      string    `json:"cause,omitempty"`
	Incomplete []string  `json:"incomplete,omitempty"`
	// A Usage in JSON would not tell what may be added up.
	Figures []figure `json:"figures,omitempty"`
}

type figure struct {
	Name  string        `json:"name"`
	Unit  jobstep.Unit  `json:"unit"`
	Kind  jobstep.Kind  `json:"kind"`
	Scope jobstep.Scope `json:"scope"`
	Value uint64        `json:"value"`
}

func endedStepOf(r Record) endedStep {
	ended := endedStep{StepOutcome: StepOutcome{r.Step, r.State, r.Status()}, Start: r.Start, Cause: r.Cause, Incomplete: r.Incomplete}
	for m, value := range r.Usage.All() {
		// Steps that overlap would each bring the same traffic of the whole node.
		if m.Scope != jobstep.NodeScope && (m.Kind != jobstep.Gauge || m == cgroupacct.MemoryPeakIsSampled) {
			ended.Figures = append(ended.Figures, figure{m.Name, m.Unit, m.Kind, m.Scope, value})
		}
	}
	return ended
}

// completeRecord makes a job's record whole, or leaves a step's part for that.
func (e *effects) completeRecord(state life.Saved) {
	if !state.IsJob() {
		e.tellJob(endedStepOf(e.record))
		return
	}
	var steps []endedStep
	if e.dir != nil {
		lines, err := e.dir.ReadEnded()
		e.warn(err)
		steps = parseEndedSteps(lines)
	}
	job := e.step.job
	job.mu.Lock()
	defer job.mu.Unlock()
	e.record.addSteps(state, e.report.Usage, lastOfEach(append(steps, job.ended...)))
}

// tellJob comes before the step's record is saved, so no crash can come between the two.
// If the disk fails and the manager dies too, the job's keeper still has the count of steps.
func (e *effects) tellJob(ended endedStep) {
	if job, has := e.sup.Job(ended.Step.Job()); has {
		job.mu.Lock()
		job.ended = append(job.ended, ended)
		job.mu.Unlock()
	}
	if e.dir == nil {
		return
	}
	whole, _ := jobstep.NewStepID(ended.Step.Job(), jobstep.WholeJob) // the step's id is a good one
	line, err := json.Marshal(ended)
	if err == nil {
		err = e.sup.states.AppendEnded(whole, line)
	}
	_ = e.warned("note the step's end for its job", err)
}

// parseEndedSteps passes over lines that were cut short.
func parseEndedSteps(lines []byte) (steps []endedStep) {
	for line := range bytes.Lines(lines) {
		var step endedStep
		if err := json.Unmarshal(line, &step); err == nil && !step.Step.IsZero() {
			steps = append(steps, step)
		}
	}
	return steps
}

// lastOfEach drops what a manager left that died before it could save the step's record.
func lastOfEach(steps []endedStep) []endedStep {
	type run struct {
		id    jobstep.StepID
		start int64
	}
	last := map[run]endedStep{}
	for _, step := range steps {
		last[run{step.Step, step.Start.UnixNano()}] = step
	}
	return slices.SortedFunc(maps.Values(last), func(a, b endedStep) int {
		return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(a.Step.String(), b.Step.String()))
	})
}

// addSteps turns the record of a job's own step into the job's. read is from its cgroups.
func (r *Record) addSteps(state life.Saved, read jobstep.Usage, steps []endedStep) {
	r.Job = &JobRecord{Steps: []StepOutcome{}}
	for _, task := range r.Tasks {
		r.Job.Adopted = task.Usage
	}
	r.Tasks = []TaskRecord{}
	r.Incomplete = slices.DeleteFunc(r.Incomplete, concernsTasks)
	cgroupsHaveAll := state.Cgroups && !slices.Contains(r.Incomplete, life.IncompleteAccounting)
	if !state.Cgroups {
		read, r.Incomplete = jobstep.Usage{}, slices.DeleteFunc(r.Incomplete, isAccounting)
	}
	if len(steps) < state.Step.EndedSteps {
		r.Incomplete = append(r.Incomplete, incompleteSteps)
	}
	for _, step := range steps {
		r.Job.Steps = append(r.Job.Steps, step.StepOutcome)
		for _, name := range step.Incomplete {
			isMadeUpFor := isAccounting(name) && cgroupsHaveAll
			if !isMadeUpFor && !concernsTasks(name) && name != life.IncompleteState {
				r.Incomplete = append(r.Incomplete, name)
			}
		}
	}
	r.addUsage(sumOf(steps), read, cgroupsHaveAll)
	r.judgeJob(state.Job.MainStep, steps)
	r.Incomplete = sortedSet(r.Incomplete)
}

func concernsTasks(name string) bool {
	return name == life.IncompleteStatus || name == life.IncompleteOutput
}

func isAccounting(name string) bool { return name == life.IncompleteAccounting }

// sumOf adds up the steps' counters, and takes the highest of their other figures.
func sumOf(steps []endedStep) (all jobstep.Usage) {
	for _, step := range steps {
		for _, f := range step.Figures {
			m := jobstep.Metric{Name: f.Name, Unit: f.Unit, Kind: f.Kind, Scope: f.Scope}
			soFar, _ := all.Get(m)
			if m.Kind == jobstep.Counter {
				all.Set(m, soFar+f.Value)
			} else {
				all.Set(m, max(soFar, f.Value))
			}
		}
	}
	return all
}

// addUsage takes from the steps what the job's cgroups did not measure.
func (r *Record) addUsage(ofSteps, read jobstep.Usage, cgroupsHaveAll bool) {
	for m, value := range ofSteps.All() {
		own, _ := r.Usage.Get(m)
		adopted, _ := r.Job.Adopted.Get(m)
		switch _, wasRead := read.Get(m); {
		case m.Kind != jobstep.Counter:
			r.Usage.Set(m, max(own, value))
		case !wasRead:
			r.Usage.Set(m, own+value)
		case !cgroupsHaveAll || m == cgroupacct.OOMKills: // which v1 forgets with each step
			r.Usage.Set(m, max(own, value+adopted))
		}
	}
}

// judgeJob gives the job its status and, unless it was stopped or lost, its state.
func (r *Record) judgeJob(mainStep string, steps []endedStep) {
	if mainStep != "" {
		steps = slices.DeleteFunc(slices.Clone(steps), func(s endedStep) bool { return s.Step.Step() != mainStep })
	}
	isUnknown := slices.Contains(r.Incomplete, incompleteSteps) && (mainStep == "" || len(steps) == 0)
	statuses := []int{0}
	if isUnknown || (len(steps) == 0 && (mainStep != "" || r.State != jobstep.StepCompleted)) {
		statuses[0] = cgroupacct.UnknownStatus
	}
	state, cause := jobstep.StepCompleted, ""
	for _, step := range steps {
		statuses = append(statuses, step.Status)
		if gravity(step.State) > gravity(state) {
			state, cause = step.State, fmt.Sprintf("step %s: %s", step.Step.Step(), step.Cause)
		}
	}
	r.Job.Status = highestStatus(statuses...)
	switch {
	case r.State != jobstep.StepCompleted:
	case state != jobstep.StepCompleted:
		r.State, r.Cause = state, cause
	case isUnknown:
		r.State, r.Cause = jobstep.StepLost, "how its steps ended was lost with its saved state"
	case len(steps) == 0 && mainStep != "":
		r.State, r.Cause = jobstep.StepCancelled, "it was ended before its main step started"
	}
}

// markAdopted knows such tasks by their numbers, unless those were lost with the state.
func (r *Record) markAdopted(saved life.Saved) {
	for i, task := range r.Tasks {
		isPlanned := saved.FirstTask <= task.Task && task.Task-saved.FirstTask < saved.Tasks
		r.Tasks[i].Adopted = !isPlanned && saved.User.UID != life.UnknownID
	}
}

func highestStatus(statuses ...int) int {
	var report cgroupacct.Report
	for _, status := range statuses {
		report.Tasks = append(report.Tasks, cgroupacct.TaskReport{Status: status})
	}
	return report.Status()
}

// mergeJobs is the jobs' part of [Merge].
func mergeJobs(records []Record) *JobRecord {
	if slices.ContainsFunc(records, func(r Record) bool { return r.Job == nil }) {
		return nil
	}
	merged, adopted := &JobRecord{Steps: []StepOutcome{}}, Record{}
	places := map[jobstep.StepID]int{}
	for _, node := range records {
		merged.Status = highestStatus(merged.Status, node.Job.Status)
		adopted.add(Record{Usage: node.Job.Adopted})
		for _, step := range node.Job.Steps {
			i, isKnown := places[step.Step]
			if !isKnown {
				places[step.Step], merged.Steps = len(merged.Steps), append(merged.Steps, step)
				continue
			}
			known := &merged.Steps[i]
			known.Status = highestStatus(known.Status, step.Status)
			if gravity(step.State) > gravity(known.State) {
				known.State = step.State
			}
		}
	}
	merged.Adopted = adopted.Usage
	return merged
}

// describeSteps names those that did not complete, which a job's own state need not show.
func (j *JobRecord) describeSteps() string {
	const mostNamed = 10
	var others []string
	for _, step := range j.Steps {
		if step.State != jobstep.StepCompleted {
			others = append(others, fmt.Sprintf("%s (%s)", step.Step.Step(), step.State))
		}
	}
	text := fmt.Sprintf("Steps completed: %d of %d", len(j.Steps)-len(others), len(j.Steps))
	if len(others) > mostNamed {
		others = append(others[:mostNamed], "...")
	}
	if len(others) > 0 {
		text += "; not " + strings.Join(others, ", ")
	}
	return text + "."
}
