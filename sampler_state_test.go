package jobstep_test

import (
	"bytes"
	"context"
	"io/fs"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
)

// fallingRSS has tasks whose memory falls by one each second, and CPU time grows.
func fallingRSS(from uint64) jobstep.Gatherer {
	made := time.Now()
	return gathererOf(func(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
		seconds := uint64(time.Since(made) / time.Second)
		usage.Set(taskRSS, from+uint64(target.Task+1)-seconds)
		usage.Set(taskCPU, 1000-from+seconds)
		return nil
	}, taskRSS, taskCPU)
}

func savedSources(rss uint64) []jobstep.Source {
	return slices.Concat(sourceOf("task", fallingRSS(rss)), sourceOf("energy", clockGatherer(nodeJoules)))
}

func TestSamplerStateIsStable(t *testing.T) {
	golden, err := os.ReadFile("internal/testdata/golden/sampler-v1-integrals.json")
	require.NoError(t, err)
	synctest.Test(t, func(t *testing.T) {
		sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: savedSources(900)})
		require.NoError(t, sampler.AddStep(t.Context(), firstStep, 2))
		passTime(time.Minute)
		state, err := sampler.State(firstStep)
		require.NoError(t, err)
		assert.Equal(t, string(golden), string(state)+"\n")
	})
}

func TestSamplerRestore(t *testing.T) {
	state, err := os.ReadFile("internal/testdata/golden/sampler-v1.json")
	require.NoError(t, err)
	synctest.Test(t, func(t *testing.T) {
		passTime(5 * time.Minute)
		sink := &memorySink{}
		sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: savedSources(600), Sink: sink})
		id, err := sampler.Restore(t.Context(), state)
		require.NoError(t, err)
		_, err = sampler.Restore(t.Context(), state)
		assert.ErrorIs(t, err, fs.ErrExist)

		first := sink.of(id, "task")[0]
		assert.Equal(t, 4*time.Minute, first.Elapsed)
		assert.Equal(t, "cpu_nanoseconds=240", first.Delta.String(), "the profile carries on")

		passTime(10 * time.Second)
		summary := finishStep(t, sampler, id)
		assert.Equal(t, "rss_bytes=590 cpu_nanoseconds=410 energy_joules=70", summary.Usage.String())
		assert.EqualValues(t, 902, summary.Stats[taskRSS.Name].Max)
		assert.Equal(t, 310*time.Second, summary.End.Sub(summary.Start))
		assert.Equal(t, []string{"energy"}, summary.Incomplete, "it is no Baseliner")
	})

	sampler, _ := startSampler(t, jobstep.SamplerConfig{})
	for cut := range len(state) - 1 {
		_, err := sampler.Restore(t.Context(), state[:cut])
		require.ErrorIs(t, err, jobstep.ErrStateCorrupt)
	}
	_, err = sampler.Restore(t.Context(), bytes.Replace(state, []byte(`"version":1`), []byte(`"version":2`), 1))
	assert.ErrorIs(t, err, jobstep.ErrStateTooNew)

	id, err := sampler.Restore(t.Context(), state)
	require.NoError(t, err)
	summary := finishStep(t, sampler, id)
	assert.Equal(t, "rss_bytes=840 cpu_nanoseconds=160 energy_joules=60", summary.Usage.String(), "sources that are gone keep their values")
	assert.Equal(t, []string{"task", "energy"}, summary.Incomplete)
}
