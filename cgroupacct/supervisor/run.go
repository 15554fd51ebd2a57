package supervisor

import (
	"context"
	"math"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/attend"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
)

// newStep takes an id that has been reserved.
func (s *Supervisor) newStep(saved life.Saved) *Step {
	step := &Step{
		id: saved.ID, events: make(chan life.Event, 64), wishes: map[uint64]caller{},
		announced: make(chan struct{}), settled: make(chan struct{}), gone: make(chan struct{}),
		life: life.Step{Saved: saved, Outlives: s.states != nil, SaveInterval: s.cfg.SaveInterval},
	}
	step.effects = &effects{sup: s, step: step}
	step.effects.attendants = attend.NewGroup(step.effects.warn, func(failure *attend.Error) {
		_ = step.effects.cleanUpFailed((*AttendantError)(failure))
	})
	if saved.IsJob() {
		step.job = &Job{whole: step}
	}
	return step
}

// send never waits for long, since the step's goroutine does nothing that blocks.
func (s *Step) send(event life.Event) {
	select {
	case s.events <- event:
	case <-s.gone:
	}
}

// runner is what the step's goroutine owns.
type runner struct {
	*Step
	// Only the setting up and the storing can be cut short. Every other action has a
	// deadline of its own.
	setUp, storing context.Context
	alarm          *time.Timer
}

// run is the step's goroutine. ctx is that of the Start or Recover.
func (s *Step) run(ctx context.Context, first life.Event) {
	sup := s.effects.sup
	defer sup.busy.Done()
	setUp, interrupt := context.WithCancelCause(context.WithoutCancel(ctx))
	defer interrupt(nil)
	storing, stopStoring := context.WithCancel(context.Background())
	defer stopStoring()
	r := runner{s, setUp, storing, time.NewTimer(math.MaxInt64)}
	defer r.alarm.Stop()

	// An action is cut short only here, so the step knows why before it hears of the failure.
	callerLeft, closing := ctx.Done(), sup.closing
	for event := first; ; {
		if isLetGo := r.handle(event); isLetGo {
			return
		}
		select {
		case event = <-s.events:
		case <-r.alarm.C:
			event = life.Woke{}
		case <-callerLeft:
			event, callerLeft = life.Interrupted{Cause: context.Cause(ctx)}, nil
			interrupt(context.Cause(ctx))
		case <-closing:
			event, closing = life.Closed{AsIfKilled: sup.isAbandoned}, nil
			interrupt(life.ErrClosed)
			if sup.states != nil || sup.isAbandoned { // the next manager stores the record
				stopStoring()
			}
		}
	}
}

func (r runner) handle(event life.Event) (isLetGo bool) {
	s := r.Step
	s.mu.Lock()
	var effects []life.Effect
	s.life, effects = life.Next(s.life, event)
	s.mu.Unlock()
	for _, effect := range effects {
		switch effect.Action {
		case life.Ask:
			go func() { s.send(life.Answered{Wish: effect.Wish, Err: s.effects.ask(effect.Wish)}) }()
		case life.Answer:
			s.answer(effect.Wish, effect.Err)
		case life.Sleep:
			r.alarm.Reset(effect.For)
		case life.Announce:
			if !isLetGo {
				s.effects.sup.publish(s)
			}
			s.startErr = effect.Err
			close(s.announced)
		case life.Settle:
			s.record, s.err = s.effects.record, effect.Err
			close(s.settled)
		case life.LetGo:
			isLetGo = true
			close(s.gone)
			s.effects.release()
		default:
			go func() { s.send(s.effects.do(r.setUp, r.storing, effect)) }()
		}
	}
	return isLetGo
}

// contextOf returns that of whoever waits for a wish.
func (s *Step) contextOf(wish life.Wish) context.Context {
	s.mu.Lock()
	defer s.mu.Unlock()
	if caller, waits := s.wishes[wish.ID]; waits {
		return caller.ctx
	}
	return context.Background()
}

func (s *Step) answer(wish life.Wish, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wishes[wish.ID].answer <- err
	delete(s.wishes, wish.ID)
}
