package influxdb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/syncx"
)

const (
	defaultFlushInterval = 30 * time.Second
	defaultTimeout       = 10 * time.Second
	defaultBufferSize    = 32 << 20
	maxBatchSize         = 512 << 10 // about 5,000 points, the batch that InfluxDB advises

	firstRetryDelay = 100 * time.Millisecond
	maxRetryDelay   = 30 * time.Second
)

var errBufferFull = errors.New("the buffer is full")

// Sink is a [jobstep.Sink] that sends points in batches from a goroutine of its
// own. While the server is away it keeps them, up to a limit, and tries again.
type Sink struct {
	// Write appends to batches, and the goroutine in run takes them from the front.
	// mu guards the fields below it and the batches, and is not held during a request.
	server                 *server
	encoder                encoder
	sources                []string
	flushInterval, timeout time.Duration
	bufferSize, batchSize  int
	logger                 *slog.Logger

	flush syncx.Wakeup       // asks for a send before the interval is up
	drain context.CancelFunc // asks run to send what is left, and return
	abort context.CancelFunc // makes it give up
	done  chan struct{}      // closed when run has returned
	close func() error

	mu       sync.Mutex
	batches  []*batch // oldest first
	buffered int      // bytes in batches
	closed   bool
	dropped  uint64
	dropping bool  // a loss has been logged, and no batch has been stored since
	lossErr  error // why points were last dropped
	outage   error // why the latest request failed, if it did
}

type batch struct {
	lines   []byte
	points  int
	sealed  bool // it has been sent at least once, and takes no more lines
	sending bool
}

// Open checks cfg and starts the sink. It does not contact the server, which
// may be down.
func Open(cfg Config) (*Sink, error) {
	if cfg.Timeout < 0 {
		return nil, errors.New("influxdb: Timeout cannot be negative")
	}
	endpoint, err := cfg.writeURL()
	if err != nil {
		return nil, fmt.Errorf("influxdb: %w", err)
	}
	if cfg.Hostname == "" {
		name, err := os.Hostname()
		if err != nil {
			return nil, fmt.Errorf("influxdb: %w; set Config.Hostname", err)
		}
		cfg.Hostname, _, _ = strings.Cut(name, ".")
	}
	s := &Sink{
		sources: slices.Clone(cfg.Sources), logger: cfg.logger(),
		flushInterval: cmp.Or(cfg.FlushInterval, defaultFlushInterval),
		timeout:       cmp.Or(cfg.Timeout, defaultTimeout),
		bufferSize:    int(min(cmp.Or(cfg.BufferSize, defaultBufferSize), math.MaxInt)),
		flush:         syncx.NewWakeup(), done: make(chan struct{}),
	}
	s.encoder, err = newEncoder(cfg)
	if err != nil {
		return nil, fmt.Errorf("influxdb: %w", err)
	}
	if s.sources != nil && len(s.sources) == 0 {
		s.logger.Warn("nothing will be sent to InfluxDB, because ProfileInfluxDBDefault is None")
	}
	s.batchSize = min(maxBatchSize, s.bufferSize/4)
	s.server = newServer(endpoint, cfg.User, cfg.Password, s.timeout)
	s.close = sync.OnceValue(s.shutDown)
	ctx, abort := context.WithCancel(context.Background())
	open, drain := context.WithCancel(ctx)
	s.abort, s.drain = abort, drain
	go s.run(ctx, open)
	return s, nil
}

// Write buffers the samples' points and never waits for the server. Points that
// are lost later show in [Sink.Dropped], the log and the error of Close.
func (s *Sink) Write(_ context.Context, samples []jobstep.Sample) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return fmt.Errorf("influxdb: the sink is closed: %w", fs.ErrClosed)
	}
	urgent := s.flushInterval < 0
	for i := range samples {
		sample := &samples[i]
		if s.wants(sample.Source) {
			s.encoder.encode(sample, s.buffer, func(err error) { s.lose(1, err) })
		}
		urgent = urgent || sample.Final
	}
	if urgent || len(s.batches) > 1 {
		s.flush.Send()
	}
	return nil
}

func (s *Sink) wants(source string) bool {
	return s.sources == nil || slices.ContainsFunc(s.sources, func(wanted string) bool { return strings.EqualFold(wanted, source) })
}

// Dropped returns how many points were lost: to a full buffer, in a batch that
// the server refused in whole or in part, or at Close.
func (s *Sink) Dropped() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.dropped
}

// Close sends what is buffered, trying for up to the Timeout. Its error says how
// many points were ever dropped, and why.
func (s *Sink) Close() error { return s.close() }

func (s *Sink) shutDown() error {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.drain()
	deadline := time.AfterFunc(s.timeout, s.abort)
	<-s.done
	deadline.Stop()
	s.abort()
	s.server.client.CloseIdleConnections()

	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.batches) > 0 {
		s.lose(s.remove(0).points, cmp.Or(s.outage, context.DeadlineExceeded))
	}
	if s.dropped > 0 {
		return fmt.Errorf("influxdb: %d points were dropped: %w", s.dropped, s.lossErr)
	}
	return nil
}

// buffer adds a line, and makes room by dropping the oldest. The caller holds s.mu.
func (s *Sink) buffer(line []byte) {
	b := s.batchWithRoom(len(line))
	b.lines = append(b.lines, line...)
	b.points++
	s.buffered += len(line)
	for s.buffered > s.bufferSize {
		oldest := slices.IndexFunc(s.batches, func(b *batch) bool { return !b.sending })
		s.lose(s.remove(oldest).points, errors.Join(errBufferFull, s.outage))
	}
}

func (s *Sink) batchWithRoom(size int) *batch {
	if len(s.batches) > 0 {
		newest := s.batches[len(s.batches)-1]
		if !newest.sealed && len(newest.lines)+size <= s.batchSize {
			return newest
		}
	}
	b := &batch{}
	s.batches = append(s.batches, b)
	return b
}

func (s *Sink) remove(i int) *batch {
	b := s.batches[i]
	s.batches = slices.Delete(s.batches, i, i+1)
	s.buffered -= len(b.lines)
	return b
}

func (s *Sink) lose(points int, cause error) {
	s.dropped += uint64(points)
	s.lossErr = cause
	if !s.dropping {
		s.dropping = true
		s.logger.Warn("points for InfluxDB are being dropped", "error", cause)
	}
}

// run sends until open ends, and then what is left until ctx ends.
func (s *Sink) run(ctx, open context.Context) {
	defer close(s.done)
	for s.awaitFlush(open) {
		backoff := syncx.Backoff{First: firstRetryDelay, Max: maxRetryDelay}
		for open.Err() == nil {
			if sent := s.sendAll(ctx); sent {
				break
			}
			_ = backoff.Wait(open) // the loop sees its end
		}
	}
	s.sendUntilAborted(ctx)
}

// awaitFlush returns true when it is time to send, and false at Close.
func (s *Sink) awaitFlush(open context.Context) bool {
	var due <-chan time.Time
	if s.flushInterval > 0 {
		due = time.After(s.flushInterval)
	}
	select {
	case <-due:
	case <-s.flush:
	case <-open.Done():
		return false
	}
	return true
}

func (s *Sink) sendUntilAborted(ctx context.Context) {
	for {
		if sent := s.sendAll(ctx); sent {
			return
		}
		s.mu.Lock()
		_, hopeless := errors.AsType[*setupError](s.outage)
		s.mu.Unlock()
		if hopeless {
			return
		}
		if err := syncx.Sleep(ctx, 2*firstRetryDelay); err != nil {
			return
		}
	}
}

// sendAll sends batches until none is left, or one has to be tried again. A
// point that is sent twice replaces itself, so trying again is safe.
func (s *Sink) sendAll(ctx context.Context) (sent bool) {
	for {
		s.mu.Lock()
		if len(s.batches) == 0 {
			s.mu.Unlock()
			return true
		}
		b := s.batches[0]
		b.sealed, b.sending = true, true
		s.mu.Unlock()
		err := s.server.post(ctx, b.lines)
		if finished := s.recordOutcome(ctx, b, err); !finished {
			return false
		}
	}
}

// recordOutcome removes b if it was stored or refused for good, and reports whether it was.
func (s *Sink) recordOutcome(ctx context.Context, b *batch, err error) (finished bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	b.sending = false
	_, refused := errors.AsType[*refusal](err)
	if err != nil && !refused {
		if s.outage == nil {
			s.logger.Warn("cannot write to InfluxDB; will try again", "error", err)
		}
		// A request that Close cut short says less than the failure before it.
		if s.outage == nil || ctx.Err() == nil {
			s.outage = err
		}
		return false
	}
	s.remove(0)
	if refused {
		s.lose(b.points, err)
	} else if s.outage != nil || s.dropping {
		s.dropping = false
		s.logger.Info("InfluxDB is storing points again", "dropped", s.dropped)
	}
	s.outage = nil
	return true
}
