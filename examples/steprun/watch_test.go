package main

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWatch(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "progress")
	require.NoError(t, os.WriteFile(path, nil, 0o644))
	p := steprun(t, "-watch", path, "-watch-every", "20ms", "-watch-misses", "3", "--", "sleep", "600")
	p.exits(exitStalled)
	assert.Regexp(t, "killing the step: .*progress.*stalled", p.stderr.String())
	value(t, p.report().Usage, cgroupacct.MemoryPeak)

	steprun(t, "-watch", path, "-watch-every", "1h", "--", "sh", "-c", "exit 7").exits(7)
}

func TestWatchCPU(t *testing.T) {
	t.Parallel()
	p := steprun(t, "-watch-cpu", "-watch-every", "100ms", "-watch-misses", "3", "--", "sleep", "600")
	p.exits(exitStalled)
	assert.Equal(t, jobstep.StepStalled, p.report().State)

	p = steprun(t, "-set", "JobAcctGatherType=none", "-watch-cpu", "--", "echo", "started")
	assert.Empty(t, p.exits(exitFailed))
	assert.Contains(t, p.stderr.String(), "-watch-cpu needs CPU time")
}

func TestDefaultAllowanceSuitsNetworkFileSystems(t *testing.T) {
	o, err := parseOptions([]string{"-watch", "log", "true"})
	require.NoError(t, err)
	assert.GreaterOrEqual(t, o.watch.every*time.Duration(o.watch.misses), 3*time.Minute)
	assert.False(t, o.watch.blameUnseen)
}

func TestWatchNamesTheFileThatItsUserMeans(t *testing.T) {
	for typed, want := range map[string]string{"/out-%j.%s.%t": "/out-42.batch.7", "/%%t-%2t": "/%t-07", "/50%/x": "/50%/x"} {
		assert.Equal(t, want, mustParse(t, "-watch", typed, "-id", "42.batch", "-first-task", "7", "true").watch.path)
	}
	_, err := parseOptions([]string{"-watch", "out-%t", "-n", "2", "true"})
	require.ErrorContains(t, err, "type a task's number, such as 0")
	_, err = parseOptions([]string{"-watch", "-watch-cpu", "true"})
	require.ErrorContains(t, err, "want a file's name")
}
