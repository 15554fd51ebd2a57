package jobstep_test

import (
	"context"
	"encoding/json"
	"io/fs"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

func attendedStep() jobstep.AttendedStep {
	return jobstep.AttendedStep{ID: firstStep, Host: "n1", Tasks: []int{4, 5}, Start: time.Now()}
}

func attend(t *testing.T, cfg jobstep.SamplerConfig, step jobstep.AttendedStep) (*jobstep.Sampler, jobstep.Attendance) {
	t.Helper()
	sampler, _ := startSampler(t, cfg)
	attendance, err := jobstep.Attendant(sampler).Attend(t.Context(), step)
	require.NoError(t, err)
	return sampler, attendance
}

func summarize(t *testing.T, attendance jobstep.Attendance) jobstep.Summary {
	t.Helper()
	summary, err := attendance.(jobstep.Summarizer).Summarize(t.Context())
	require.NoError(t, err)
	return summary
}

func TestSamplerAttendsThroughATakeover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := &memorySink{}
		cfg, step := jobstep.SamplerConfig{Sources: sourceOf("task", fallingRSS(900)), Sink: sink}, attendedStep()
		first, attendance := attend(t, cfg, step)
		passTime(time.Minute)
		state, err := attendance.(jobstep.StateSaver).State()
		require.NoError(t, err)
		attendance.(jobstep.Detacher).Detach()
		_, err = first.Summary(firstStep)
		assert.ErrorIs(t, err, fs.ErrNotExist)

		passTime(100 * time.Second)
		step.Recovered, step.State = true, state
		_, attendance = attend(t, cfg, step)
		passTime(40 * time.Second)
		summary := summarize(t, attendance)
		require.NoError(t, attendance.End(t.Context()))

		// Task 4 fell evenly from 905 to 705, and task 5 from 906 to 706.
		assert.Equal(t, jobstep.Stat{
			Max: 906, MaxTask: 5, Min: 905, MinTask: 4, Average: 905, Total: 1811, Count: 2,
			OverTime: jobstep.TimeAverage{Average: 806, Seconds: 400},
		}, summary.Stats[taskRSS.Name])
		assert.Zero(t, summary.Stats[taskCPU.Name].OverTime, "a counter has no level")
		assert.Empty(t, summary.Incomplete)

		samples := sink.of(firstStep, "task")
		line, err := json.Marshal(samples[len(samples)-1])
		require.NoError(t, err)
		assert.Contains(t, string(line), `"final":true,"uid":0,"host":"n1"}`)
	})
}

func TestTaskThatEndedBeforeItsFirstSampleHasNoLevels(t *testing.T) {
	rss, swap := cgroupacct.MemoryRSS, cgroupacct.MemorySwap
	statsOf := func(levels map[int]uint64) (stats map[string]jobstep.Stat) {
		synctest.Test(t, func(t *testing.T) {
			gather := func(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
				usage.Set(rss, levels[target.Task])
				usage.Set(swap, 0)
				usage.Set(taskCPU, 0)
				return nil
			}
			_, attendance := attend(t, jobstep.SamplerConfig{Sources: sourceOf("task", gathererOf(gather, rss, swap, taskCPU))}, attendedStep())
			passTime(time.Minute)
			stats = summarize(t, attendance).Stats
		})
		return stats
	}

	stats := statsOf(map[int]uint64{jobstep.WholeStep: 900, 5: 900})
	assert.Equal(t, jobstep.Stat{
		Max: 900, MaxTask: 5, Min: 900, MinTask: 5, Average: 900, Total: 900, Count: 1,
		OverTime: jobstep.TimeAverage{Average: 900, Seconds: 60},
	}, stats[rss.Name])
	assert.Equal(t, 1, stats[swap.Name].Count, "the task that ran did not swap")
	assert.Equal(t, 2, stats[taskCPU.Name].Count, "a counter is true after the end too")

	stats = statsOf(map[int]uint64{jobstep.WholeStep: 900})
	assert.NotContains(t, stats, rss.Name, "the sum of the tasks is no task's highest")
	assert.NotContains(t, stats, swap.Name)
}

func TestMeanLevelCoversOnlyTheTimeThatATaskRan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rss, swap, began := cgroupacct.MemoryRSS, cgroupacct.MemorySwap, time.Now()
		gather := func(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
			ends := map[int]time.Duration{4: 40 * time.Second, 5: 100 * time.Second}
			usage.Set(swap, 0)
			usage.Set(rss, 0)
			if age := time.Since(began); 0 < age && age < ends[target.Task] {
				usage.Set(rss, 900)
			}
			return nil
		}
		_, attendance := attend(t, jobstep.SamplerConfig{Sources: sourceOf("task", gathererOf(gather, rss, swap))}, attendedStep())
		passTime(time.Hour)
		stats := summarize(t, attendance).Stats
		assert.Equal(t, jobstep.TimeAverage{Average: 900, Seconds: 60}, stats[rss.Name].OverTime)
		assert.Equal(t, 2, stats[swap.Name].Count)
	})
}

func TestTakeoverWithoutGoodStateIsIncomplete(t *testing.T) {
	cfg, other := jobstep.SamplerConfig{Sources: savedSources(900)}, attendedStep()
	other.ID = secondStep
	_, attendance := attend(t, cfg, other)
	othersState, err := attendance.(jobstep.StateSaver).State()
	require.NoError(t, err)

	for _, state := range [][]byte{nil, []byte("{torn"), othersState} {
		step := attendedStep()
		step.Recovered, step.State = true, state
		_, attendance := attend(t, cfg, step)
		summary := summarize(t, attendance)
		assert.Equal(t, firstStep, summary.Step)
		assert.Len(t, summary.Tasks, 2)
		assert.Equal(t, []string{"task", "energy"}, summary.Incomplete)
	}
}

func TestEndAfterAFailedLaunchFreesTheID(t *testing.T) {
	sampler, failed := attend(t, jobstep.SamplerConfig{Sources: savedSources(900)}, attendedStep())
	require.NoError(t, failed.End(t.Context()))
	second, err := sampler.Attend(t.Context(), attendedStep())
	require.NoError(t, err)
	require.NoError(t, failed.End(t.Context()))
	_, err = sampler.Summary(firstStep)
	assert.NoError(t, err, "the first attendance cannot end the second")

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	summary, err := second.(jobstep.Summarizer).Summarize(ended)
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, []string{"task", "energy"}, summary.Incomplete)
}

func TestStatMerge(t *testing.T) {
	a := jobstep.Stat{Max: 40, MaxTask: 7, Min: 10, MinTask: 6, Average: 25, Total: 50, Count: 2, OverTime: jobstep.TimeAverage{Average: 10, Seconds: 30}}
	b := jobstep.Stat{Max: 40, MaxTask: 1, Min: 40, MinTask: 1, Average: 40, Total: 40, Count: 1, OverTime: jobstep.TimeAverage{Average: 30, Seconds: 10}}
	want := jobstep.Stat{Max: 40, MaxTask: 1, Min: 10, MinTask: 6, Average: 30, Total: 90, Count: 3, OverTime: jobstep.TimeAverage{Average: 15, Seconds: 40}}
	assert.Equal(t, want, a.Merge(b))
	assert.Equal(t, want, b.Merge(a))
	assert.Equal(t, a, jobstep.Stat{}.Merge(a).Merge(jobstep.Stat{}))

	const most = math.MaxUint64
	huge := jobstep.Stat{Max: most, Min: most, Average: most, Total: most, Count: 2}
	want = huge
	want.Count = 4
	assert.Equal(t, want, huge.Merge(huge))
}
