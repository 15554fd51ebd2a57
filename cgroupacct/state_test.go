package cgroupacct_test

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// restart returns the one step that a new manager finds after a crash.
func (w *world) restart() *cgroupacct.Step {
	w.fake.Crash()
	steps, err := w.open().Recover(w.Context())
	require.NoError(w, err)
	require.Len(w, steps, 1)
	return steps[0]
}

// doomedStep belongs to a node that is never closed.
func (w *world) doomedStep() *cgroupacct.Step {
	node, err := cgroupacct.Open(w.cfg)
	require.NoError(w, err)
	step, _ := w.madeUpStep(node)
	return step
}

func marshal(t *testing.T, step *cgroupacct.Step) []byte {
	state, err := step.State()
	require.NoError(t, err)
	return state
}

func TestSampledPeakSurvivesARestart(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{NoPeakFile: true})
	step := w.doomedStep()
	w.fake.SetMemory(stepID, 0, 30*mib)
	sample(t, step, 0)
	state := marshal(t, step)
	w.fake.SetMemory(stepID, 0, 10*mib)
	w.fake.SetMemory(stepID, 1, 7*mib)

	step = w.restart()
	require.NoError(t, step.Restore(state))
	report := finish(t, step)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 30*mib, 30*mib)
	between(t, report.Tasks[1].Usage, cgroupacct.MemoryPeak, 7*mib, 7*mib)
}

func TestOOMKillsOutliveTheirCgroup(t *testing.T) {
	onFakes(t, func(w *world) {
		step := w.doomedStep()
		w.fake.OOMKill(stepID, 0)
		sample(w.T, step, 0)
		state := marshal(w.T, step)
		for _, dir := range w.find("task_0") {
			require.NoError(w, cgroupfs.RemoveTree(w.Context(), w.sys, dir))
		}
		w.fake.OOMKill(stepID, 1)

		step = w.restart()
		require.NoError(w, step.Restore(state))
		report := finish(w.T, step)
		between(w.T, report.Tasks[0].Usage, cgroupacct.OOMKills, 1, 1)
		between(w.T, report.Usage, cgroupacct.OOMKills, 2, 2)
	})
}

func TestCrashDuringRemoveKeepsTheLastReading(t *testing.T) {
	onFakes(t, func(w *world) {
		step := w.doomedStep()
		w.fake.Set(stepID, 1, cgroupacct.MemoryCache, 9*mib)
		w.fake.Set(stepID, 1, cgroupacct.CPUUser, 2e9)
		want := finish(w.T, step)
		state := marshal(w.T, step)
		restore := w.fake.Fail(cgrouptest.OpRmdir, w.find("step_0")[0][1:], errInjected)
		require.ErrorIs(w, step.Remove(w.Context()), errInjected)
		restore()

		step = w.restart()
		require.NoError(w, step.Restore(state))
		assert.Equal(w, want, finish(w.T, step))
		parsed, finished, err := cgroupacct.ParseState(state)
		require.NoError(w, err)
		assert.True(w, finished)
		assert.Equal(w, want, parsed)
	})
}

func TestBadStateChangesNothing(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	node := w.open()
	step, _ := w.madeUpStep(node)
	state := marshal(t, step)
	for length := range state {
		require.ErrorIs(t, step.Restore(state[:length]), jobstep.ErrStateCorrupt)
	}
	require.ErrorIs(t, step.Restore(bytes.Replace(state, []byte(`"version":1`), []byte(`"version":2`), 1)), jobstep.ErrStateTooNew)
	other := create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{})
	require.ErrorContains(t, other.Restore(state), "the state of step 7.0")
	assert.Empty(t, other.Tasks())
}

// The golden files are what users have stored. Add to them; never change them.
func TestGoldenFiles(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	step, _ := w.madeUpStep(w.open())
	for m, n := range map[jobstep.Metric]uint64{
		cgroupacct.MemoryRSS: 1<<53 + 1, cgroupacct.MemoryCache: 4096, cgroupacct.MajorFaults: 3,
		cgroupacct.CPUUser: 2e9, cgroupacct.CPUSystem: 5e8,
	} {
		w.fake.Set(stepID, 1, m, n)
	}
	w.fake.OOMKill(stepID, 0)
	want := finish(t, step)
	written, err := json.Marshal(want)
	require.NoError(t, err)

	stored, err := os.ReadFile("testdata/golden/report-1.json")
	require.NoError(t, err)
	assert.Equal(t, string(bytes.TrimSpace(stored)), string(written))
	var decoded cgroupacct.Report
	require.NoError(t, json.Unmarshal(stored, &decoded))
	between(t, decoded.Usage, cgroupacct.MemoryPeak, 1<<53+4097, 1<<53+4097)

	stored, err = os.ReadFile("testdata/golden/state-1.json")
	require.NoError(t, err)
	parsed, _, err := cgroupacct.ParseState(stored)
	require.NoError(t, err)
	assert.Equal(t, want, parsed)
}

func TestGoldenStateHasTheLimits(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	step, _ := w.madeUpStep(w.open())
	stored, err := os.ReadFile("testdata/golden/state-1-limits.json")
	require.NoError(t, err)
	require.NoError(t, step.Restore(stored))
	assert.Equal(t, tight, step.Limits())
}

func FuzzParseState(f *testing.F) {
	stored, err := os.ReadFile("testdata/golden/state-1.json")
	require.NoError(f, err)
	f.Add(stored)
	f.Fuzz(func(t *testing.T, data []byte) {
		report, _, err := cgroupacct.ParseState(data)
		if err != nil {
			require.Regexp(t, "torn or corrupt|newer release", err.Error())
		}
		for _, task := range report.Tasks {
			require.GreaterOrEqual(t, task.Task, 0)
		}
	})
}

func TestTaskThatACrashLeftHalfMadeIsMeasuredWhole(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V1})
	w.doomedStep()
	for _, dir := range w.fake.StepDirs(stepID) {
		if strings.Contains(dir, "memory") {
			w.fake.Mkdir(dir + "/task_9")
		}
	}
	step := w.restart()
	require.NoError(t, step.Attach(t.Context(), 9, w.fake.Spawn()))
	w.fake.Set(stepID, 9, cgroupacct.CPUUser, 1e9)
	between(t, sample(t, step, 9), cgroupacct.CPUUser, 1e9, 1e9)
	finish(t, step)
}
