package native

import (
	"context"
	"slices"
	"time"

	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// A seat is what outlives a viewer's connection: its input and the count of it,
// so that a resumed connection neither loses nor repeats any. It is guarded by
// Step.mu.
type seat struct {
	token  wire.Token
	viewer *viewer // nil between connections
	ctx    context.Context
	cancel context.CancelFunc
	// expectedUntil is set while a viewer whose connection broke may redial.
	expectedUntil time.Time

	queue               []wire.Input // the first is being delivered
	cost                int
	received, delivered uint64
}

// seatViewer adds v to the step, in its old seat if it has one.
func (s *Step) seatViewer(v *viewer, hello wire.Hello) *refusal {
	limit := s.server.cfg.MaxViewers
	old := slices.IndexFunc(s.seats, func(st *seat) bool { return st.token == hello.Viewer })
	switch {
	case old >= 0 && s.seats[old].viewer != nil:
		s.removeViewer(s.seats[old].viewer)
	case len(s.viewers) >= limit:
		return refuse(wire.Busy, "step %s already has its limit of %d viewers", s.id, limit)
	case old < 0 && hello.InputPending:
		return refuse(wire.CannotResume, "the server no longer knows how much of this viewer's input arrived")
	}
	if old >= 0 {
		v.seat = s.seats[old]
		s.seats = slices.Delete(s.seats, old, old+1)
	} else {
		v.seat = &seat{token: hello.Viewer, received: hello.InputSent, delivered: hello.InputSent}
		v.seat.ctx, v.seat.cancel = context.WithCancel(context.Background())
	}
	if len(s.seats)/2 >= limit {
		vacant := slices.IndexFunc(s.seats, func(st *seat) bool { return st.viewer == nil })
		s.seats[vacant].cancel()
		s.seats = slices.Delete(s.seats, vacant, vacant+1)
	}
	v.seat.viewer, v.seat.expectedUntil = v, time.Time{}
	s.seats, s.viewers = append(s.seats, v.seat), append(s.viewers, v)
	s.running.Add(1) // until v.serve returns
	return nil
}

// removeViewer may be repeated. The caller holds mu.
func (s *Step) removeViewer(v *viewer) {
	v.raw.Close()
	if v.seat.viewer == v {
		v.seat.viewer = nil
		// A local connection does not break unless its viewer has died.
		if !v.saidGoodbye && !isUnix(v.raw.LocalAddr()) {
			v.seat.expectedUntil = time.Now().Add(s.server.cfg.Timeout)
		}
		s.viewers = slices.DeleteFunc(s.viewers, func(other *viewer) bool { return other == v })
		s.changed.Broadcast()
	}
}

func (st *seat) isInUse() bool { return st.viewer != nil || time.Now().Before(st.expectedUntil) }

func (v *viewer) queueInput(input wire.Input) error {
	step, st := v.step, v.seat
	input.Data = slices.Clone(input.Data)
	step.mu.Lock()
	defer step.mu.Unlock()
	if st.viewer != v || step.closed {
		return nil // its successor was not told of this frame, and sends it again
	}
	if st.cost+input.Cost() > wire.InputWindow {
		return wire.Violation("more than %d bytes of input are unacknowledged", wire.InputWindow)
	}
	st.queue, st.cost = append(st.queue, input), st.cost+input.Cost()
	st.received++
	if len(st.queue) == 1 {
		step.running.Go(func() {
			for next, ok := input, true; ok; next, ok = step.advanceInput(st) {
				step.deliverInput(st.ctx, next)
			}
		})
	}
	return nil
}

func (s *Step) deliverInput(ctx context.Context, input wire.Input) {
	for _, index := range input.Tasks {
		err := s.tasks[index].WriteInput(ctx, input.Data)
		if err == nil && input.End {
			err = s.tasks[index].CloseInput(ctx)
		}
		if err != nil && ctx.Err() == nil {
			s.server.cfg.Logger.Warn("viewer's input was dropped", "error", err)
		}
	}
}

// advanceInput acknowledges the first frame of the queue, and returns the next.
func (s *Step) advanceInput(st *seat) (next wire.Input, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	st.cost -= st.queue[0].Cost()
	st.queue[0] = wire.Input{}
	st.queue = st.queue[1:]
	st.delivered++
	if st.viewer != nil {
		st.viewer.wake.ring()
	}
	if len(st.queue) == 0 || st.ctx.Err() != nil {
		return wire.Input{}, false
	}
	return st.queue[0], true
}
