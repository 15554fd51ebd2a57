package jobstep_test

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
)

func TestJSONLProfileMatchesGolden(t *testing.T) {
	path := filepath.Join(t.TempDir(), "profile.jsonl")
	synctest.Test(t, func(t *testing.T) {
		sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: path})
		require.NoError(t, err)
		// One source after the other, since the order of two is not fixed.
		for _, source := range savedSources(900) {
			sampler, _ := startSampler(t, jobstep.SamplerConfig{Sources: []jobstep.Source{source}, Sink: sink})
			require.NoError(t, sampler.AddStep(t.Context(), secondStep, 1))
			passTime(31500 * time.Millisecond)
			finishStep(t, sampler, secondStep)
			require.NoError(t, sampler.Close())
		}
		require.NoError(t, sink.Close())
		require.NoError(t, sink.Close())
		assert.ErrorIs(t, sink.Write(t.Context(), make([]jobstep.Sample, 1)), fs.ErrClosed)
	})
	written, err := os.ReadFile(path)
	require.NoError(t, err)
	golden, err := os.ReadFile("internal/testdata/golden/profile-v1.jsonl")
	require.NoError(t, err)
	assert.Equal(t, string(golden), string(written))

	for line := range strings.Lines(string(golden)) {
		var sample jobstep.Sample
		require.NoError(t, json.Unmarshal([]byte(line), &sample))
		again, err := json.Marshal(sample)
		require.NoError(t, err)
		assert.Equal(t, line, string(again)+"\n")
	}
}

func TestJSONLContinuesATornProfile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "profile.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(`{"time":`), 0o644))
	sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: path})
	require.NoError(t, err)
	defer sink.Close()
	sample := jobstep.Sample{Step: firstStep}
	sample.Usage.Set(taskCPU, 1<<64-1)
	for range 2 {
		require.NoError(t, sink.Write(t.Context(), []jobstep.Sample{sample}))
	}
	written, err := os.ReadFile(path)
	require.NoError(t, err)
	lines := strings.Split(string(written), "\n")
	require.Len(t, lines, 4)
	assert.Equal(t, `{"time":`, lines[0])
	assert.Contains(t, lines[1], `"cpu_nanoseconds":18446744073709551615`)
	assert.Equal(t, lines[1], lines[2])
}

func TestJSONLReopensForRotation(t *testing.T) {
	path := filepath.Join(t.TempDir(), "profile.jsonl")
	sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: path})
	require.NoError(t, err)
	write := func() { require.NoError(t, sink.Write(t.Context(), []jobstep.Sample{{Step: firstStep}})) }
	write()
	require.NoError(t, os.Rename(path, path+".1"))
	require.NoError(t, os.Mkdir(path, 0o755))
	assert.ErrorContains(t, sink.Reopen(), path)
	write()
	require.NoError(t, os.Remove(path))
	require.NoError(t, sink.Reopen())
	write()
	require.NoError(t, sink.Close())
	assert.ErrorIs(t, sink.Reopen(), fs.ErrClosed)

	for name, lines := range map[string]int{path + ".1": 2, path: 1} {
		written, err := os.ReadFile(name)
		require.NoError(t, err)
		assert.Equal(t, lines, strings.Count(string(written), "}\n"), name)
	}
}

func TestSinkChoice(t *testing.T) {
	registry, err := jobstep.NewRegistry(jobstep.NoSinkPlugin(), jobstep.JSONLPlugin(jobstep.JSONLConfig{}))
	require.NoError(t, err)
	choose := func(name, file string) (string, error) {
		var conf jobstep.Conf
		conf.Set("AcctGatherProfileType", name)
		conf.Set("ProfileJSONLFile", file)
		sink, choice, err := jobstep.SinkPluginType.Choose(t.Context(), registry, &conf)
		if err != nil {
			return "", err
		}
		return choice.Plugin.Name, sink.Close()
	}
	file := filepath.Join(t.TempDir(), "p.jsonl")
	for _, c := range [][3]string{{"", "", "none"}, {"", file, "jsonl"}, {"none", file, "none"}} {
		name, err := choose(c[0], c[1])
		assert.NoError(t, err)
		assert.Equal(t, c[2], name)
	}
	_, err = choose("jsonl", "")
	assert.ErrorContains(t, err, "set ProfileJSONLFile")
	_, err = choose("", filepath.Join(t.TempDir(), "missing/p.jsonl"))
	assert.ErrorIs(t, err, fs.ErrNotExist, "a profile that was asked for does not fall back to none")
}
