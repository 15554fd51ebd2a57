package cgroupacct

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/syncx"
)

// WaitEmpty returns once every process of the step has ended, daemons included.
// It is how to wait for a recovered or attached task, which [Step.Wait] cannot.
// It looks at least once a second, and harms nothing.
func (s *Step) WaitEmpty(ctx context.Context) error {
	return s.wrap("wait for", s.waitEmpty(ctx))
}

func (s *Step) waitEmpty(ctx context.Context) error {
	group, ok := s.group.(EmptyChecker)
	if !ok {
		return failure.Unsupported(s.node.driver.Name() + " cannot tell whether a step is empty")
	}
	pause := syncx.Backoff{Max: time.Second}
	for {
		if empty, err := s.isEmpty(group); empty || err != nil {
			return err
		}
		if err := pause.Wait(ctx); err != nil {
			return err
		}
	}
}

// isEmpty holds the lock, so that the group is not closed beneath it.
func (s *Step) isEmpty(group EmptyChecker) (bool, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	switch {
	case s.finished:
		return true, nil
	case s.released:
		return false, errRemoved
	case s.joining > 0:
		return false, nil
	}
	return group.Empty()
}

// Kill ends every process of the step and waits until they are gone. Nothing
// can be started in it afterwards. If a process outlives the deadline, or
// [Config.KillTimeout] where ctx has none, the error is an [UnkillableError].
//
// Kill, Finish and Remove are clean-up, so cancelling ctx does not end them, and
// a deadline that has passed already leaves them five seconds.
func (s *Step) Kill(ctx context.Context) error {
	ctx, cancel := s.bounded(ctx)
	defer cancel()
	return s.wrap("kill", s.kill(ctx))
}

func (s *Step) kill(ctx context.Context) error {
	pause := syncx.Backoff{Max: 10 * time.Millisecond}
	for {
		s.mu.Lock()
		s.killed = true
		for _, cancel := range s.starts {
			cancel(ErrKilled)
		}
		joining, released, removed := s.joining, s.released, s.removed
		s.mu.Unlock()
		if removed {
			return nil
		}
		if released {
			return errRemoved
		}
		// A Start that is under way may add a process after this round.
		if err := s.group.Kill(ctx); err != nil || joining == 0 {
			return err
		}
		if err := pause.Wait(ctx); err != nil {
			return fmt.Errorf("wait for a Start or Attach that is under way: %w", err)
		}
	}
}

// Finish kills what is left of the step and takes the last reading. Once it has
// succeeded it returns the same usage every time, also after [Step.Remove].
// Beside an error it returns what could be read, and may be tried again.
func (s *Step) Finish(ctx context.Context) (Report, error) {
	err := s.end(ctx, s.finish)
	return s.report(), s.wrap("finish", err)
}

func (s *Step) finish(ctx context.Context) error {
	s.mu.RLock()
	finished := s.finished
	s.mu.RUnlock()
	if finished {
		return nil
	}
	// A peak that comes from samples needs one of the processes that are left.
	if s.peakIsSampled() {
		_ = s.sampleAll()
	}
	if err := errors.Join(s.kill(ctx), s.sampleAll()); err != nil {
		return err
	}
	s.seal()
	return nil
}

func (s *Step) peakIsSampled() bool {
	var usage jobstep.Usage
	_ = s.Sample(jobstep.WholeStep, &usage) // the last reading reports any failure
	sampled, _ := usage.Get(MemoryPeakIsSampled)
	return sampled == 1
}

func (s *Step) sampleAll() error {
	var first error
	var usage jobstep.Usage
	for _, task := range append(s.Tasks(), jobstep.WholeStep) {
		account, err := s.account(task)
		if err == nil {
			// A detail that cannot be read is absent, and no reason to withhold the report.
			_ = account.sampleDetails(s.group, task, &usage)
			err = account.sample(s.group, task, &usage)
		}
		if first == nil {
			first = err
		}
	}
	return first
}

// announceEnd needs mu, and comes before finished or released is set.
func (s *Step) announceEnd() {
	if !s.finished && !s.released {
		close(s.ended)
	}
}

// seal makes the latest readings the last.
func (s *Step) seal() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.announceEnd()
	s.killed, s.finished = true, true
	s.whole.seal()
	for _, account := range s.tasks {
		account.seal()
	}
}

// Remove kills what is left of the step and deletes it from the leaves up, with
// any sub-cgroups that the job made, and then each parent that no other step
// uses. Save the [Step.Finish] report first: until Remove, a crash cannot lose
// it. Remove may be called again, after a failure or not.
func (s *Step) Remove(ctx context.Context) error {
	return s.wrap("remove", s.end(ctx, s.remove))
}

func (s *Step) remove(ctx context.Context) error {
	s.mu.RLock()
	removed := s.removed
	s.mu.RUnlock()
	if removed {
		return nil
	}
	// A reading that fails is no reason to leak the cgroup.
	_ = s.finish(ctx)
	if err := s.kill(ctx); err != nil {
		return err
	}
	s.seal()
	if err := s.group.Remove(ctx); err != nil {
		return err
	}
	return s.release(true)
}

// release closes the group and takes the step off the node, the first time.
func (s *Step) release(removed bool) error {
	s.mu.Lock()
	wasReleased := s.released
	s.announceEnd()
	s.released = true
	s.removed = s.removed || removed
	s.whole.close()
	for _, account := range s.tasks {
		account.close()
	}
	s.mu.Unlock()
	if wasReleased {
		return nil
	}
	defer s.node.forget(s.id)
	return s.group.Close()
}

// close is the step's part of [Node.Close].
func (s *Step) close() error {
	_ = s.ending.Lock(context.Background()) // only a context can make it fail
	defer s.ending.Unlock()
	s.mu.Lock()
	neverUsed := len(s.tasks) == 0 && s.joining == 0
	reported := s.finished && !s.node.keepsFinished
	s.killed = true
	s.mu.Unlock()
	var err error
	if (neverUsed || reported) && !s.outlivesNode.Load() {
		ctx, cancel := s.bounded(context.Background())
		defer cancel()
		err = s.remove(ctx)
	}
	return s.wrap("close", errors.Join(err, s.release(false)))
}

// end runs one Finish or Remove at a time.
func (s *Step) end(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := s.bounded(ctx)
	defer cancel()
	if err := s.ending.Lock(ctx); err != nil {
		return fmt.Errorf("wait for another Finish or Remove: %w", err)
	}
	defer s.ending.Unlock()
	return work(ctx)
}

// lateCleanUp is the time that clean-up gets if its deadline has passed before it begins.
const lateCleanUp = 5 * time.Second

// bounded returns a context for clean-up, which ends only with time.
func (s *Step) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	limit := s.node.killTimeout
	if deadline, ok := ctx.Deadline(); ok {
		limit = time.Until(deadline)
	}
	if limit <= 0 {
		limit = min(lateCleanUp, s.node.killTimeout)
	}
	return context.WithTimeout(context.WithoutCancel(ctx), limit)
}
