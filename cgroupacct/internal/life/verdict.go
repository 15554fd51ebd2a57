package life

import (
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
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
	if v.MayLackTasks || slices.ContainsFunc(tasks, func(t wire.TaskState) bool { return !t.HasStatus() }) {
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

func (s *Step) endTime() time.Time {
	switch {
	case s.Step.EndedAt != 0:
		return time.Unix(0, s.Step.EndedAt).UTC()
	case s.HasRebooted:
		return s.SavedAt // when it was last seen alive
	}
	return s.readAt
}

// judge gives completed only if nothing is known to have gone wrong.
func (s *Step) judge(tasks []wire.TaskState) (state jobstep.StepState, cause string) {
	stopped := jobstep.StepState(s.Step.Stop.State)
	failed := slices.IndexFunc(tasks, wire.TaskState.HasFailed)
	switch {
	case !s.Step.Drained:
		return jobstep.StepLost, s.whyLost()
	case s.oomKills > 0 && stopped == jobstep.StepFailed:
		return jobstep.StepOutOfMemory, wire.OutOfMemory + ": " + s.Step.Stop.Cause
	case stopped != "":
		return stopped, s.Step.Stop.Cause
	case s.oomKills > 0:
		return jobstep.StepOutOfMemory, wire.OutOfMemory
	case s.Step.Trouble != "":
		return jobstep.StepFailed, s.Step.Trouble
	case failed >= 0:
		return jobstep.StepFailed, tasks[failed].DescribeExit()
	}
	return jobstep.StepCompleted, ""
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
