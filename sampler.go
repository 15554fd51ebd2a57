package jobstep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"sync"
	"time"
)

// The sampler's parts are layers. Each uses only those below it in this list:
//
//	sampler_attendant.go  the Sampler as a supervisor sees it
//	sampler_state.go      saving a step, and restoring it after a restart
//	sampler.go            the table of steps, and a ticker for each source
//	sampler_source.go     one gatherer: reading it for steps, and its outages
//	sampler_step.go       one step: its tasks, and a series for each source
//	sampler_series.go     what one source has measured for one step
//	sampler_track.go      the same for one task, and the arithmetic
//	sampler_runner.go     calling a gatherer that may hang or panic
//	sampler_queue.go      the samples that wait for the sink
//
// A reading holds its slot throughout, and may take any other lock. Those guard the
// fields beneath them, are held briefly, and never while a gatherer or sink
// runs. They nest only in the order sampledStep.mu, series.mu, sinkQueue.mu.

// Sampler runs gatherers for any number of steps, keeps a [Summary] of each
// step, and passes every reading to a [Sink]. It is safe for concurrent use.
//
// Each source runs in its own goroutine, so one that fails, panics or hangs
// delays no other. A node-scope source is read once per tick for all steps.
type Sampler struct {
	sources []*source
	runner  *runner
	queue   *sinkQueue // nil without a sink
	logger  *slog.Logger

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	tickers sync.WaitGroup
	close   func() error

	mu    sync.Mutex
	steps map[StepID]*sampledStep
}

// SamplerStats counts what has gone wrong since a [Sampler] was made.
type SamplerStats struct {
	Outages uint64 // times that a gatherer began to fail, panic or hang
	Dropped uint64 // samples that the sink was too slow for, or failed to store
}

// NewSampler checks cfg and starts a Sampler, which reads nothing until a step
// is added. The caller must Close it.
func NewSampler(cfg SamplerConfig) (*Sampler, error) {
	if cfg.Timeout < 0 || cfg.QueueSize < 0 {
		return nil, errors.New("jobstep: a sampler's Timeout and QueueSize cannot be negative")
	}
	s := &Sampler{logger: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), steps: map[StepID]*sampledStep{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.runner = &runner{timeout: cmp.Or(cfg.Timeout, defaultGatherTimeout), open: s.ctx, busy: map[*slot]struct{}{}}
	s.close = sync.OnceValue(s.shutDown)
	if _, none := cfg.Sink.(noSink); cfg.Sink != nil && !none {
		s.queue = startSinkQueue(cfg.Sink, cmp.Or(cfg.QueueSize, defaultQueueSize), s.logger)
	}
	if err := s.addSources(cfg); err != nil {
		_ = s.Close() // nothing was sampled, so nothing was dropped
		return nil, fmt.Errorf("jobstep: %w", err)
	}
	for i, src := range s.sources {
		if src.interval > 0 {
			s.tickers.Go(func() { s.tickUntilClosed(i) })
		}
	}
	return s, nil
}

func (s *Sampler) addSources(cfg SamplerConfig) error {
	intervals, err := cfg.intervals()
	if err != nil {
		return err
	}
	owners := map[string]string{}
	for i, given := range cfg.Sources {
		if given.Gatherer == nil {
			continue
		}
		metrics := slices.Clone(given.Gatherer.Metrics())
		if err := checkMetrics(metrics); err != nil {
			return fmt.Errorf("source %s: %w", given.Name, err)
		}
		for _, m := range metrics {
			if owner, taken := owners[m.Name]; taken {
				return fmt.Errorf("sources %s and %s both measure %s", owner, given.Name, m.Name)
			}
			owners[m.Name] = given.Name
		}
		if len(metrics) > 0 {
			s.sources = append(s.sources, &source{
				schema: newSchema(given.Name, metrics), gatherer: given.Gatherer, interval: intervals[i],
				runner: s.runner, queue: s.queue, logger: s.logger, failing: map[*slot]struct{}{},
			})
		}
	}
	return nil
}

// AddStep starts to sample a step whose tasks are numbered 0 to tasks-1, and takes
// its baseline. Call it before the tasks start: a task is passed over for as
// long as its gatherer answers with [fs.ErrNotExist].
//
// A gatherer that fails does not fail AddStep. A step that is being sampled already
// gives an error that matches [fs.ErrExist].
func (s *Sampler) AddStep(ctx context.Context, id StepID, tasks int) error {
	if tasks < 0 || tasks > maxStepTasks {
		return fmt.Errorf("jobstep: sample step %s: %d tasks: want 0 to %d", id, tasks, maxStepTasks)
	}
	st, err := s.newStep(id, time.Now())
	if err != nil {
		return err
	}
	for task := range tasks {
		st.addTask(task)
	}
	return s.begin(ctx, st)
}

// newStep returns a step with an empty series for each source, and no task.
func (s *Sampler) newStep(id StepID, start time.Time) (*sampledStep, error) {
	if id.IsZero() {
		return nil, errors.New("jobstep: sample a step: it has no id")
	}
	st := newSampledStep(id, start)
	for _, src := range s.sources {
		se, err := src.newSeries(st.stepInfo, nil)
		if err != nil {
			return nil, fmt.Errorf("jobstep: sample step %s: %w", id, err)
		}
		st.series = append(st.series, se)
	}
	return st, nil
}

// AddTask adds a task to a step, for tasks that come later or whose numbers on
// this node do not start at 0. Adding one twice changes nothing.
func (s *Sampler) AddTask(id StepID, task int) error {
	if task < 0 {
		return fmt.Errorf("jobstep: sample step %s: task number %d is negative", id, task)
	}
	st, err := s.step(id)
	if err == nil {
		st.addTask(task)
	}
	return err
}

// begin takes the step's first reading and hands it to the tickers.
func (s *Sampler) begin(ctx context.Context, st *sampledStep) error {
	s.mu.Lock()
	_, exists := s.steps[st.id]
	if !exists {
		s.steps[st.id] = st
	}
	s.mu.Unlock()
	if exists {
		return fmt.Errorf("jobstep: step %s is being sampled already: %w", st.id, fs.ErrExist)
	}
	_ = s.readStep(ctx, st, firstReading) // failures are logged, and must not stop a job
	if err := s.runner.interrupted(ctx); err != nil {
		s.forget(st)
		return fmt.Errorf("jobstep: take the baseline of step %s: %w", st.id, err)
	}
	st.ticking.Store(true)
	return nil
}

// Finish takes a step's last reading, stops sampling it and returns its summary.
// Call it when the tasks have ended and before their accounting is removed.
//
// If a gatherer fails, Finish returns its error along with a summary that is
// valid and has that source's earlier values. If ctx ends first, the step is
// kept, so that Finish can be called again.
func (s *Sampler) Finish(ctx context.Context, id StepID) (Summary, error) {
	st, err := s.step(id)
	if err != nil {
		return Summary{}, err
	}
	return s.finish(ctx, st)
}

func (s *Sampler) finish(ctx context.Context, st *sampledStep) (Summary, error) {
	st.ticking.Store(false)
	err := s.readStep(ctx, st, lastReading)
	if cause := s.runner.interrupted(ctx); cause != nil {
		st.ticking.Store(true)
		return st.summary(), fmt.Errorf("jobstep: take the last reading of step %s: %w", st.id, cause)
	}
	s.forget(st)
	summary := st.summary()
	summary.End = time.Now().UTC()
	if err != nil {
		err = fmt.Errorf("jobstep: the last reading of step %s is incomplete: %w", st.id, err)
	}
	return summary, err
}

// Summary returns what has been measured so far for a running step, without
// reading anything. An unknown step gives an error that matches [fs.ErrNotExist].
func (s *Sampler) Summary(id StepID) (Summary, error) {
	st, err := s.step(id)
	if err != nil {
		return Summary{}, err
	}
	return st.summary(), nil
}

// Stats returns the counts of outages and dropped samples.
func (s *Sampler) Stats() SamplerStats {
	var stats SamplerStats
	for _, src := range s.sources {
		stats.Outages += src.outages.Load()
	}
	if s.queue != nil {
		stats.Dropped = s.queue.dropped.Load()
	}
	return stats
}

// Close stops sampling and hands the sink what is queued. It takes no last
// readings, and closes neither the gatherers nor the sink. Its error says how
// many samples were ever dropped. The only goroutines that outlive it are those
// stuck in a gatherer or sink that ignores its context.
func (s *Sampler) Close() error { return s.close() }

func (s *Sampler) shutDown() error {
	s.stop()
	s.tickers.Wait()
	for _, src := range s.sources {
		src.workers.Wait()
	}
	s.runner.wait()
	if s.queue == nil {
		return nil
	}
	return s.queue.close(s.runner.timeout)
}

func (s *Sampler) step(id StepID) (*sampledStep, error) {
	if s.ctx.Err() != nil {
		return nil, fmt.Errorf("jobstep: step %s: %w", id, errSamplerClosed)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	st, ok := s.steps[id]
	if !ok {
		return nil, fmt.Errorf("jobstep: step %s is not being sampled: %w", id, fs.ErrNotExist)
	}
	return st, nil
}

func (s *Sampler) forget(st *sampledStep) {
	s.mu.Lock()
	if s.steps[st.id] == st {
		delete(s.steps, st.id)
	}
	s.mu.Unlock()
	for i, src := range s.sources {
		src.endSeries(st.series[i])
	}
}

// tickUntilClosed reads the source at index i at its interval.
func (s *Sampler) tickUntilClosed(i int) {
	ticker := time.NewTicker(s.sources[i].interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			s.sources[i].tick(s.ctx, s.dueSeries(i))
		case <-s.ctx.Done():
			return
		}
	}
}

// dueSeries returns the series at index i of every step that is due for a tick.
func (s *Sampler) dueSeries(i int) []*series {
	s.mu.Lock()
	defer s.mu.Unlock()
	var due []*series
	for _, st := range s.steps {
		if st.ticking.Load() {
			due = append(due, st.series[i])
		}
	}
	return due
}

// readStep reads all sources for one step, side by side.
func (s *Sampler) readStep(ctx context.Context, st *sampledStep, why occasion) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	errs := make([]error, len(s.sources))
	var readers sync.WaitGroup
	for i, src := range s.sources {
		readers.Go(func() { errs[i] = src.read(ctx, st.series[i:i+1], why) })
	}
	readers.Wait()
	return errors.Join(errs...)
}
