// Package life is a step's life as its manager sees it. It does no I/O, reads no
// clock and starts no goroutine: [Next] takes what has happened, and says what to do.
//
// The keeper starts, signals and kills the tasks by itself. What is left for the
// manager is in this file, from top to bottom.
package life

import (
	"cmp"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
)

// Phase says how far a step has come. It is saved, and only rises.
type Phase uint8

// The phases.
const (
	Preparing Phase = iota // no task can have started
	Launching              // the attendants have joined, and the keeper may have its plan
	Running                // every task has started
	Stopping               // it is being ended before its time
	Draining               // the tasks have ended; what they left, and their output, have not
	Recorded               // the record is on disk, and no manager will make another
	Stored
	Removed
)

// A step goes through a few lists of actions, one action at a time. A manager may die
// between any two, so each order has its reasons.
var (
	// The state comes first, so that the next manager finds whatever else there is.
	starting = []Action{Save, Contain, StartKeeper, Attend, Listen, Save, Launch}
	// Nothing here changes the step, so it can be given up at any point.
	takingOver = []Action{Connect, Reclaim, Account, Attend, MatchPause, Listen, Announce}

	// While it runs, the step waits for news from its keeper and for these wishes.
	// The watches stop first and start last, so that the job never pays for a suspension.
	suspending = []Action{Pause, Freeze, MatchPause, Answer}
	resuming   = []Action{Freeze, MatchPause, Answer}
	// The wish is saved first, so that the next manager repeats a change that was cut short.
	limiting = []Action{Save, Deposit, Limit, Save, Deposit, Answer}

	// Only a record that is on disk is stored, or a later manager would make another.
	// The keeper has then done its work, and does not wait for the store.
	ending  = []Action{Collect, Read, Conclude, Summarize, SaveRecord}
	storing = []Action{Dismiss, Store, End, Remove, LetGo}
	// A full disk holds only the mark that there is a record, so the keeper holds that.
	storingFromKeeper = []Action{Deposit, Store, Dismiss, End, Remove, LetGo}

	// A step that could not be prepared has run nothing, and gets no record.
	undoing = []Action{Dismiss, End, Remove, LetGo}
	leaving = []Action{Detach, LetGo}
)

// course is which of those lists a step is in.
type course uint8

const (
	courseStarting course = iota
	courseTakingOver
	courseFollowing
	courseEnding
	courseQuitting // undoing or leaving
)

// Next returns the step after an event, and what to do about it. Like append, it
// may reuse the memory of s.
func Next(s Step, event Event) (Step, []Effect) {
	switch e := event.(type) {
	case Begun:
		s.course, s.todo = courseStarting, starting
	case Found:
		s.found(e)
	case Done:
		s.done(e)
	case TaskNews:
		s.heardOfTask(wire.TaskState(e))
	case StepNews:
		s.heardOfStep(wire.StepState(e))
	case KeeperGone:
		s.isKeeperGone = true
	case Wish:
		s.wished(e)
	case Answered:
		s.answered(e)
	case Woke:
		s.isAsleep, s.isSaveDue = false, true
	case Interrupted:
		s.interrupted(e.Cause)
	case Closed:
		s.closed(e)
	}
	s.advance()
	effects := s.effects
	s.effects = nil
	return s, effects
}

// advance begins actions until one of them takes time.
func (s *Step) advance() {
	for s.doing == 0 && !s.isLetGo {
		if len(s.todo) == 0 || s.awaitsRetry() {
			if hasWork := s.plan(); !hasWork {
				return
			}
		}
		action := s.todo[0]
		s.todo = s.todo[1:]
		s.begin(action)
	}
}

func (s *Step) awaitsRetry() bool { return s.course == courseEnding && s.isAsleep }

// plan chooses what a step does next when it has nothing under way.
func (s *Step) plan() (hasWork bool) {
	isOver := s.Step.Drained || s.isKeeperGone
	isLaunched := s.Step.Launched || isOver
	switch {
	case s.course == courseEnding && s.isClosing && !s.Outlives:
		s.quit([]Action{End, LetGo}, nil)
	case s.course == courseEnding && s.isClosing:
		s.quit(leaving, nil)
	case s.course == courseEnding:
		return false
	case s.isClosing && s.Outlives:
		s.quit(slices.Concat([]Action{Save}, leaving), ErrClosed)
	case len(s.unaccounted) > 0 || s.accounted != s.accountable():
		s.todo = []Action{Account}
	case isLaunched && !s.isAnnounced:
		s.todo = []Action{Announce}
	case s.NewLimits != nil && !s.HasRebooted:
		s.beginChange(Wish{Limits: s.NewLimits})
	case isOver:
		s.end()
	case s.isPaused != s.isSuspended():
		s.todo = []Action{MatchPause}
	case isLaunched && len(s.changes) > 0:
		s.beginChange(s.changes[0])
		s.changes = s.changes[1:]
	case s.isSaveDue:
		s.todo = []Action{Save}
	default:
		return false
	}
	return true
}

// end is for a step whose keeper has told all that it ever will.
func (s *Step) end() {
	for _, wish := range s.changes {
		s.answer(wish, wire.ErrStopping)
	}
	s.course, s.changes, s.isAsleep = courseEnding, nil, false
	s.wasNeverLaunched = s.Phase == Preparing
	s.raise(Draining)
	switch {
	case s.Phase >= Recorded:
		s.todo = slices.Concat([]Action{Conclude}, storing)
	case s.Record != nil:
		s.todo = []Action{Conclude, SaveRecord}
	case s.disk == Marked && s.isKeeperGone:
		s.todo = []Action{Dismiss, Collect, Read, Conclude, End, Remove, LetGo}
		s.endErr = errRecordGone
	case !s.Step.Drained:
		// The keeper's death must be sure before the tasks are killed in its place.
		s.todo = slices.Concat([]Action{Dismiss}, ending)
	default:
		s.todo = ending
	}
}

// done takes the result of the action that was under way.
func (s *Step) done(d Done) {
	action := s.doing
	s.doing = 0
	s.learn(d)
	switch {
	case action == End || (action == Remove && s.course == courseQuitting):
		s.endErr = errors.Join(s.endErr, d.Err)
	case s.course == courseQuitting:
	case d.Err == nil:
		s.succeeded(action, d)
	case action == Launch:
		s.launchFailed(d.Err)
	case s.course == courseStarting:
		s.quit(undoing, d.Err)
	case s.course == courseTakingOver:
		s.takeOverFailed(action, d.Err)
	case s.course == courseFollowing:
		s.changeFailed(action, d.Err)
	case action == SaveRecord && d.IsMarked:
		s.todo = storingFromKeeper
	case action == SaveRecord:
		s.todo = []Action{SaveRecord}
		s.begin(Deposit)
		s.retry(d.Err)
	case action == Collect || action == Store || action == Remove:
		s.todo = slices.Concat([]Action{action}, s.todo)
		s.retry(d.Err)
	}
}

func (s *Step) succeeded(action Action, d Done) {
	switch action {
	case Connect:
		s.connected(d)
	case Attend:
		if !s.attendsAgain() {
			s.raise(Launching)
		}
	case Limit:
		s.Limits, s.NewLimits = d.Limits, nil
	case SaveRecord:
		s.todo = storing
		s.raise(Recorded)
	case Store:
		s.raise(Stored)
	case Remove:
		s.raise(Removed)
	}
}

// retry tells whoever waits of the failure, and tries again later.
func (s *Step) retry(err error) {
	s.settle(errors.Join(s.endErr, err))
	s.pause = min(max(2*s.pause, time.Second), time.Minute)
	s.sleep(s.pause)
}

// quit ends this manager's part in the step.
func (s *Step) quit(actions []Action, err error) {
	s.course, s.todo = courseQuitting, actions
	if !s.isAnnounced {
		s.startErr = cmp.Or(s.startErr, err)
	} else {
		s.endErr = errors.Join(s.endErr, err)
	}
}

func (s *Step) launchFailed(err error) {
	if errors.Is(err, wire.ErrStopping) || errors.Is(err, wire.ErrGone) {
		return // the record tells why
	}
	s.startErr = cmp.Or(s.startErr, err)
	s.stop(wire.FailedStart(err), syscall.SIGKILL)
}

// interrupted is for the end of the context of a Start or Recover.
func (s *Step) interrupted(cause error) {
	switch {
	case s.course == courseStarting:
		s.quit(undoing, cause)
	case s.course == courseTakingOver:
		s.quit(leaving, cause)
	case s.course == courseFollowing && !s.isAnnounced && !s.Step.Launched:
		s.interruption = cause // whether that cuts the launch short is for the keeper to tell
		s.stop(wire.Stop{State: string(jobstep.StepCancelled), Cause: cause.Error()}, SignalFor(cause))
	}
}

// SignalFor returns the signal with which to end a step whose context has ended.
func SignalFor(cause error) syscall.Signal {
	type signalled interface {
		error
		EndSignal() syscall.Signal
	}
	if named, ok := errors.AsType[signalled](cause); ok {
		return named.EndSignal()
	}
	return syscall.SIGTERM
}

// closed leaves a step that can outlive the manager to the next one, and cancels any other.
func (s *Step) closed(e Closed) {
	s.isClosing = true
	switch {
	case e.AsIfKilled:
		s.quit(leaving, ErrClosed)
	case s.course == courseStarting || s.course == courseTakingOver:
		s.interrupted(ErrClosed)
	case s.course == courseFollowing && !s.Outlives:
		s.stop(wire.Stop{State: string(jobstep.StepCancelled), Cause: "the supervisor was closed"}, syscall.SIGTERM)
	}
}
