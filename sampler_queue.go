package jobstep

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

const maxSinkBatch = 1024

var errSinkTooSlow = errors.New("the sink is too slow")

// sinkQueue stands between the readings and the sink, so that no reading ever
// waits for it. One goroutine delivers, and never holds mu while the sink writes.
type sinkQueue struct {
	sink    Sink
	limit   int
	logger  *slog.Logger
	dropped atomic.Uint64
	wake    syncx.Wakeup
	done    chan struct{}
	abort   context.CancelFunc

	mu      sync.Mutex
	waiting []Sample
	writing int // samples that the sink has been given and not answered for
	closed  bool
	losing  bool  // a loss has been reported, and the sink has not caught up
	cause   error // of the latest loss
}

func startSinkQueue(sink Sink, limit int, logger *slog.Logger) *sinkQueue {
	ctx, abort := context.WithCancel(context.Background())
	q := &sinkQueue{
		sink: sink, limit: limit, logger: logger, abort: abort,
		wake: syncx.NewWakeup(), done: make(chan struct{}),
	}
	go q.deliver(ctx)
	return q
}

func (q *sinkQueue) put(sample Sample) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	if len(q.waiting) == q.limit {
		// The oldest goes, since later samples carry the totals.
		q.waiting[0] = Sample{}
		q.waiting = q.waiting[1:]
		q.lose(1, errSinkTooSlow)
	}
	q.waiting = append(q.waiting, sample)
	q.wake.Send()
}

// lose counts dropped samples. The caller holds q.mu.
func (q *sinkQueue) lose(samples int, cause error) {
	if samples == 0 {
		return
	}
	q.dropped.Add(uint64(samples))
	q.cause = cause
	if !q.losing {
		q.losing = true
		q.logger.Warn("profile samples are being dropped", "error", cause)
	}
}

func (q *sinkQueue) deliver(ctx context.Context) {
	defer close(q.done)
	for {
		batch, closed := q.take()
		switch {
		case len(batch) > 0:
			q.settle(catchPanic(func() error { return q.sink.Write(ctx, batch) }))
		case closed:
			return
		default:
			<-q.wake
		}
	}
}

func (q *sinkQueue) take() (batch []Sample, closed bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.writing = min(len(q.waiting), maxSinkBatch)
	batch = slices.Clone(q.waiting[:q.writing])
	clear(q.waiting[:q.writing])
	if q.writing == len(q.waiting) {
		q.waiting = q.waiting[:0]
	} else {
		q.waiting = q.waiting[q.writing:]
	}
	return batch, q.closed
}

func (q *sinkQueue) settle(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil {
		q.lose(q.writing, err)
	} else if q.losing && len(q.waiting) == 0 && !q.closed {
		q.losing = false
		q.logger.Info("profile samples are being stored again", "dropped", q.dropped.Load())
	}
	q.writing = 0
}

// close gives the sink until the timeout to take what is queued.
func (q *sinkQueue) close(timeout time.Duration) error {
	defer q.abort()
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	q.wake.Send()
	select {
	case <-q.done:
	case <-time.After(timeout):
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	q.lose(len(q.waiting)+q.writing, errSinkTooSlow)
	q.waiting, q.writing = nil, 0
	if dropped := q.dropped.Load(); dropped > 0 {
		return fmt.Errorf("jobstep: %d profile samples were dropped: %w", dropped, q.cause)
	}
	return nil
}
