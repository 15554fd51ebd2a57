package jobstep

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

var errSamplerClosed = fmt.Errorf("the sampler is closed: %w", fs.ErrClosed)

// slot admits one reading at a time, so that a gatherer that hangs holds one
// goroutine and not one for each tick. A node-scope source has one slot, and any
// other has one for each step.
type slot struct {
	taken syncx.Mutex // held for the length of a reading
	usage Usage       // scratch, for the reading

	mu        sync.Mutex
	callBegan time.Time // of the Gather under way; zero between readings
}

func (s *slot) setCallBegan(t time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callBegan = t
}

// timeLeft returns how long the present Gather has until it counts as hung.
// Timing each call, and not the reading, lets a step have any number of tasks.
func (s *slot) timeLeft(timeout time.Duration) (time.Duration, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.callBegan.IsZero() {
		return timeout, nil
	}
	left := timeout - time.Since(s.callBegan)
	if left <= 0 {
		return 0, fmt.Errorf("the gatherer hangs: no answer in %v: %w", timeout, context.DeadlineExceeded)
	}
	return left, nil
}

// take waits for the slot, unless the reading that has it hangs.
func (s *slot) take(ctx context.Context, timeout time.Duration) error {
	if locked := s.taken.TryLock(); locked {
		return nil
	}
	for ctx.Err() == nil {
		left, err := s.timeLeft(timeout)
		if err != nil {
			return err
		}
		untilHung, cancel := context.WithTimeout(ctx, left)
		err = s.taken.Lock(untilHung)
		cancel()
		if err == nil {
			return nil
		}
	}
	return ctx.Err()
}

func (s *slot) release() {
	s.setCallBegan(time.Time{})
	s.taken.Unlock()
}

// await waits for the slot's reading to close done, unless it hangs.
func (s *slot) await(ctx context.Context, done <-chan struct{}, timeout time.Duration) error {
	for {
		left, err := s.timeLeft(timeout)
		if err != nil {
			return err
		}
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(left):
		}
	}
}

// runner runs each reading in a goroutine that can be left behind if it hangs.
type runner struct {
	timeout time.Duration
	open    context.Context // ends when the Sampler is closed

	mu   sync.Mutex
	busy map[*slot]struct{} // those with a reading under way
}

// interrupted returns why no further reading may begin, or nil.
func (r *runner) interrupted(ctx context.Context) error {
	if r.open.Err() != nil {
		return errSamplerClosed
	}
	return ctx.Err()
}

// run calls reading once s is free, and waits for it unless it hangs.
func (r *runner) run(ctx context.Context, s *slot, reading func(context.Context) error) error {
	if err := s.take(ctx, r.timeout); err != nil {
		return err
	}
	// Asking under the lock means that wait sees every reading that begins.
	r.mu.Lock()
	err := r.interrupted(ctx)
	if err == nil {
		r.busy[s] = struct{}{}
	}
	r.mu.Unlock()
	if err != nil {
		s.release()
		return err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan struct{})
	result := errors.New("the gatherer ended its goroutine") // stands after runtime.Goexit
	go func() {
		defer func() {
			r.mu.Lock()
			delete(r.busy, s)
			r.mu.Unlock()
			s.release()
			close(done)
		}()
		result = catchPanic(func() error { return reading(ctx) })
	}()
	if err := s.await(ctx, done, r.timeout); err != nil {
		return err
	}
	return result
}

// wait returns when every reading under way has ended or hangs.
func (r *runner) wait() {
	r.mu.Lock()
	busy := slices.Collect(maps.Keys(r.busy))
	r.mu.Unlock()
	for _, s := range busy {
		if err := s.take(context.Background(), r.timeout); err == nil {
			s.release()
		}
	}
}

// panicError is a panic in a plugin. The stack goes to the log, not the message.
type panicError struct {
	value string
	stack string
}

func (p *panicError) Error() string { return "panic: " + p.value }

func catchPanic(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &panicError{fmt.Sprint(value), string(debug.Stack())}
		}
	}()
	return call()
}
