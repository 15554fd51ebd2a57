package jobstep

import (
	"context"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

// instantGatherer costs next to nothing, which leaves the sampler's own cost.
type instantGatherer []Metric

func (g instantGatherer) Metrics() []Metric { return g }

func (g instantGatherer) Gather(_ context.Context, target Target, usage *Usage) error {
	for _, m := range g {
		usage.Set(m, uint64(target.Task+1))
	}
	return nil
}

type discardSink struct{ noSink }

// BenchmarkSampler reports the cost of one tick for each task, with 12 metrics.
func BenchmarkSampler(b *testing.B) {
	var g instantGatherer
	for i := range 12 {
		g = append(g, Metric{fmt.Sprintf("metric_%02d", i), Count, []Kind{Gauge, Gauge, Counter}[i%3], TaskScope})
	}
	for _, shape := range []struct {
		name         string
		tasksPerStep int
		sink         Sink
	}{{"one-step", 0, nil}, {"steps-of-10", 10, nil}, {"one-step-with-sink", 0, discardSink{}}} {
		for _, tasks := range []int{1000, 10_000} {
			b.Run(fmt.Sprint(shape.name, "/", tasks), func(b *testing.B) {
				s, err := NewSampler(SamplerConfig{Sources: []Source{{Name: TaskSource, Gatherer: g}}, Sink: shape.sink, Interval: -1})
				require.NoError(b, err)
				perStep := shape.tasksPerStep
				if perStep == 0 {
					perStep = tasks
				}
				for job := range tasks / perStep {
					require.NoError(b, s.AddStep(b.Context(), MustStepID(fmt.Sprint(job, ".0")), perStep))
				}
				for b.Loop() {
					s.sources[0].tick(b.Context(), s.dueSeries(0))
					s.sources[0].workers.Wait() // a tick does not wait for a long step
					runtime.Gosched()
				}
				b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*tasks), "ns/task")
				require.NoError(b, s.Close())
			})
		}
	}
}
