// Package syncx has the ways of waiting that the standard library lacks: a mutex
// and pauses that a context can end, and a wake-up call that never blocks.
package syncx

import (
	"context"
	"sync"
)

// Mutex is a mutex whose waiters can give up. The zero value is unlocked.
type Mutex struct {
	once sync.Once
	held chan struct{} // has an element while the mutex is locked
}

func (m *Mutex) channel() chan struct{} {
	m.once.Do(func() { m.held = make(chan struct{}, 1) })
	return m.held
}

// Lock waits for the mutex, or returns the context's error. A free mutex is
// taken even if ctx has ended, so an error means that somebody else held it.
func (m *Mutex) Lock(ctx context.Context) error {
	locked := m.TryLock()
	if locked {
		return nil
	}
	select {
	case m.channel() <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// TryLock takes the mutex if it is free, and reports whether it was.
func (m *Mutex) TryLock() bool {
	select {
	case m.channel() <- struct{}{}:
		return true
	default:
		return false
	}
}

// Unlock releases the mutex. Any goroutine may call it.
func (m *Mutex) Unlock() {
	select {
	case <-m.channel():
	default:
		panic("syncx: unlock of a mutex that is not locked")
	}
}
