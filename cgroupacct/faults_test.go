package cgroupacct_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// The tests here need a host that misbehaves on demand.

var errInjected = errors.New("injected")

// madeUpStep has tasks 0 and 1, each with a made-up process.
func (w *world) madeUpStep(node *cgroupacct.Node) (step *cgroupacct.Step, pids []int) {
	step = create(w.T, node, stepID, cgroupacct.StepConfig{})
	for task := range 2 {
		pids = append(pids, w.fake.Spawn())
		require.NoError(w, step.Attach(w.Context(), task, pids[task]))
	}
	return step, pids
}

func TestFailedCreateUndoesItself(t *testing.T) {
	onFakes(t, func(w *world) {
		node := w.open()
		before := w.newCgroups()
		faults := map[cgrouptest.Op][]string{
			cgrouptest.OpMkdir: {"jobstep", "uid_*", "job_*", "step_*"},
			cgrouptest.OpWrite: {"uid_*", "step_*", "step_*/memory.*", "step_*/cpuset.mems", "uid_*/cgroup.*"},
		}
		if w.layout != cgrouptest.V2 {
			faults[cgrouptest.OpLock] = []string{"cpuset"}
			faults[cgrouptest.OpMkdir] = append(faults[cgrouptest.OpMkdir], "cpuset/jobstep/uid_*/job_*")
		}
		for op, patterns := range faults {
			for _, pattern := range patterns {
				restore := w.fake.Fail(op, pattern, errInjected)
				_, err := node.Create(w.Context(), stepID, cgroupacct.StepConfig{MemoryLimit: mib, Limits: cgroupacct.Limits{CPUs: []int{0}, MemoryNodes: []int{0}}})
				restore()
				require.ErrorIs(w, err, errInjected, "%s %s", op, pattern)
				require.ElementsMatch(w, before, w.newCgroups(), "%s %s", op, pattern)
			}
		}
		create(w.T, node, stepID, cgroupacct.StepConfig{})
	})
}

func TestFailedAttachPutsTheProcessBack(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V1})
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	pid := w.fake.Spawn()
	before := w.read(fmt.Sprintf("/proc/%d/cgroup", pid))
	w.fake.Fail(cgrouptest.OpWrite, "freezer/*/*/*/*/*/*/task_0/cgroup.procs", syscall.EINVAL)
	require.ErrorIs(t, step.Attach(t.Context(), 0, pid), syscall.EINVAL)
	assert.Equal(t, before, w.read(fmt.Sprintf("/proc/%d/cgroup", pid)))
	assert.Empty(t, w.find("task_0"))
}

func TestFailuresCanBeRetried(t *testing.T) {
	onFakes(t, func(w *world) {
		step, _ := w.madeUpStep(w.open())
		restore := w.fake.Fail(cgrouptest.OpStart, "task_2", errInjected)
		require.ErrorIs(w, step.Start(w.Context(), 2, workload.Command()), errInjected)
		assert.Empty(w, w.find("task_2"))
		restore()

		w.fake.SetMemory(stepID, 1, 5*mib)
		restore = w.fake.Fail(cgrouptest.OpRead, "task_1/memory.stat", errInjected)
		report, err := step.Finish(w.Context())
		require.ErrorIs(w, err, errInjected)
		between(w.T, report.Tasks[1].Usage, cgroupacct.MemoryPeak, 5*mib, 5*mib)
		_, measured := report.Tasks[1].Usage.Get(cgroupacct.MemoryRSS)
		assert.False(w, measured)
		restore()
		assert.Equal(w, 12, finish(w.T, step).Tasks[1].Usage.Len())

		for _, pattern := range []string{"task_1", "job_7"} {
			restore = w.fake.Fail(cgrouptest.OpRmdir, pattern, errInjected)
			require.ErrorIs(w, step.Remove(w.Context()), errInjected)
			restore()
		}
		require.NoError(w, step.Remove(w.Context()))
	})
}

func TestUnkillableProcessIsNamed(t *testing.T) {
	onFakes(t, func(w *world) {
		w.cfg.KillTimeout = 20 * time.Millisecond
		step, pids := w.madeUpStep(w.open())
		w.fake.SetUnkillable(pids[1])
		checkUnkillable(w.T, step, pids[1], fmt.Sprintf(`alive after SIGKILL: pid %d "task" in state D (state D, or I on Lustre, `, pids[1]))
		require.ErrorIs(w, step.Kill(w.Context()), context.DeadlineExceeded, "KillTimeout stands in for a deadline")
		w.fake.ExitProcess(pids[1])
		ctx, cancel := context.WithTimeout(w.Context(), patient)
		defer cancel()
		require.NoError(w, step.Remove(ctx))
	})
}

func checkUnkillable(t *testing.T, step *cgroupacct.Step, pid int, name string) {
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	report, finishErr := step.Finish(ctx)
	assert.Equal(t, 12, plainMetrics(report.Usage), "the usage is read all the same")
	ctx, cancel = context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	for _, err := range []error{finishErr, step.Remove(ctx)} {
		unkillable, ok := errors.AsType[*cgroupacct.UnkillableError](err)
		require.True(t, ok, "%v", err)
		assert.Equal(t, []int{pid}, unkillable.Pids)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorContains(t, err, name)
	}
}

func TestV2WithoutPeakOrKillFiles(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{NoPeakFile: true, NoKillFile: true})
	step, pids := w.madeUpStep(w.open())
	for _, bytes := range []uint64{10, 30, 20} {
		w.fake.SetMemory(stepID, 0, bytes*mib)
		sample(t, step, 0)
	}
	w.fake.SetMemory(stepID, 1, 5*mib) // never sampled until Finish

	report := finish(t, step)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 30*mib, 30*mib)
	between(t, report.Tasks[1].Usage, cgroupacct.MemoryPeak, 5*mib, 5*mib)
	between(t, report.Usage, cgroupacct.MemoryPeak, 30*mib, 30*mib)
	between(t, report.Usage, cgroupacct.MemoryPeakIsSampled, 1, 1)
	assert.Equal(t, []syscall.Signal{syscall.SIGKILL}, w.fake.Signals(pids[0]))
}

func TestKillTakesALastLookAtASampledPeak(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{NoPeakFile: true})
	step, _ := w.madeUpStep(w.open())
	w.fake.SetMemory(stepID, 0, 30*mib)
	w.fake.SetMemory(stepID, 1, 5*mib)
	require.NoError(t, step.Kill(t.Context()))

	report := finish(t, step)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 30*mib, 30*mib)
	between(t, report.Usage, cgroupacct.MemoryPeak, 35*mib, 35*mib)
}

func TestBadArguments(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	node := w.open()
	for want, cfg := range map[string]cgroupacct.StepConfig{
		"is a unit missing":    {MemoryLimit: 32},
		"use 0 for none":       {MemoryLimit: 1 << 63},
		"needs a memory limit": {Limits: cgroupacct.Limits{Swap: mib}},
		"LeaderJob":            {LeaderJob: "../x"},
		"numbered from 0":      {Limits: cgroupacct.Limits{CPUs: []int{-1}}},
		"memory nodes 1 are":   {Limits: cgroupacct.Limits{MemoryNodes: []int{1}}},
		"means no user":        {UID: 1<<32 - 1},
	} {
		_, err := node.Create(t.Context(), stepID, cfg)
		assert.ErrorContains(t, err, want)
	}
	_, err := node.Create(t.Context(), jobstep.StepID{}, cgroupacct.StepConfig{})
	require.ErrorContains(t, err, "the id is empty")
	require.ErrorContains(t, create(t, node, stepID, cgroupacct.StepConfig{}).Start(t.Context(), -1, workload.Command()), "numbered from 0")

	for _, prefix := range []string{"/", "..", "a/../../b", "a\nb", "jobstep.manager"} {
		w.cfg.Prefix = prefix
		_, err := cgroupacct.Open(w.cfg)
		assert.ErrorContains(t, err, "prefix", prefix)
	}
}

// Whatever the tasks use, every layout reports what a plain model does.
func TestMetricsMeanTheSameEverywhere(t *testing.T) {
	t.Parallel()
	seeded.Check(t, func(r *rapid.T) {
		w := fakeWorld(t, cgrouptest.Config{Layout: rapid.SampledFrom(layouts).Draw(r, "layout")})
		step, _ := w.madeUpStep(w.open())
		var rss, cache, kills, peak [3]uint64 // tasks 0 and 1, then the step
		for range rapid.IntRange(1, 12).Draw(r, "changes") {
			task, n := rapid.IntRange(0, 1).Draw(r, "task"), rapid.Uint64Range(0, 1<<40).Draw(r, "value")
			switch rapid.IntRange(0, 2).Draw(r, "what") {
			case 0:
				rss[task] = n
				w.fake.SetMemory(stepID, task, n)
			case 1:
				cache[task] = n
				w.fake.Set(stepID, task, cgroupacct.MemoryCache, n)
			case 2:
				kills[task] += n
				w.fake.Set(stepID, task, cgroupacct.OOMKills, kills[task])
			}
			rss[2], cache[2], kills[2] = rss[0]+rss[1], cache[0]+cache[1], kills[0]+kills[1]
			for i, task := range []int{0, 1, jobstep.WholeStep} {
				peak[i] = max(peak[i], rss[i]+cache[i])
				usage := sample(t, step, task)
				for m, want := range map[jobstep.Metric]uint64{
					cgroupacct.MemoryCurrent: rss[i] + cache[i], cgroupacct.MemoryPeak: peak[i], cgroupacct.MemoryRSS: rss[i],
					cgroupacct.MemoryCache: cache[i], cgroupacct.MemoryWorkingSet: rss[i], cgroupacct.OOMKills: kills[i],
				} {
					require.Equal(r, want, value(t, usage, m), "%s of task %d", m.Name, task)
				}
			}
		}
	})
}
