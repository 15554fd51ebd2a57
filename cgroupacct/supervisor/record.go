package supervisor

import (
	"maps"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
)

// Record is all that is known of a step that has ended. Its JSON form is stable,
// and has every field of a [cgroupacct.Report].
type Record struct {
	Step  jobstep.StepID    `json:"id"`
	State jobstep.StepState `json:"state"`
	// Cause says in words why the state is not [jobstep.StepCompleted].
	Cause string `json:"cause,omitempty"`

	// Culprit is the task whose failure ended the step, if one did.
	Culprit *int `json:"culprit,omitempty"`

	UID  uint32 `json:"uid"`
	GID  uint32 `json:"gid"`
	Host string `json:"host"`

	// Limits are those that were enforced at the end.
	Limits    cgroupacct.Limits `json:"limits,omitzero"`
	TimeLimit time.Duration     `json:"time_limit_nanoseconds,omitempty"`

	Start     time.Time     `json:"start"`
	End       time.Time     `json:"end"`
	Suspended time.Duration `json:"suspended_nanoseconds,omitempty"`

	// Stats has sacct's statistics by metric name, if a [jobstep.Sampler] attended.
	Stats map[string]jobstep.Stat `json:"stats,omitempty"`

	// Accounting names the gatherer, such as "jobacct_gather/cgroup".
	Accounting string `json:"accounting"`
	// Tasks has each task that was started, in order.
	Tasks []TaskRecord `json:"tasks"`
	// PlannedTasks is how many were to start, and TotalTasks is [Spec.TotalTasks].
	PlannedTasks int `json:"planned_tasks,omitempty"`
	TotalTasks   int `json:"total_tasks,omitempty"`
	// LeftoversKilled counts the processes that outlived the tasks, and then their
	// [Spec.Linger] or the grace.
	LeftoversKilled int `json:"leftovers_killed,omitempty"`
	// Usage is the step's as a whole, with what its attendants measured.
	Usage jobstep.Usage `json:"usage"`

	// Job is nil but for a job, which has no Tasks, and whose Usage is that of all its steps.
	Job *JobRecord `json:"job,omitempty"`

	// Incomplete names what may be too low or missing: an attendant or a source of
	// the sampler, "accounting" for the tasks' usage, "status", "output", "state" where
	// the step's user, start and limits were lost, "steps" for a job, or "nodes" after a [Merge].
	Incomplete []string `json:"incomplete,omitempty"`
	// Note is the step's [Spec.Note].
	Note []byte `json:"note,omitempty"`
}

// TaskRecord is one task's part of a [Record].
type TaskRecord struct {
	Task int `json:"task"`
	// Status is as a shell has it, 128 + signal for a task that was killed, or
	// [cgroupacct.UnknownStatus].
	Status int `json:"status"`
	// Adopted marks a task that the manager attached through [Step.Accounting]. Only its
	// own parent learns its status.
	Adopted bool `json:"adopted,omitempty"`
	// Signal is the signal that killed the task, or 0 if it exited by itself.
	Signal int `json:"signal,omitempty"`
	// End is when its first process exited, or zero if that is not known.
	End time.Time `json:"end,omitzero"`
	// Suspended is for how long the step had been suspended by then.
	Suspended time.Duration `json:"suspended_nanoseconds,omitempty"`
	Usage     jobstep.Usage `json:"usage"`
}

// Status returns that of the [Record.Culprit], or else the highest of any task, as
// [cgroupacct.Report.Status] does. It is 0 only for a step that completed: any other
// whose tasks all exited with 0 has 1.
func (r Record) Status() int {
	var statuses []int
	if r.Job != nil {
		statuses = append(statuses, r.Job.Status)
	}
	for _, task := range r.Tasks {
		if !task.Adopted && (r.Culprit == nil || *r.Culprit == task.Task) {
			statuses = append(statuses, task.Status)
		}
	}
	if status := highestStatus(statuses...); status != 0 || r.State == jobstep.StepCompleted {
		return status
	}
	return 1
}

// Elapsed returns the time from the step's start to its end, less that suspended.
func (r Record) Elapsed() time.Duration { return r.elapsedAt(r.End, r.Suspended) }

func (r Record) elapsedAt(end time.Time, suspended time.Duration) time.Duration {
	return max(end.Sub(r.Start)-suspended, 0)
}

func taskRecord(task wire.TaskState) TaskRecord {
	record := TaskRecord{Task: task.Task, Status: cgroupacct.UnknownStatus, Suspended: task.SuspendedFor}
	if task.EndedAt != 0 {
		record.End = time.Unix(0, task.EndedAt).UTC()
	}
	switch exit := task.Exit; {
	case exit == nil || exit.Unknown != "":
	case exit.Status.Signaled():
		record.Signal = int(exit.Status.Signal())
		record.Status = 128 + record.Signal
	default:
		record.Status = exit.Status.ExitStatus()
	}
	return record
}

func makeRecord(saved life.Saved, verdict life.Verdict, host string, report cgroupacct.Report, summaries []jobstep.Summary) Record {
	record := Record{
		Step: saved.ID, State: verdict.State, Cause: verdict.Cause, UID: saved.User.UID, GID: saved.User.GID, Host: host, Note: saved.Note,
		Limits: saved.Limits, TimeLimit: saved.WallTime(), Start: saved.Start, End: verdict.End,
		Suspended: saved.Step.SuspendedUntil(verdict.End.UnixNano()), Accounting: report.Accounting, Incomplete: verdict.Incomplete,
		Culprit: saved.Step.Culprit, PlannedTasks: saved.Tasks, TotalTasks: saved.TotalTasks, LeftoversKilled: saved.Step.Leftovers,
	}
	// Every task gets its cgroups before the launch, and a takeover finds them all.
	if !verdict.MayLackTasks {
		report.Tasks = slices.DeleteFunc(report.Tasks, func(task cgroupacct.TaskReport) bool {
			_, hasStarted := slices.BinarySearchFunc(saved.TaskStates, task.Task, func(t wire.TaskState, number int) int { return t.Task - number })
			return !hasStarted && saved.FirstTask <= task.Task && task.Task-saved.FirstTask < saved.Tasks
		})
	}
	record.addTasks(saved.TaskStates, report, summaries)
	record.markAdopted(saved)
	if slices.ContainsFunc(record.Tasks, func(t TaskRecord) bool { return t.Status == cgroupacct.UnknownStatus && !t.Adopted }) {
		record.Incomplete = append(record.Incomplete, life.IncompleteStatus)
	}
	record.Incomplete = sortedSet(record.Incomplete)
	return record
}

// addTasks lets the last reading of the cgroups win over an attendant's copy of it.
func (r *Record) addTasks(started []wire.TaskState, report cgroupacct.Report, summaries []jobstep.Summary) {
	tasks := map[int]*TaskRecord{}
	for _, task := range report.Tasks { // a keeper that died may have started more than it told of
		tasks[task.Task] = &TaskRecord{Task: task.Task, Status: cgroupacct.UnknownStatus}
	}
	for _, task := range started {
		tasks[task.Task] = new(taskRecord(task))
	}
	for _, summary := range summaries {
		r.Usage.Merge(summary.Usage)
		r.Incomplete = append(r.Incomplete, summary.Incomplete...)
		if r.Stats == nil && len(summary.Stats) > 0 {
			r.Stats = map[string]jobstep.Stat{}
		}
		maps.Copy(r.Stats, summary.Stats)
		for _, task := range summary.Tasks {
			if tasks[task.Task] != nil {
				tasks[task.Task].Usage.Merge(task.Usage)
			}
		}
	}
	mergeLastReading(&r.Usage, report.Usage)
	for _, task := range report.Tasks {
		mergeLastReading(&tasks[task.Task].Usage, task.Usage)
	}
	r.Tasks = make([]TaskRecord, 0, len(tasks))
	for _, number := range slices.Sorted(maps.Keys(tasks)) {
		r.Tasks = append(r.Tasks, *tasks[number])
	}
}

// mergeLastReading keeps the higher peak. The accounting's copy of a sampled one is saved
// less often than a sampler's, so it can fall back when the manager dies.
func mergeLastReading(usage *jobstep.Usage, last jobstep.Usage) {
	earlierPeak, _ := usage.Get(cgroupacct.MemoryPeak)
	usage.Merge(last)
	if peak, _ := last.Get(cgroupacct.MemoryPeak); earlierPeak > peak {
		usage.Set(cgroupacct.MemoryPeak, earlierPeak)
	}
}
