package control

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

// startGate keeps a step's starts apart from whatever stops or freezes it. Until
// its exec a child holds up the thread that forked it, and with that the next
// garbage collection. If it were stopped then, the whole parent would stop, and
// nobody would be left to continue it.
type startGate struct {
	// entry is passed through by each start, and held by whoever excludes them.
	entry    syncx.Mutex
	underWay atomic.Int64
}

func (s *startGate) begin(ctx context.Context) error {
	if err := s.entry.Lock(ctx); err != nil {
		return err
	}
	defer s.entry.Unlock()
	s.underWay.Add(1)
	return nil
}

func (s *startGate) end() { s.underWay.Add(-1) }

// exclude waits for the starts under way, and holds off new ones until readmit.
func (s *startGate) exclude(ctx context.Context) error {
	if err := s.entry.Lock(ctx); err != nil {
		return fmt.Errorf("wait for a task that is being started: %w", err)
	}
	pause := syncx.Backoff{Max: 10 * time.Millisecond}
	for s.underWay.Load() > 0 {
		if err := pause.Wait(ctx); err != nil {
			s.entry.Unlock()
			return fmt.Errorf("wait for a task that is being started: %w", err)
		}
	}
	return nil
}

// tryExclude is exclude if there is nothing to wait for.
func (s *startGate) tryExclude() bool {
	locked := s.entry.TryLock()
	if locked && s.underWay.Load() > 0 {
		s.entry.Unlock()
		return false
	}
	return locked
}

func (s *startGate) readmit() { s.entry.Unlock() }
