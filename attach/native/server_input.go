package native

import (
	"context"
	"slices"
	"time"

	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// A viewerRecord is what outlives a viewer's connection: its input and the count
// of it, so that a resumed connection neither loses nor repeats any. It is guarded
// by Step.mu.
type viewerRecord struct {
	token  wire.Token
	viewer *viewer // nil between connections
	// expectedUntil is set while a viewer whose connection broke may redial.
	expectedUntil time.Time

	inputCtx            context.Context
	stopInput           context.CancelFunc
	queue               []wire.Input
	cost                int
	received, delivered uint64
	delivering          bool // a goroutine is giving the queue to the tasks
	inDoubt             bool // the tasks may have a part of the queue's first frame
}

// addViewer adds v to the step, with its old record if it has one.
func (s *Step) addViewer(v *viewer, hello wire.Hello) *refusal {
	limit := s.server.cfg.MaxViewers
	record := s.findRecord(func(r *viewerRecord) bool { return r.token == hello.Viewer })
	switch {
	case record != nil && record.viewer != nil:
		s.removeViewer(record.viewer)
	case len(s.viewers) >= limit:
		return refuse(wire.Busy, "step %s already has its limit of %d viewers", s.id, limit)
	case record == nil && hello.InputPending:
		return refuse(wire.CannotResume, "the server no longer knows how much of this viewer's input arrived")
	}
	if record != nil {
		s.unlistRecord(record)
	} else {
		record = &viewerRecord{token: hello.Viewer, received: hello.InputSent, delivered: hello.InputSent}
		record.inputCtx, record.stopInput = context.WithCancel(context.Background())
	}
	if len(s.records)/2 >= limit {
		oldest := s.findRecord(func(r *viewerRecord) bool { return r.viewer == nil })
		oldest.stopInput()
		s.unlistRecord(oldest)
	}
	v.record = record
	record.viewer, record.expectedUntil = v, time.Time{}
	s.records = append(s.records, record)
	s.viewers = append(s.viewers, v)
	s.running.Add(1) // until v.serve returns
	return nil
}

func (s *Step) findRecord(matches func(*viewerRecord) bool) *viewerRecord {
	index := slices.IndexFunc(s.records, matches)
	if index < 0 {
		return nil
	}
	return s.records[index]
}

func (s *Step) unlistRecord(record *viewerRecord) {
	s.records = slices.DeleteFunc(s.records, func(r *viewerRecord) bool { return r == record })
}

// removeViewer may be repeated. The caller holds mu.
func (s *Step) removeViewer(v *viewer) {
	v.raw.Close()
	if v.record.viewer != v {
		return
	}
	v.record.viewer = nil
	// A local connection does not break unless its viewer has died.
	if !v.saidGoodbye && !v.isLocal() {
		v.record.expectedUntil = time.Now().Add(s.server.cfg.Timeout)
	}
	s.dropOutputAfter(time.Until(v.record.expectedUntil))
	s.viewers = slices.DeleteFunc(s.viewers, func(other *viewer) bool { return other == v })
	s.changed.Broadcast()
}

func (r *viewerRecord) isInUse() bool { return r.viewer != nil || time.Now().Before(r.expectedUntil) }

func (v *viewer) queueInput(input wire.Input) error {
	step, record := v.step, v.record
	input.Data = slices.Clone(input.Data)
	step.mu.Lock()
	defer step.mu.Unlock()
	if record.viewer != v || step.closed {
		return nil // the next connection was not told of this frame, and sends it again
	}
	if record.cost+input.Cost() > wire.InputWindow {
		return wire.Violation("more than %d bytes of input are unacknowledged", wire.InputWindow)
	}
	record.queue = append(record.queue, input)
	record.cost += input.Cost()
	record.received++
	if !record.delivering {
		record.delivering = true
		step.running.Go(func() { step.deliverQueue(record) })
	}
	return nil
}

// deliverQueue gives a viewer's input to the tasks, a frame at a time.
func (s *Step) deliverQueue(record *viewerRecord) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(record.queue) > 0 && !s.closed && record.inputCtx.Err() == nil {
		input := record.queue[0]
		s.mu.Unlock()
		err := s.deliverFrame(record.inputCtx, input)
		s.mu.Lock()
		if err != nil {
			s.failInput(record, err)
			break
		}
		record.queue[0] = wire.Input{}
		record.queue = record.queue[1:]
		record.cost -= input.Cost()
		record.delivered++
		record.wakeViewer()
	}
	record.delivering = false
	record.wakeViewer()
}

func (s *Step) deliverFrame(ctx context.Context, input wire.Input) error {
	for _, index := range input.Tasks {
		if err := s.tasks[index].deliverInput(ctx, input.Data, input.End); err != nil {
			return err
		}
	}
	return nil
}

// failInput never acknowledges the frame. The viewer learns of the loss when it
// redials and finds itself forgotten.
func (s *Step) failInput(record *viewerRecord, err error) {
	record.inDoubt = true
	if s.closed || record.inputCtx.Err() != nil {
		return
	}
	s.server.cfg.Logger.Warn("viewer's input was dropped", "step", s.id, "error", err)
	record.stopInput()
	if record.viewer != nil {
		s.removeViewer(record.viewer)
	}
	s.unlistRecord(record)
	s.expectViewersFrom(time.Now())
}

func (r *viewerRecord) wakeViewer() {
	if r.viewer != nil {
		r.viewer.wakeup.Send()
	}
}
