package jobstep_test

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

var (
	taskRSS    = jobstep.Metric{Name: "rss_bytes", Unit: jobstep.Bytes, Kind: jobstep.Gauge, Scope: jobstep.TaskScope}
	taskCPU    = jobstep.Metric{Name: "cpu_nanoseconds", Unit: jobstep.Nanoseconds, Kind: jobstep.Counter, Scope: jobstep.TaskScope}
	nodeJoules = jobstep.Metric{Name: "energy_joules", Unit: "joules", Kind: jobstep.Counter, Scope: jobstep.NodeScope}

	firstStep, secondStep = jobstep.MustStepID("1.0"), jobstep.MustStepID("2.batch")
)

type gatherFunc = func(context.Context, jobstep.Target, *jobstep.Usage) error

// funcGatherer is a gatherer that a test writes in place.
type funcGatherer struct {
	metrics []jobstep.Metric
	gather  gatherFunc
	calls   atomic.Int64
}

func gathererOf(gather gatherFunc, metrics ...jobstep.Metric) *funcGatherer {
	return &funcGatherer{metrics: metrics, gather: gather}
}

func (g *funcGatherer) Metrics() []jobstep.Metric { return g.metrics }

func (g *funcGatherer) Gather(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
	g.calls.Add(1)
	return g.gather(ctx, target, usage)
}

// clockGatherer measures 1000 plus the seconds since it was made.
func clockGatherer(m jobstep.Metric) *funcGatherer {
	made := time.Now()
	return gathererOf(func(_ context.Context, _ jobstep.Target, usage *jobstep.Usage) error {
		usage.Set(m, 1000+uint64(time.Since(made)/time.Second))
		return nil
	}, m)
}

// memorySink keeps samples, after asking before if that is set.
type memorySink struct {
	before  func(context.Context) error
	mu      sync.Mutex
	samples []jobstep.Sample
}

func (s *memorySink) Write(ctx context.Context, samples []jobstep.Sample) error {
	if s.before != nil {
		if err := s.before(ctx); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.samples = append(s.samples, samples...)
	return nil
}

func (s *memorySink) Close() error { return nil }

func (s *memorySink) of(id jobstep.StepID, source string) []jobstep.Sample {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.samples), func(s jobstep.Sample) bool { return s.Step != id || s.Source != source })
}

func startSampler(tb testing.TB, cfg jobstep.SamplerConfig) (*jobstep.Sampler, *testbuf.Buffer) {
	tb.Helper()
	log := &testbuf.Buffer{}
	cfg.Logger = slog.New(slog.NewTextHandler(log, nil))
	sampler, err := jobstep.NewSampler(cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = sampler.Close() }) // tests that drop samples check the error themselves
	return sampler, log
}

func sourceOf(name string, g jobstep.Gatherer) []jobstep.Source {
	return []jobstep.Source{{Name: name, Gatherer: g}}
}

func frequencyConf(value string) *jobstep.Conf {
	var conf jobstep.Conf
	conf.Set("JobAcctGatherFrequency", value)
	return &conf
}

// passTime sleeps in a synctest bubble, and lets the ticks that fell due finish.
func passTime(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func finishStep(t *testing.T, sampler *jobstep.Sampler, id jobstep.StepID) jobstep.Summary {
	t.Helper()
	summary, err := sampler.Finish(t.Context(), id)
	require.NoError(t, err)
	return summary
}
