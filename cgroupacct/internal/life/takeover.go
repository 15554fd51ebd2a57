package life

import (
	"errors"
	"maps"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
)

var (
	// ErrNothingLeft ends the takeover of a step that was being made or removed.
	ErrNothingLeft = errors.New("the step had no state and no keeper")

	errRecordGone = errors.New("its record cannot be read; an earlier manager may have stored it, so no other is made")
)

// UnknownID is the user and group of a step whose state was lost. Linux gives it to nobody.
const UnknownID = 1<<32 - 1

func (s *Step) found(e Found) {
	s.course, s.todo, s.disk, s.IsRecovered, s.HasRebooted = courseTakingOver, takingOver, e.Disk, true, e.HasRebooted
	for _, task := range s.TaskStates {
		s.heardOfTask(task)
	}
	s.TaskStates = nil
}

// connected chooses between the disk's state and the keeper's copy of it.
func (s *Step) connected(d Done) {
	hasState := s.IsWhole()
	switch {
	case d.Deposit != nil && (!hasState || d.Deposit.Serial > s.Serial):
		heard, keeper := s.Step, s.Keeper
		s.Saved = *d.Deposit
		s.Step, s.Keeper, s.HasRebooted = heard, keeper, false
		if !hasState && s.Record == nil {
			s.markSamplesLost()
		}
	case hasState:
	case s.disk == Missing && s.isKeeperGone:
		s.Tasks = 1
		s.quit([]Action{Reclaim, Remove, LetGo}, ErrNothingLeft)
		return
	default:
		s.makeUpState(d)
	}
	s.raiseAsHeard()

	// A keeper of version 1 waits to be told to start each task.
	s.awaitsLaunch = d.IsVersion1 && !s.isKeeperGone && !s.Step.Launched
	switch {
	case s.awaitsLaunch && hasState:
		s.todo = slices.Concat(s.todo, []Action{Save, Launch})
	case s.awaitsLaunch:
		s.stop(wire.Stop{State: string(jobstep.StepLost), Cause: "its state was lost before all its tasks had started"}, syscall.SIGKILL)
	}
}

// markSamplesLost is for a state that is as old as the launch.
func (s *Step) markSamplesLost() {
	for name, state := range s.Attendants {
		if state != nil {
			s.Incomplete = append(slices.Clip(s.Incomplete), name)
		}
	}
}

// makeUpState is for a state that is torn or missing, and of which there is no copy.
func (s *Step) makeUpState(d Done) {
	s.User, s.Tasks, s.Start, s.SavedAt = jobstep.User{UID: UnknownID, GID: UnknownID}, 1, d.At, d.At
	s.raise(Launching)
	if numbers := slices.Sorted(maps.Keys(s.tasks)); len(numbers) > 0 {
		s.FirstTask, s.Tasks = numbers[0], len(numbers)
	}
	s.Incomplete = append(s.Incomplete, IncompleteState)
}

// attendsAgain is false if no attendant can have joined a task, so that one's failure fails the step.
func (s *Step) attendsAgain() bool {
	return s.IsRecovered && (s.Phase != Preparing || !s.awaitsLaunch)
}

// takeOverFailed leaves the step as it was, for the next call.
func (s *Step) takeOverFailed(action Action, err error) {
	switch {
	case action == MatchPause: // its next change puts that right
	case action == Attend && !s.attendsAgain():
		s.todo = []Action{Announce}
		s.raise(Launching)
		s.stop(wire.FailedStart(err), syscall.SIGKILL)
	default:
		s.quit(leaving, err)
	}
}
