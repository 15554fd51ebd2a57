package cgroupfs

import (
	"context"
	"math/rand/v2"
	"os"
	"time"
)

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

func open(path string, flags int) (*os.File, error) { return Host{}.open(path, flags) }
