package cgroupacct

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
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
	for pause := (cgroupfs.Backoff{Max: time.Second}); ; {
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
// [Config.KillTimeout] where ctx has none, the error names it.
func (s *Step) Kill(ctx context.Context) error {
	ctx, cancel := s.bounded(ctx)
	defer cancel()
	return s.wrap("kill", s.kill(ctx))
}

func (s *Step) kill(ctx context.Context) error {
	s.endStarts()
	for pause := (cgroupfs.Backoff{Max: 10 * time.Millisecond}); ; {
		s.mu.Lock()
		s.killed = true
		joining, released, removed := s.joining, s.released, s.removed
		s.mu.Unlock()
		if removed {
			return nil
		} else if released {
			return errRemoved
		}
		// A Start that is under way may add a process after this round.
		if err := s.group.Kill(ctx); err != nil || joining == 0 {
			return err
		}
		if err := pause.Wait(ctx); err != nil {
			return err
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
	// A sampled peak needs this last look at the stragglers.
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

// seal makes the latest readings the last.
func (s *Step) seal() {
	s.mu.Lock()
	defer s.mu.Unlock()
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

func (s *Step) release(removed bool) error {
	s.mu.Lock()
	again := s.released
	s.released, s.removed = true, s.removed || removed
	s.whole.close()
	for _, account := range s.tasks {
		account.close()
	}
	s.mu.Unlock()
	if again {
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
	spent := s.finished && !s.node.keepsFinished || len(s.tasks) == 0 && s.joining == 0
	s.killed = true
	s.mu.Unlock()
	var err error
	if spent {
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

func (s *Step) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, s.node.killTimeout)
}
