package jobstep

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"time"
)

// lane lets readings pass one at a time, so that a gatherer that hangs holds
// one goroutine and not one for each tick. A node-scope source has one lane,
// and any other has one for each step.
type lane struct {
	free  chan struct{} // holds a token while no reading is under way
	usage Usage         // scratch, for whoever took the token

	mu        sync.Mutex
	callBegan time.Time // of the Gather under way; zero between readings
}

func newLane() *lane {
	l := &lane{free: make(chan struct{}, 1)}
	l.free <- struct{}{}
	return l
}

func (l *lane) setCallBegan(t time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.callBegan = t
}

func (l *lane) callAge() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.callBegan.IsZero() {
		return 0
	}
	return time.Since(l.callBegan)
}

func (l *lane) release() {
	l.setCallBegan(time.Time{})
	l.free <- struct{}{}
}

// await receives from ready, unless one Gather in the lane outlasts timeout.
// Timing each call, and not the reading, lets a step have any number of tasks.
func (l *lane) await(ctx context.Context, ready <-chan struct{}, timeout time.Duration) error {
	for {
		age := l.callAge()
		if age >= timeout {
			return fmt.Errorf("the gatherer hangs: no answer in %v: %w", timeout, context.DeadlineExceeded)
		}
		select {
		case <-ready:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(timeout - age):
		}
	}
}

// inLane runs reading in a goroutine that can be left behind if it hangs.
func (s *Sampler) inLane(ctx context.Context, l *lane, reading func(context.Context) error) error {
	if err := l.await(ctx, l.free, s.timeout); err != nil {
		return err
	}
	s.mu.Lock()
	err := s.interrupted(ctx)
	if err == nil {
		s.busy[l] = struct{}{}
	}
	s.mu.Unlock()
	if err != nil {
		l.release()
		return err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan struct{})
	result := errors.New("the gatherer ended its goroutine")
	go func() {
		defer func() {
			s.mu.Lock()
			delete(s.busy, l)
			s.mu.Unlock()
			l.release()
			close(done)
		}()
		result = catchPanic(func() error { return reading(ctx) })
	}()
	if err := l.await(ctx, done, s.timeout); err != nil {
		return err
	}
	return result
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
