package syncx

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"
)

// Sleep pauses for d or until ctx ends, and returns the context's error.
func Sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err()
}

// Backoff paces a loop that polls or retries. The pause doubles from First up to
// Max, and each is cut short by up to a half so that waiters do not move in step.
type Backoff struct {
	First time.Duration // 0 means 200 µs
	Max   time.Duration
	last  time.Duration
}

// Next returns the next pause, for a caller that waits in its own way.
func (b *Backoff) Next() time.Duration {
	first := cmp.Or(b.First, 200*time.Microsecond)
	b.last = min(max(2*b.last, first), b.Max)
	return b.last - rand.N(b.last/2+1)
}

// Wait sleeps for the next pause or until ctx ends, and returns the context's error.
func (b *Backoff) Wait(ctx context.Context) error { return Sleep(ctx, b.Next()) }
