package life

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"golang.org/x/sys/unix"
)

// What a record can name as incomplete, besides attendants and their sources.
const (
	IncompleteAccounting = "accounting"
	IncompleteStatus     = "status"
	IncompleteOutput     = "output"
	IncompleteState      = "state"
)

// Verdict is how a step ended.
type Verdict struct {
	State      jobstep.StepState
	Cause      string
	End        time.Time
	Incomplete []string
	// MayLackTasks means that more may have started than the keeper told of.
	MayLackTasks bool
}

func (s *Step) verdict() Verdict {
	tasks := s.StartedTasks()
	v := Verdict{End: s.endTime(), Incomplete: slices.Clone(s.Incomplete)}
	v.State, v.Cause = s.judge(tasks)
	v.MayLackTasks = !s.Step.Launched && !s.ranNothing() && len(tasks) < s.Tasks
	if v.MayLackTasks || slices.ContainsFunc(tasks, hasNoStatus) {
		v.Incomplete = append(v.Incomplete, IncompleteStatus)
	}
	if s.Step.Trouble != "" || (!s.Step.Drained && !s.ranNothing()) {
		v.Incomplete = append(v.Incomplete, IncompleteOutput)
	}
	return v
}

// ranNothing is true only where that is certain.
func (s *Step) ranNothing() bool {
	return len(s.tasks) == 0 && (s.wasNeverLaunched || s.death.LastWords == wire.NeverPlanned)
}

func hasNoStatus(task wire.TaskState) bool { return task.Exit == nil || task.Exit.Unknown != "" }

func (s *Step) endTime() time.Time {
	switch {
	case s.Step.EndedAt != 0:
		return time.Unix(0, s.Step.EndedAt).UTC()
	case s.HasRebooted:
		return s.SavedAt // when it was last seen alive
	}
	return s.readAt
}

func (s *Step) judge(tasks []wire.TaskState) (state jobstep.StepState, cause string) {
	switch {
	case !s.Step.Drained:
		return jobstep.StepLost, s.whyLost()
	case s.Step.IsStopped():
		return jobstep.StepState(s.Step.Stop.State), s.Step.Stop.Cause
	}
	failed := slices.IndexFunc(tasks, func(t wire.TaskState) bool { return hasNoStatus(t) || t.Exit.Status != 0 })
	switch {
	case failed < 0:
		return jobstep.StepCompleted, ""
	case s.oomKills > 0:
		return jobstep.StepOutOfMemory, "the kernel killed part of the step for lack of memory"
	}
	return jobstep.StepFailed, describeExit(tasks[failed])
}

func (s *Step) whyLost() string {
	switch {
	case s.ranNothing():
		return wire.NeverPlanned
	case s.HasRebooted:
		return "the node restarted"
	case s.wasSilent:
		return "the step's keeper did not answer, and was killed"
	}
	cause := "the step's keeper died"
	if s.death.Status != "" {
		cause += " (" + s.death.Status + ")"
	}
	if s.death.LastWords != "" {
		cause += ": " + s.death.LastWords
	}
	return cause
}

func describeExit(task wire.TaskState) string {
	switch {
	case hasNoStatus(task):
		return fmt.Sprintf("the status of task %d is unknown", task.Task)
	case task.Exit.Status.Signaled():
		signal := task.Exit.Status.Signal()
		return fmt.Sprintf("task %d was killed by %s", task.Task, cmp.Or(unix.SignalName(signal), fmt.Sprint("signal ", int(signal))))
	}
	return fmt.Sprintf("task %d exited with status %d", task.Task, task.Exit.Status.ExitStatus())
}
