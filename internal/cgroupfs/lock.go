package cgroupfs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

const defaultLockTimeout = 30 * time.Second

// MaxLockPause is the longest that a waiter goes without trying the lock.
const MaxLockPause = 8 * time.Millisecond

// looksBeforePassing is how often in a row the mount must be found locked by no
// trusted process. One look is too few: a holder can let go while we look, and
// an unprivileged manager needs a moment to finish.
const looksBeforePassing = 16

// Lock guards the making and removing of cgroups in one hierarchy. It has three
// parts, taken in this order:
//
//  1. A mutex, so that only one goroutine of this process polls.
//  2. A lock that only root can reach, which orders root's managers and agents.
//  3. An exclusive flock on the mount point. Slurm's tools and unprivileged
//     managers know only that one.
//
// Any user can take the flock, so it is waited for only while a trusted process
// has it. Otherwise the Lock passes it by. The programs that know only the flock
// are then shut out too, but they come back whenever the user lets go, even in
// the middle of our turn: see [Lock.PassedBy].
//
// Nobody holds two Locks at once, so none can deadlock.
type Lock struct {
	sys     Flocks
	mount   string
	timeout time.Duration

	turn     syncx.Mutex
	ignored  []int // the pids that had the flock when it was last passed by; under turn
	passedBy atomic.Bool
}

// Flocks is the part of a [System] that a [Lock] is made of. Each Try method
// fails with EWOULDBLOCK if the lock is held.
type Flocks interface {
	// TryLock takes an exclusive flock on dir.
	TryLock(dir string) (unlock func(), err error)
	// TrySharedLock takes a shared one.
	TrySharedLock(dir string) (unlock func(), err error)
	// TryRootLock takes the lock that root has for the hierarchy at mount. For a
	// caller that cannot reach it, it succeeds and locks nothing.
	TryRootLock(mount string) (unlock func(), err error)
	// FlockHolders says who has a flock on dir. A lock can outlive the process
	// that took it, in another that shares its descriptor. To find that one takes
	// a search of all processes, which is made only if asked for.
	FlockHolders(dir string, search bool) (Holders, error)
}

// Holders are the processes that have a flock.
type Holders struct {
	Pids    []int // that took it, as far as the caller can see them
	Trusted bool  // one that has it is root's, or the caller's own user's
}

// NewLock returns the lock of a hierarchy. A timeout of 0 is the default.
func NewLock(sys Flocks, mount string, timeout time.Duration) *Lock {
	if timeout <= 0 {
		timeout = defaultLockTimeout
	}
	return &Lock{sys: sys, mount: mount, timeout: timeout}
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

// PassedBy reports whether the latest turn went without the exclusive flock. A
// cgroup that was made in such a turn may be removed by an agent of the first
// release before its claim is seen. Any such agent is done by our next turn.
func (l *Lock) PassedBy() bool { return l.passedBy.Load() }

// Take waits for the lock.
func (l *Lock) Take(ctx context.Context) (unlock func(), err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	if err := l.turn.Lock(ctx); err != nil {
		return nil, l.gaveUp(nil, err)
	}
	unlockRoot, err := l.takeRootLock(ctx)
	if err != nil {
		l.turn.Unlock()
		return nil, err
	}
	unlockMount, err := l.takeFlock(ctx)
	if err != nil {
		unlockRoot()
		l.turn.Unlock()
		return nil, err
	}
	return func() {
		unlockMount()
		unlockRoot()
		l.turn.Unlock()
	}, nil
}

// takeRootLock polls, as takeFlock does: a blocking call could not be cancelled.
func (l *Lock) takeRootLock(ctx context.Context) (unlock func(), err error) {
	pause := syncx.Backoff{Max: MaxLockPause}
	for {
		unlock, err := l.sys.TryRootLock(l.mount)
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return unlock, err
		}
		if err := pause.Wait(ctx); err != nil {
			return nil, l.gaveUp(nil, err)
		}
	}
}

func (l *Lock) takeFlock(ctx context.Context) (unlock func(), err error) {
	pause := syncx.Backoff{Max: MaxLockPause}
	// A look is slow on a node with very many locks, which a user can bring about.
	deadline, _ := ctx.Deadline()
	patience := min(time.Until(deadline)/4, 2*time.Second)
	looks, lastTrusted := 0, time.Now()
	for {
		unlock, err := l.sys.TryLock(l.mount)
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			l.passedBy.Store(false)
			return unlock, err
		}
		looks++
		isLastLook := looks >= looksBeforePassing || time.Since(lastTrusted) > patience
		holders, err := l.sys.FlockHolders(l.mount, isLastLook)
		sameAsBefore := l.PassedBy() && slices.Equal(holders.Pids, l.ignored)
		switch {
		case err != nil || holders.Trusted: // in doubt, wait
			looks, lastTrusted = 0, time.Now()
		case isLastLook || sameAsBefore:
			return l.passBy(holders), nil
		}
		if err := pause.Wait(ctx); err != nil {
			return nil, l.gaveUp(holders.Pids, err)
		}
	}
}

// passBy joins a shared flock if the user's is one. That keeps Slurm's tools out
// for the whole turn, whatever the user does.
func (l *Lock) passBy(holders Holders) (unlock func()) {
	l.ignored = holders.Pids
	l.passedBy.Store(true)
	unlock, err := l.sys.TrySharedLock(l.mount)
	if err != nil {
		return func() {}
	}
	return unlock
}

func (l *Lock) gaveUp(holders []int, cause error) error {
	who := "lslocks shows who holds it"
	if len(holders) > 0 {
		who = fmt.Sprintf("pid %d took it", holders[0])
	}
	return fmt.Errorf("wait for the lock on %s (%s): %w", l.mount, who, cause)
}
