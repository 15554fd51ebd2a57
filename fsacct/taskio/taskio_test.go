package taskio_test

import (
	"bytes"
	"context"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

var (
	fakeStep = jobstep.AttendedStep{ID: jobstep.MustStepID("7.0"), Tasks: []int{4, 5}}
	oneWrite = fsacct.Counters{Writes: 1, WriteBytes: 7}
)

func task(number int) jobstep.Target { return jobstep.Target{Step: fakeStep.ID, Task: number} }

func TestFiguresReachRecordAndProfile(t *testing.T) {
	var kernel taskio.Fake
	g, profile := kernel.Open(taskio.Config{}), filepath.Join(t.TempDir(), "profile")
	sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: profile})
	require.NoError(t, err)
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{Sources: []jobstep.Source{{Name: g.Name(), Gatherer: g}}, Sink: sink})
	require.NoError(t, err)
	a := attend(t, g, fakeStep)
	sampled, err := sampler.Attend(t.Context(), fakeStep)
	require.NoError(t, err)

	kernel.Add(task(4), "nfs", fsacct.Counters{Reads: 3, ReadBytes: 96})
	kernel.Add(task(5), "nfs", oneWrite)
	kernel.Add(task(5), "lustre", oneWrite)
	require.NoError(t, jobstep.CheckGatherer(t.Context(), g, jobstep.CheckConfig{Target: task(4)}))
	split, err := g.FileSystems(task(5))
	require.NoError(t, err)
	assert.Equal(t, []taskio.FileSystem{{Type: "lustre", Device: "0:0", Total: oneWrite}, {Type: "nfs", Device: "0:0", Total: oneWrite}}, split)

	own, samplers := summarize(t, a), summarize(t, sampled)
	assert.Equal(t, fsacct.Counters{Reads: 3, ReadBytes: 96, Writes: 1, WriteBytes: 7}, countersIn(t, own.Usage, "nfs"))
	assert.Equal(t, oneWrite, countersIn(t, own.Tasks[1].Usage, "lustre"))
	assert.Zero(t, countersIn(t, own.Tasks[0].Usage, "lustre"))
	assert.Equal(t, own.Tasks[0].Usage.String(), samplers.Tasks[0].Usage.String())
	assert.Empty(t, own.Incomplete)
	assert.Empty(t, samplers.Incomplete)

	require.NoError(t, sampled.End(t.Context()))
	require.NoError(t, sampler.Close())
	require.NoError(t, sink.Close())
	lines, err := os.ReadFile(profile)
	require.NoError(t, err)
	assert.Contains(t, string(lines), `"nfs_task_read_bytes":96`)

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, a.End(cancelled))
	assert.ErrorIs(t, g.Gather(t.Context(), task(4), &jobstep.Usage{}), fs.ErrNotExist)
}

func TestGapIsMarkedAndLoggedOnce(t *testing.T) {
	var kernel taskio.Fake
	var log bytes.Buffer
	g := kernel.Open(taskio.Config{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))})
	a := attend(t, g, fakeStep)
	kernel.Add(task(4), "nfs", oneWrite)
	kernel.Miss("nfs")

	for _, number := range []int{jobstep.WholeStep, 4} {
		var usage jobstep.Usage
		require.ErrorIs(t, g.Gather(t.Context(), task(number), &usage), taskio.ErrIncomplete)
		assert.Equal(t, oneWrite, countersIn(t, usage, "nfs"))
		assert.Contains(t, usage.String(), "nfs_task_gaps=1")
		assert.Contains(t, usage.String(), "lustre_task_gaps=0")
	}
	assert.Equal(t, []string{"taskio"}, summarize(t, a).Incomplete)
	assert.Equal(t, 1, strings.Count(log.String(), "missed a probe"))
}

func TestMetadataWaitsAndMappingsAreEachTasksOwn(t *testing.T) {
	var kernel taskio.Fake
	var log bytes.Buffer
	g := kernel.Open(taskio.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	a := attend(t, g, fakeStep)
	calls := fsacct.Metadata{Opens: 1, Stats: 2, Removes: 3, NameChanges: 4}
	kernel.AddMetadata(task(4), "lustre", calls)
	kernel.AddWait(task(4), "lustre", time.Second)
	kernel.AddWait(task(5), "lustre", 2*time.Second)
	kernel.Mmap(task(5), "nfs")

	split, err := g.FileSystems(task(4))
	require.NoError(t, err)
	assert.Equal(t, []taskio.FileSystem{{Type: "lustre", Device: "0:0", Metadata: calls, Wait: time.Second}}, split)
	require.NoError(t, g.Gather(t.Context(), task(4), &jobstep.Usage{}))
	require.ErrorIs(t, g.Gather(t.Context(), task(5), &jobstep.Usage{}), taskio.ErrIncomplete)

	summary := summarize(t, a)
	assert.Equal(t, []string{"taskio"}, summary.Incomplete)
	assert.Subset(t, strings.Fields(summary.Usage.String()), []string{
		"lustre_task_opens=1", "lustre_task_stats=2", "lustre_task_removes=3", "lustre_task_name_changes=4",
		"lustre_task_wait_nanoseconds=3000000000", "lustre_task_gaps=0", "nfs_task_gaps=1",
	})
	assert.Contains(t, summary.Tasks[0].Usage.String(), "nfs_task_gaps=0")
	assert.Zero(t, metadataIn(t, summary.Tasks[1].Usage, "lustre"))
	assert.Equal(t, 1, strings.Count(log.String(), "mmap"))
}

func TestFileSystemsFindsAGapByItself(t *testing.T) {
	var kernel taskio.Fake
	g := kernel.Open(taskio.Config{})
	attend(t, g, fakeStep)
	kernel.Add(task(4), "nfs", oneWrite)
	kernel.Miss("nfs")
	split, err := g.FileSystems(task(4))
	assert.ErrorIs(t, err, taskio.ErrIncomplete)
	assert.Equal(t, []taskio.FileSystem{{Type: "nfs", Device: "0:0", Total: oneWrite}}, split)
}

func TestTakeOver(t *testing.T) {
	golden, err := os.ReadFile("testdata/golden/step-v1.json")
	require.NoError(t, err)
	for name, c := range map[string]struct {
		state      func(saved []byte) []byte
		incomplete bool
	}{
		"with the state":      {func(saved []byte) []byte { return saved }, false},
		"before any was kept": {func([]byte) []byte { return nil }, false},
		"with a gap in it":    {func([]byte) []byte { return golden }, true},
		"with a torn one":     {func(saved []byte) []byte { return saved[:20] }, true},
	} {
		var kernel taskio.Fake
		first := kernel.Open(taskio.Config{})
		a := attend(t, first, fakeStep)
		saved, err := a.(jobstep.StateSaver).State()
		require.NoError(t, err)
		a.(jobstep.Detacher).Detach()
		require.NoError(t, first.Close())
		kernel.Add(task(4), "nfs", oneWrite)

		step := fakeStep
		step.Recovered, step.State = true, c.state(saved)
		summary := summarize(t, attend(t, kernel.Open(taskio.Config{}), step))
		assert.Equal(t, oneWrite, countersIn(t, summary.Usage, "nfs"), name)
		assert.Equal(t, c.incomplete, len(summary.Incomplete) > 0, name)
		if bytes.Equal(step.State, golden) {
			assert.Contains(t, summary.Usage.String(), "lustre_task_gaps=0", "the golden state is sound")
		}
	}
}

func TestStepThatCannotBeCountedStillRuns(t *testing.T) {
	g := new(taskio.Fake).Open(taskio.Config{})
	require.NoError(t, g.Close())
	a := attend(t, g, fakeStep)
	summary, err := a.(jobstep.Summarizer).Summarize(t.Context())
	assert.ErrorIs(t, err, taskio.ErrIncomplete)
	assert.Equal(t, []string{"taskio"}, summary.Incomplete)
	assert.Zero(t, summary.Usage.Len(), "unknown is not zero")
	assert.NoError(t, a.End(t.Context()))
}

func TestNoneIsTheAutomaticChoice(t *testing.T) {
	registry, err := jobstep.NewRegistry(taskio.EBPFPlugin(taskio.Config{}), taskio.NonePlugin())
	require.NoError(t, err)
	g, choice, err := taskio.PluginType.Choose(t.Context(), registry, nil)
	require.NoError(t, err)
	assert.Equal(t, "none", choice.Plugin.Name)
	assert.Empty(t, g.Metrics())
	assert.Nil(t, attend(t, g, fakeStep))
	assert.NoError(t, g.Close())
}
