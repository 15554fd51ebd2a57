package life

import (
	"cmp"
	"errors"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
)

// wished passes a wish to the keeper at once, unless it needs the manager too.
func (s *Step) wished(w Wish) {
	isStop := w.Request.Op == wire.OpStop
	switch {
	case s.isKeeperGone || s.Step.Drained || (s.hasEnded() && !isStop):
		s.answer(w, wire.ErrStopping)
	case s.course == courseQuitting:
		s.answer(w, ErrClosed)
	case isStop && w.ID != 0 && s.repeatsInterruption(w.Request):
		s.answer(w, nil)
	case w.Limits != nil || w.Request.Op == wire.OpSuspend:
		s.changes = append(s.changes, w)
	default:
		if isStop && w.Request.Signal != syscall.SIGKILL {
			w.Request.Grace = s.Grace
		}
		s.emit(Effect{Action: Ask, Wish: w})
	}
}

// repeatsInterruption is true for the cancel of a caller who cannot know that the end of
// its context has stopped the step already. The tasks would get the signal twice.
func (s *Step) repeatsInterruption(stop wire.Request) bool {
	return s.interruption != nil && stop.Stop.Cause == s.interruption.Error() && stop.Signal == SignalFor(s.interruption)
}

// stop is a wish of the step's own.
func (s *Step) stop(why wire.Stop, signal syscall.Signal) {
	s.wished(Wish{Request: wire.Request{Op: wire.OpStop, Stop: &why, Signal: signal}})
}

func (s *Step) answered(e Answered) {
	if errors.Is(e.Err, ErrKeeperSilent) && !s.isKeeperGone {
		s.isKeeperGone, s.wasSilent = true, true
	}
	s.answer(e.Wish, e.Err)
}

// answer drops the error of a wish that lost a race with the step's end, which no
// caller could have avoided.
func (s *Step) answer(w Wish, err error) {
	switch {
	case w.Request.Op == wire.OpSetTime: // whoever grants more time must know whether the job got it
	case s.hasEnded():
		err = nil
	case errors.Is(err, wire.ErrGone) && s.course == courseQuitting:
		err = ErrClosed
	case errors.Is(err, wire.ErrGone):
		err = nil
	}
	if w.ID != 0 {
		s.emit(Effect{Action: Answer, Wish: w, Err: err})
	}
}

func (s *Step) beginChange(wish Wish) {
	s.change, s.changeErr = wish, nil
	switch {
	case s.change.Limits != nil:
		s.NewLimits, s.todo = s.change.Limits, limiting
	case s.change.Request.On:
		s.todo = suspending
	default:
		s.todo = resuming
	}
}

func (s *Step) changeFailed(action Action, err error) {
	switch action {
	case Save: // the keeper's copy stands in for the disk's
		s.todo = slices.Concat([]Action{Deposit}, s.todo)
	case Pause:
		s.changeErr, s.todo = err, []Action{MatchPause, Answer}
	case Limit:
		s.changeErr, s.NewLimits = err, nil
	case Freeze, MatchPause:
		s.changeErr = cmp.Or(s.changeErr, err)
	}
}
