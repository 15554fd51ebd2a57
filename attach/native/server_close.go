package native

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"
)

const (
	// lastWriteWait is how long the manager's writers can delay a Shutdown whose
	// context has ended.
	lastWriteWait = time.Second
	// lastInputWait is how long a handover waits for a task to take the rest of a
	// frame. It leaves time to tell the viewer.
	lastInputWait = farewellWait / 2
)

// Shutdown ends a step in good order. It waits until every connected task has
// exited and the viewers have seen it, and then calls Close. It waits no longer
// than ServerConfig.Linger for viewers, other than lossless ones. If ctx ends
// first, it closes the step at once and returns the context's error. A writer of
// the manager's that is still blocked a second later is left behind, and gets
// the rest of its output if it ever returns.
func (s *Step) Shutdown(ctx context.Context) error {
	endErr := s.awaitEnd(ctx)
	s.beginClose(false)
	if err := cmp.Or(s.awaitRemoval(ctx), endErr); err != nil {
		return fmt.Errorf("native: shutting down step %s: %w", s.id, err)
	}
	return nil
}

func (s *Step) awaitEnd(ctx context.Context) error {
	listenedAt := s.server.lastListen()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, task := range s.tasks {
		if !s.isAttended() && task.connection == nil {
			task.end()
		}
	}
	s.notify()
	if err := await(ctx, &s.changed, func() bool { return s.closed || s.tasksAreOver() }); err != nil {
		return err
	}

	// A step that ended between two managers is over as soon as it is taken over,
	// and nobody knows how many viewers are redialling.
	if !s.recoveredAt.IsZero() {
		s.expectViewersFrom(s.recoveredAt)
		s.expectViewersFrom(listenedAt)
	}
	redials, cancel := context.WithDeadline(ctx, s.viewersExpectedUntil)
	defer cancel()
	_ = await(redials, &s.changed, func() bool { return s.closed })

	linger, cancel := context.WithTimeout(ctx, s.server.cfg.Linger)
	defer cancel()
	_ = await(linger, &s.changed, func() bool {
		return s.closed || !slices.ContainsFunc(s.records, (*viewerRecord).isInUse)
	})
	return await(ctx, &s.changed, func() bool { return !s.hasLosslessViewer() })
}

// expectViewersFrom keeps the step for viewers of which it has no record, and
// that could not redial before the given time.
func (s *Step) expectViewersFrom(from time.Time) {
	until := from.Add(s.server.cfg.Linger)
	if until.After(s.viewersExpectedUntil) {
		s.viewersExpectedUntil = until
	}
}

func (s *Step) awaitRemoval(ctx context.Context) error {
	select {
	case <-s.removed:
		return nil
	case <-ctx.Done():
	}
	select {
	case <-s.removed:
		return nil
	case <-time.After(lastWriteWait):
		s.removal.Do(s.remove)
		return fmt.Errorf("a write of the tasks' output is still blocked: %w", ctx.Err())
	}
}

// Close removes the step without waiting for tasks or viewers; viewers are told
// what they miss. It does wait until the manager's writers have the output that
// is already in the pipes; [Step.Shutdown] can bound that wait. A task that runs
// on finds its pipes or terminal closed.
func (s *Step) Close() error {
	s.beginClose(false)
	<-s.removed
	return nil
}

// beginClose may be repeated. An attended step whose tasks run on is always
// handed over, since it does not end with us.
func (s *Step) beginClose(handOver bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	s.closed = true
	s.handedOver = handOver || (s.isAttended() && !s.tasksAreOver())
	inputWait := time.Duration(0)
	if s.handedOver {
		inputWait = lastInputWait
	}
	for _, record := range s.records {
		time.AfterFunc(inputWait, record.stopInput)
	}
	for _, task := range s.tasks {
		if task.connection != nil {
			task.connection.release(time.Now())
		}
	}
	for _, v := range s.viewers {
		v.dismiss()
	}
	s.notify()
	go s.finishClose()
}

func (s *Step) finishClose() {
	s.running.Wait()
	s.mu.Lock()
	for _, stream := range s.streams {
		stream.kept.Clear()
	}
	s.mu.Unlock()
	s.removal.Do(s.remove)
}

func (s *Step) remove() {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	if s.handedOver { // set before the first call, and never again
		s.server.expectTakeovers()
	}
	delete(s.server.steps, s.id)
	close(s.removed)
}
