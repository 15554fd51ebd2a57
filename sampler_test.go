package jobstep_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
)

func TestSamplerRunsEachKindAtItsInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink, node := &memorySink{}, clockGatherer(nodeJoules)
		sampler, _ := startSampler(t, jobstep.SamplerConfig{
			Sources: slices.Concat(sourceOf("task", clockGatherer(taskCPU)), sourceOf("energy", node)),
			Conf:    frequencyConf("task=20,energy=60"), Sink: sink,
		})
		passTime(70 * time.Second)
		assert.Zero(t, node.calls.Load(), "nothing is read without a step")

		require.NoError(t, sampler.AddStep(t.Context(), firstStep, 0))
		passTime(115 * time.Second)
		summary := finishStep(t, sampler, firstStep)
		passTime(time.Hour)
		assert.Equal(t, "cpu_nanoseconds=1185 energy_joules=115", summary.Usage.String())
		assert.Equal(t, 115*time.Second, summary.End.Sub(summary.Start))
		assert.Len(t, sink.of(firstStep, "task"), 1+6+1)

		var lines []string
		for _, s := range sink.of(firstStep, "energy") {
			lines = append(lines, fmt.Sprint(s.Elapsed, " ", s.Usage, " ", s.Delta, " ", s.Final))
		}
		assert.Equal(t, []string{
			"0s energy_joules=0 energy_joules=0 false",
			"50s energy_joules=50 energy_joules=50 false",
			"1m0s energy_joules=110 energy_joules=60 false",
			"5s energy_joules=115 energy_joules=5 true",
		}, lines)
	})
}

func TestSamplerReadsTheNodeOncePerTick(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node := clockGatherer(nodeJoules)
		sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("energy", node), Interval: time.Minute})
		for i := range 50 {
			require.NoError(t, sampler.AddStep(t.Context(), jobstep.MustStepID(fmt.Sprint(i, ".0")), 4))
			passTime(time.Second)
		}
		node.calls.Store(0)
		passTime(130 * time.Second)
		assert.EqualValues(t, 3, node.calls.Load())
		summary, err := sampler.Summary(jobstep.MustStepID("7.0"))
		require.NoError(t, err)
		assert.Equal(t, "energy_joules=173", summary.Usage.String())
		assert.Zero(t, summary.End)
	})
}

func TestSamplerIntervals(t *testing.T) {
	for _, c := range []struct {
		frequency   string
		all, source time.Duration
		ticks       int64
	}{
		{"", 0, 0, 2}, {"10", 0, 0, 6}, {"Task=10, Lustre=5,", 0, 0, 6}, {"task=500ms", 0, 0, 120}, {"task=1.5", 0, 0, 40},
		{"energy=1,network=0,filesystem=1", 0, 0, 2}, {"task=0", 0, 0, 0},
		{"task=0", time.Second, 0, 60}, {"10", -1, 0, 0}, {"10", time.Second, time.Minute, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			g := clockGatherer(taskCPU)
			sampler, _ := startSampler(t, jobstep.SamplerConfig{
				Sources: []jobstep.Source{{Name: "task", Gatherer: g, Interval: c.source}, {Name: "gpu"}},
				Conf:    frequencyConf(c.frequency), Interval: c.all,
			})
			require.NoError(t, sampler.AddStep(t.Context(), firstStep, 0))
			passTime(time.Minute)
			finishStep(t, sampler, firstStep)
			assert.Equal(t, c.ticks+2, g.calls.Load(), "%+v", c)
		})
	}
}

func TestSamplerRefusesBadConfig(t *testing.T) {
	cpu := sourceOf("task", clockGatherer(taskCPU))
	for want, cfg := range map[string]jobstep.SamplerConfig{
		`JobAcctGatherFrequency: unknown source "tsak"; the choices are: task,`: {Conf: frequencyConf("tsak=30")},
		`task="-1": want seconds`:            {Conf: frequencyConf("task=-1")},
		`task="": want seconds`:              {Conf: frequencyConf("task=")},
		`task="99999999999": want seconds`:   {Conf: frequencyConf("99999999999")},
		"task is given twice":                {Conf: frequencyConf("1,task=2")},
		"interval 30ns is below 1ms":         {Sources: cpu, Interval: 30},
		`source name ""`:                     {Sources: sourceOf("", nil)},
		"both measure cpu_nanoseconds":       {Sources: slices.Concat(cpu, cpu)},
		"and energy_joules differ in scope":  {Sources: sourceOf("x", gathererOf(nil, taskCPU, nodeJoules))},
		"Timeout and QueueSize cannot be ne": {QueueSize: -1},
	} {
		_, err := jobstep.NewSampler(cfg)
		assert.ErrorContains(t, err, want)
	}
}

func FuzzGatherFrequency(f *testing.F) {
	f.Add("task=30,filesystem=1m")
	f.Add("15, Lustre=0.5")
	f.Fuzz(func(t *testing.T, text string) {
		sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{Sources: sourceOf("task", clockGatherer(taskCPU)), Conf: frequencyConf(text)})
		if err == nil {
			require.NoError(t, sampler.Close())
		} else {
			require.Less(t, len(err.Error()), 1000)
		}
	})
}

func TestSamplerSummary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		rss := map[int][3]uint64{jobstep.WholeStep: {9, 99, 9}, 0: {1, 10, 2}, 1: {1, 40, 3}, 7: {1, 5, 40}}
		sampler, log := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("task", gathererOf(
			func(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
				values, started := rss[target.Task]
				if !started {
					return fs.ErrNotExist
				}
				round := (time.Since(began) + 29*time.Second) / (30 * time.Second)
				usage.Set(taskRSS, values[round])
				usage.Set(taskCPU, math.MaxUint64-uint64(round)) // a counter that falls is held
				usage.Set(nodeJoules, 1)                         // not declared
				return nil
			}, taskRSS, taskCPU))})
		require.NoError(t, sampler.AddStep(t.Context(), firstStep, 3))
		require.NoError(t, sampler.AddTask(firstStep, 7))
		require.NoError(t, sampler.AddTask(firstStep, 7))
		passTime(45 * time.Second)

		summary := finishStep(t, sampler, firstStep)
		assert.Equal(t, map[string]jobstep.Stat{
			"rss_bytes": {
				Max: 40, MaxTask: 1, Min: 10, MinTask: 0, Average: 30, Total: 90, Count: 3,
				// Task 0 has 5.5 for 30 s and 6 for 15 s, task 1 20.5 and 21.5, task 7 22.5 for 15 s.
				OverTime: jobstep.TimeAverage{Average: 15, Seconds: 105},
			},
			"cpu_nanoseconds": {
				Max: math.MaxUint64, MaxTask: 0, Min: math.MaxUint64 - 1, MinTask: 7,
				Average: math.MaxUint64 - 1, Total: math.MaxUint64, Count: 3,
			},
		}, summary.Stats)
		require.Len(t, summary.Tasks, 4)
		assert.Equal(t, "rss_bytes=3 cpu_nanoseconds=18446744073709551615", summary.Tasks[1].Usage.String())
		assert.Equal(t, jobstep.TaskUsage{Task: 2}, summary.Tasks[2], "a task that never started is unmeasured")
		assert.Empty(t, summary.Incomplete)
		assert.Zero(t, log.Count("WARN"))
	})
}

func TestSamplerSurvivesABadGatherer(t *testing.T) {
	for name, misbehave := range map[string]func(ctx context.Context, mended <-chan struct{}) error{
		"fails":             func(context.Context, <-chan struct{}) error { return errors.New("no sensor") },
		"panics":            func(context.Context, <-chan struct{}) error { panic("no sensor") },
		"exits":             func(context.Context, <-chan struct{}) error { runtime.Goexit(); return nil },
		"hangs":             func(_ context.Context, mended <-chan struct{}) error { <-mended; return nil },
		"hangs until asked": func(ctx context.Context, _ <-chan struct{}) error { <-ctx.Done(); return ctx.Err() },
	} {
		for _, scope := range []jobstep.Scope{jobstep.NodeScope, jobstep.TaskScope} {
			t.Run(name+"/"+string(scope), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { testBadGatherer(t, scope, misbehave) })
			})
		}
	}
}

func testBadGatherer(t *testing.T, scope jobstep.Scope, misbehave func(context.Context, <-chan struct{}) error) {
	metric := nodeJoules
	metric.Scope = scope
	var outage atomic.Pointer[chan struct{}]
	var inside atomic.Int64
	working, sink := clockGatherer(metric), &memorySink{}
	bad := gathererOf(func(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
		if mended := outage.Load(); mended != nil {
			inside.Add(1)
			defer inside.Add(-1)
			return misbehave(ctx, *mended)
		}
		return working.Gather(ctx, target, usage)
	}, metric)
	sampler, log := startSampler(t, jobstep.SamplerConfig{
		Sources: slices.Concat(sourceOf("energy", bad), sourceOf("task", clockGatherer(taskCPU))), Sink: sink,
	})
	require.NoError(t, sampler.AddStep(t.Context(), firstStep, 0))
	require.NoError(t, sampler.AddStep(t.Context(), secondStep, 0))

	for round := 1; round <= 2; round++ {
		mended := make(chan struct{})
		outage.Store(&mended)
		passTime(10*time.Minute + 15*time.Second)
		assert.Equal(t, round, log.Count("gatherer fails"))
		assert.EqualValues(t, round, sampler.Stats().Outages)
		assert.LessOrEqual(t, inside.Load(), int64(2), "stuck calls do not pile up")
		if round == 2 {
			summary, err := sampler.Finish(t.Context(), secondStep)
			assert.ErrorContains(t, err, "source energy")
			assert.Equal(t, []string{"energy"}, summary.Incomplete)
			assert.Equal(t, 2, summary.Usage.Len(), "earlier values stay")
		}
		outage.Store(nil)
		close(mended)
		passTime(time.Minute)
		assert.Equal(t, round, log.Count("gatherer works again"))
	}
	for _, s := range sink.of(firstStep, "task")[1:] {
		require.Equal(t, 30*time.Second, s.Elapsed, "the other gatherer was delayed")
	}
	assert.Empty(t, finishStep(t, sampler, firstStep).Incomplete)
}

func TestSamplerStuckStepBlocksNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mended, working := make(chan struct{}), clockGatherer(taskCPU)
		defer close(mended)
		sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("task", gathererOf(
			func(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
				if target.Step == firstStep {
					<-mended
					return nil
				}
				time.Sleep(time.Second) // slow over many tasks is not hung
				return working.Gather(ctx, target, usage)
			}, taskCPU))})
		require.NoError(t, sampler.AddStep(t.Context(), firstStep, 1))
		require.NoError(t, sampler.AddStep(t.Context(), secondStep, 20))
		assert.Equal(t, 20, finishStep(t, sampler, secondStep).Stats[taskCPU.Name].Count)

		before := time.Now()
		_, err := sampler.Finish(t.Context(), firstStep)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.NoError(t, sampler.Close())
		assert.Zero(t, time.Since(before), "nobody waits twice for a gatherer that is known to hang")
	})
}

func TestSamplerHungStepsDoNotHoldUpTicks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hang atomic.Bool
		working, sink := clockGatherer(taskCPU), &memorySink{}
		sampler, log := startSampler(t, jobstep.SamplerConfig{Sink: sink, Interval: time.Second, Sources: sourceOf("task", gathererOf(
			func(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
				if hang.Load() && target.Step != firstStep {
					<-ctx.Done()
					return ctx.Err()
				}
				return working.Gather(ctx, target, usage)
			}, taskCPU))})
		for job := 1; job <= 10; job++ {
			require.NoError(t, sampler.AddStep(t.Context(), jobstep.MustStepID(fmt.Sprint(job, ".0")), 0))
		}
		hang.Store(true)
		passTime(time.Minute + 900*time.Millisecond)
		assert.Len(t, sink.of(firstStep, "task"), 1+60)
		assert.Equal(t, 1, log.Count("gatherer fails"))
	})
}

func TestSamplerOvertakenTickHidesNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var late atomic.Bool
		slow := func(by time.Duration, result error) gatherFunc {
			return func(context.Context, jobstep.Target, *jobstep.Usage) error {
				if !late.Load() {
					return nil
				}
				time.Sleep(by)
				return result
			}
		}
		var steps []jobstep.StepID
		sampler, log := startSampler(t, jobstep.SamplerConfig{Sources: []jobstep.Source{
			{Name: "task", Gatherer: gathererOf(slow(10*time.Millisecond, errors.New("gone")), taskCPU)},
			{Name: "gpu", Gatherer: gathererOf(slow(time.Second, nil), taskRSS), Interval: -1},
		}})
		for job := range 3 {
			steps = append(steps, jobstep.MustStepID(fmt.Sprint(job, ".0")))
			require.NoError(t, sampler.AddStep(t.Context(), steps[job], 0))
		}
		late.Store(true)
		passTime(30*time.Second + time.Millisecond) // the tick is at the first of its steps
		var managers sync.WaitGroup
		for _, id := range steps {
			managers.Go(func() {
				summary, err := sampler.Finish(t.Context(), id)
				assert.ErrorContains(t, err, "gone")
				assert.Equal(t, []string{"task"}, summary.Incomplete)
			})
		}
		managers.Wait()
		assert.Zero(t, log.Count("works again"))
	})
}

func TestSamplerNodeCounterWithoutABaseline(t *testing.T) {
	for want, readings := range map[string][]uint64{ // 0 is a failure
		"energy_joules=7":  {0, 500, 507},
		"energy_joules=12": {900, 910, 500, 502},
		"":                 {500, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			var next atomic.Int64
			sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("energy", gathererOf(
				func(_ context.Context, _ jobstep.Target, usage *jobstep.Usage) error {
					if value := readings[next.Add(1)-1]; value != 0 {
						usage.Set(nodeJoules, value)
						return nil
					}
					return fs.ErrNotExist
				}, nodeJoules))})
			require.NoError(t, sampler.AddStep(t.Context(), firstStep, 1))
			passTime(time.Duration(len(readings)-2) * 30 * time.Second)
			summary, err := sampler.Finish(t.Context(), firstStep)
			assert.Equal(t, want == "", err != nil)
			assert.Equal(t, want, summary.Usage.String())
			assert.Equal(t, []string{"energy"}, summary.Incomplete)
		})
	}
}

func TestSamplerSlowSink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, open := clockGatherer(taskCPU), make(chan struct{})
		sink := &memorySink{before: func(context.Context) error { <-open; return nil }}
		sampler, log := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("task", g), Sink: sink, QueueSize: 10, Interval: time.Second})
		require.NoError(t, sampler.AddStep(t.Context(), firstStep, 0))
		passTime(100 * time.Second)
		finishStep(t, sampler, firstStep)
		assert.EqualValues(t, 102, g.calls.Load())
		assert.EqualValues(t, 91, sampler.Stats().Dropped)
		assert.Equal(t, 1, log.Count("being dropped"))

		close(open)
		stored := sink.of(firstStep, "task")
		require.Len(t, stored, 11)
		assert.True(t, stored[10].Final, "the newest are kept")
		assert.Equal(t, 1, log.Count("dropped=91"))
		assert.ErrorContains(t, sampler.Close(), "91 profile samples were dropped")
	})
}

func TestSamplerBrokenSink(t *testing.T) {
	for want, before := range map[string]func(context.Context) error{
		"disk full":   func(context.Context) error { return errors.New("disk full") },
		"panic: oops": func(context.Context) error { panic("oops") },
		"too slow":    func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
	} {
		synctest.Test(t, func(t *testing.T) {
			sampler, log := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("task", clockGatherer(taskCPU)), Sink: &memorySink{before: before}})
			require.NoError(t, sampler.AddStep(t.Context(), firstStep, 1))
			passTime(time.Minute)
			assert.ErrorContains(t, sampler.Close(), want)
			synctest.Wait()
			assert.EqualValues(t, 6, sampler.Stats().Dropped)
			assert.Equal(t, 1, log.Count("WARN"))
		})
	}
}

func TestSamplerLifecycleErrors(t *testing.T) {
	sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf("task", clockGatherer(taskCPU))})
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Error(t, sampler.AddStep(t.Context(), jobstep.StepID{}, 1))
	assert.Error(t, sampler.AddStep(t.Context(), firstStep, -1))
	assert.Error(t, sampler.AddStep(t.Context(), firstStep, math.MaxInt))
	assert.ErrorIs(t, sampler.AddStep(cancelled, firstStep, 1), context.Canceled)
	require.NoError(t, sampler.AddStep(t.Context(), firstStep, 1), "the failed AddStep was undone")
	assert.ErrorIs(t, sampler.AddStep(t.Context(), firstStep, 1), fs.ErrExist)
	assert.Error(t, sampler.AddTask(firstStep, -1))

	_, err := sampler.Finish(cancelled, firstStep)
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, 1, finishStep(t, sampler, firstStep).Usage.Len(), "the step was kept")
	_, err = sampler.Finish(t.Context(), firstStep)
	assert.ErrorIs(t, err, fs.ErrNotExist)

	require.NoError(t, sampler.Close())
	require.NoError(t, sampler.Close())
	assert.ErrorIs(t, sampler.AddStep(t.Context(), firstStep, 1), fs.ErrClosed)
	_, err = sampler.State(firstStep)
	assert.ErrorIs(t, err, fs.ErrClosed)
}

// TestSamplerUnderContention races steps against ticks, on the real clock.
func TestSamplerUnderContention(t *testing.T) {
	var joules atomic.Uint64
	node := gathererOf(func(_ context.Context, _ jobstep.Target, usage *jobstep.Usage) error {
		usage.Set(nodeJoules, joules.Add(1))
		return nil
	}, nodeJoules)
	sink := &memorySink{}
	sampler, _ := startSampler(t, jobstep.SamplerConfig{
		Sources: slices.Concat(sourceOf("task", clockGatherer(taskCPU)), sourceOf("energy", node)),
		Sink:    sink, Interval: time.Millisecond, Timeout: time.Minute, QueueSize: 1 << 20,
	})
	var totals sync.Map
	var managers sync.WaitGroup
	for job := range 8 {
		managers.Go(func() {
			for step := range 25 {
				id := jobstep.MustStepID(fmt.Sprint(job, ".", step))
				assert.NoError(t, sampler.AddStep(t.Context(), id, 1))
				time.Sleep(time.Millisecond)
				assert.NoError(t, sampler.AddTask(id, 5))
				_, err := sampler.State(id)
				assert.NoError(t, err)
				summary, err := sampler.Finish(t.Context(), id)
				assert.NoError(t, err)
				totals.Store(id, summary.Stats[nodeJoules.Name].Total)
			}
		})
	}
	managers.Wait()
	require.NoError(t, sampler.Close())

	deltas, ended := map[jobstep.StepID]uint64{}, map[jobstep.StepID]bool{}
	for _, s := range sink.samples {
		if delta, ok := s.Delta.Get(nodeJoules); ok {
			require.False(t, ended[s.Step], "a sample follows the final one")
			deltas[s.Step] += delta
			ended[s.Step] = s.Final
		}
	}
	require.Len(t, deltas, 200)
	for id, sum := range deltas {
		total, _ := totals.Load(id)
		assert.Equal(t, total, sum)
		assert.True(t, ended[id])
	}
}

func TestTasksThatHangStarveNoOther(t *testing.T) {
	for _, hung := range [][]int{{jobstep.WholeStep}, {0}, {3}, {0, 2}} {
		synctest.Test(t, func(t *testing.T) {
			var cpu atomic.Uint64
			g := gathererOf(func(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
				if cpu.Load() > 0 && slices.Contains(hung, target.Task) {
					<-ctx.Done()
					return ctx.Err()
				}
				usage.Set(taskCPU, cpu.Load())
				return nil
			}, taskCPU)
			sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: sourceOf(jobstep.TaskSource, g)})
			require.NoError(t, sampler.AddStep(t.Context(), firstStep, 4))
			cpu.Store(7)
			passTime(100 * time.Second)
			summary, err := sampler.Finish(t.Context(), firstStep)
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.Len(t, summary.Tasks, 4)
			for _, task := range summary.Tasks {
				value, _ := task.Usage.Get(taskCPU)
				assert.Equal(t, !slices.Contains(hung, task.Task), value == 7, "task %d while %v hang", task.Task, hung)
			}
			assert.EqualValues(t, 1, sampler.Stats().Outages)
		})
	}
}
