package cgroupfs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"
)

// DefaultLockTimeout bounds the wait for a lock, which any user can take.
const DefaultLockTimeout = 30 * time.Second

// MaxLockPause is the longest that a waiter goes without trying the lock.
const MaxLockPause = 8 * time.Millisecond

// Lock is the exclusive flock on a mount point that Slurm's tools take to
// create and remove cgroups. Nobody holds two at once, so none can deadlock.
type Lock struct {
	sys     System
	mount   string
	timeout time.Duration
	turn    chan struct{} // goroutines queue here, so that only one polls
}

// NewLock returns the lock of a hierarchy. A timeout of 0 is the default.
func NewLock(sys System, mount string, timeout time.Duration) *Lock {
	if timeout <= 0 {
		timeout = DefaultLockTimeout
	}
	return &Lock{sys, mount, timeout, make(chan struct{}, 1)}
}

// Do runs work with the lock held.
func (l *Lock) Do(ctx context.Context, work func() error) error {
	unlock, err := l.Take(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return work()
}

// Take waits for the lock.
func (l *Lock) Take(ctx context.Context) (unlock func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	if ctx.Err() != nil {
		return nil, l.gaveUp(ctx)
	}
	select {
	case l.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, l.gaveUp(ctx)
	}
	unflock, err := l.flock(ctx)
	if err != nil {
		<-l.turn
		return nil, err
	}
	return func() {
		unflock()
		<-l.turn
	}, nil
}

// flock polls, because a blocking call could not be cancelled.
func (l *Lock) flock(ctx context.Context) (unlock func(), err error) {
	for pause := (Backoff{Max: MaxLockPause}); ; {
		if unlock, err := l.sys.TryLock(l.mount); !errors.Is(err, syscall.EWOULDBLOCK) {
			return unlock, err
		}
		if pause.Wait(ctx) != nil {
			return nil, l.gaveUp(ctx)
		}
	}
}

func (l *Lock) gaveUp(ctx context.Context) error {
	return fmt.Errorf("wait for the lock on %s (lslocks shows who holds it): %w", l.mount, ctx.Err())
}

// Backoff paces a loop that polls the kernel.
type Backoff struct {
	Max  time.Duration
	next time.Duration
}

// Wait pauses a little longer each time, with jitter, or until ctx ends.
func (b *Backoff) Wait(ctx context.Context) error {
	b.next = min(max(2*b.next, 200*time.Microsecond), b.Max)
	timer := time.NewTimer(b.next/2 + rand.N(b.next/2))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err()
}
