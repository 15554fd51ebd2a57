package cgroupacct_test

import (
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// detailSuite runs unchanged on the fake trees and on the real kernel.
var detailSuite = map[string]func(*world){
	"HugePages": hugePagesAreSeen, "BlockIO": blockIOBelongsToItsTask, "PidsPeak": pidsPeakOutlivesItsProcesses,
	"ThrottlingAndPressure": throttlingAndPressure,
}

func TestDetails(t *testing.T) {
	t.Parallel()
	for name, test := range detailSuite {
		t.Run(name, func(t *testing.T) { onFakes(t, test) })
	}
}

func TestKernelDetails(t *testing.T) {
	for name, test := range detailSuite {
		t.Run(name, func(t *testing.T) { test(kernelWorld(t)) })
	}
}

func sampleDetails(t *testing.T, step *cgroupacct.Step, task int) jobstep.Usage {
	t.Helper()
	var usage jobstep.Usage
	require.NoError(t, step.SampleDetails(task, &usage))
	return usage
}

func absent(t *testing.T, usage jobstep.Usage, m jobstep.Metric) {
	t.Helper()
	got, measured := usage.Get(m)
	assert.False(t, measured, "%s is %d", m.Name, got)
}

func hugePagesAreSeen(w *world) {
	t := w.T
	w.cfg.Details = true
	node := w.open()
	job, err := node.OpenJob(t.Context(), stepID.Job(), cgroupacct.JobConfig{})
	require.NoError(t, err)
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	if w.fake == nil {
		const pool = "/proc/sys/vm/nr_hugepages"
		before := w.read(pool)
		require.NoError(t, os.WriteFile(pool, []byte("4"), 0))
		defer func() { assert.NoError(t, os.WriteFile(pool, []byte(before), 0)) }()
		run(t, step, 0, "huge=8")
	} else {
		run(t, step, 0)
		w.fake.Set(stepID, 0, cgroupacct.HugePages, 8*mib)
	}
	run(t, step, 1)

	between(t, sampleDetails(t, step, 0), cgroupacct.HugePages, 8*mib, 8*mib)
	between(t, sampleDetails(t, step, 1), cgroupacct.HugePages, 0, 0)
	absent(t, sample(t, step, 0), cgroupacct.HugePages)
	var gathered, ofJob jobstep.Usage
	require.NoError(t, node.Gather(t.Context(), jobstep.Target{Step: stepID, Task: jobstep.WholeStep}, &gathered))
	between(t, gathered, cgroupacct.HugePages, 8*mib, 8*mib)
	require.NoError(t, job.SampleDetails(&ofJob))
	between(t, ofJob, cgroupacct.HugePages, 8*mib, 8*mib)
	require.NoError(t, job.Release(t.Context()))
	require.NoError(t, job.Sample(&ofJob))
	between(t, ofJob, cgroupacct.HugePages, 8*mib, 8*mib)
}

func blockIOBelongsToItsTask(w *world) {
	t := w.T
	w.cfg.Details = true
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	wait(t, step, 1, run(t, step, 1))
	if w.fake == nil {
		require.NoError(t, exec.Command("modprobe", "brd").Run())
		copyBlocks := exec.Command("dd", "if=/dev/ram0", "of=/dev/ram1", "iflag=direct", "oflag=direct", "bs=4096", "count=50")
		require.Zero(t, wait(t, step, 0, start(t, step, 0, copyBlocks)))
	} else {
		run(t, step, 0)
		w.fake.Set(stepID, 0, cgroupacct.BlockReads, 50)
		w.fake.Set(stepID, 0, cgroupacct.BlockReadBytes, 50*4096)
		w.fake.Set(stepID, 0, cgroupacct.BlockWrites, 50)
		w.fake.Set(stepID, 0, cgroupacct.BlockWriteBytes, 50*4096)
	}

	report := finish(t, step)
	state, err := step.State()
	require.NoError(t, err)
	saved, _, err := cgroupacct.ParseState(state)
	require.NoError(t, err)
	mayNotCount := w.fake == nil && w.layout != cgrouptest.V2 && w.linuxIsAtLeast(6, 1)
	for _, usage := range []jobstep.Usage{report.Tasks[0].Usage, report.Usage, saved.Usage} {
		if _, counted := usage.Get(cgroupacct.BlockReads); mayNotCount && !counted {
			absent(t, usage, cgroupacct.BlockReadBytes)
			continue
		}
		between(t, usage, cgroupacct.BlockReads, 50, 50)
		between(t, usage, cgroupacct.BlockReadBytes, 50*4096, 50*4096)
		if w.layout == cgrouptest.V2 {
			between(t, usage, cgroupacct.BlockWrites, 50, 50)
			between(t, usage, cgroupacct.BlockWriteBytes, 50*4096, 50*4096)
		} else {
			absent(t, usage, cgroupacct.BlockWriteBytes)
		}
	}
	idle, _ := report.Tasks[1].Usage.Get(cgroupacct.BlockReads)
	assert.Zero(t, idle)
}

func pidsPeakOutlivesItsProcesses(w *world) {
	t := w.T
	w.cfg.Details = true
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	for range 5 {
		start(t, step, 0, exec.Command("cat"))
	}
	usage := finish(t, step).Tasks[0].Usage
	// On v1 the thread that forks is inside for a moment, and would count.
	if w.linuxIsAtLeast(6, 1) && w.layout == cgrouptest.V2 {
		between(t, usage, cgroupacct.PidsPeak, 5, 5)
	} else {
		absent(t, usage, cgroupacct.PidsPeak)
	}
}

func throttlingAndPressure(w *world) {
	t := w.T
	w.cfg.Controllers = "cpu" // so that the task has a cpu.stat full of zeros
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUQuota: 0.2, CPUs: []int{0}}})
	first, second := start(t, step, 0, workload.Command("spin=100ms", "input")), start(t, step, 0, workload.Command("spin=100ms", "input"))
	w.pretend(func(tree *cgrouptest.Tree) {
		tree.Set(stepID, 0, cgroupacct.CPUThrottled, uint64(800*time.Millisecond))
		tree.Set(stepID, 0, cgroupacct.CPUThrottledPeriods, 10)
		tree.Set(stepID, 0, cgroupacct.CPUPressure, uint64(time.Second))
	})
	wait(t, step, 0, first)
	wait(t, step, 0, second)

	report := finish(t, step)
	between(t, report.Usage, cgroupacct.CPUThrottled, uint64(10*time.Millisecond), uint64(patient))
	between(t, report.Usage, cgroupacct.CPUThrottledPeriods, 1, 10000)
	absent(t, report.Tasks[0].Usage, cgroupacct.CPUThrottled)
	if w.layout == cgrouptest.V1 {
		absent(t, report.Usage, cgroupacct.CPUPressure)
	} else {
		between(t, report.Tasks[0].Usage, cgroupacct.CPUPressure, uint64(10*time.Millisecond), uint64(patient))
	}
}

func TestUnreadableDetailSparesTheReport(t *testing.T) {
	onFakes(t, func(w *world) {
		w.cfg.Details = true
		step, _ := w.madeUpStep(w.open())
		w.fake.Fail(cgrouptest.OpRead, "pids.peak", unix.EIO)
		var usage jobstep.Usage
		require.ErrorIs(w, step.SampleDetails(0, &usage), unix.EIO)
		value(w.T, usage, cgroupacct.MemoryCurrent)
		absent(w.T, finish(w.T, step).Usage, cgroupacct.PidsPeak)
	})
}

func TestKernelReaderCountsOOMKillsOfSubCgroups(t *testing.T) {
	w := kernelWorld(t)
	if w.layout == cgrouptest.V2 {
		mount := w.memoryTree().Mount
		require.NoError(t, unix.Mount("", mount, "", unix.MS_REMOUNT, "nsdelegate,memory_localevents"))
		defer func() { assert.NoError(t, unix.Mount("", mount, "", unix.MS_REMOUNT, "nsdelegate")) }()
	}
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{MemoryLimit: 32 * mib})
	require.Equal(t, 137, wait(t, step, 0, start(t, step, 0, workload.Command("touch=128"))))
	kills := value(t, sample(t, step, 0), cgroupacct.OOMKills)
	require.NotZero(t, kills)

	var usage jobstep.Usage
	require.NoError(t, openReader(t, w.find("step_0")...).SampleDetails(&usage))
	between(t, usage, cgroupacct.OOMKills, kills, kills)
}

func TestKernelSwap(t *testing.T) {
	if os.Getenv("KERNEL_LAB_SWAP") == "" {
		t.Skip("needs internal/lab/kernel-test --swap")
	}
	for name, c := range map[string]struct {
		conf   string
		limits cgroupacct.Limits
		status int
	}{
		"NoneIsGranted":     {"", cgroupacct.Limits{Memory: 32 * mib}, 137},
		"Outright":          {"", cgroupacct.Limits{Memory: 32 * mib, Swap: 128 * mib}, 0},
		"AllowedSwapSpace":  {"ConstrainRAMSpace=yes ConstrainSwapSpace=yes AllowedSwapSpace=400", cgroupacct.Limits{Memory: 32 * mib}, 0},
		"TooLittle":         {"ConstrainRAMSpace=yes ConstrainSwapSpace=yes AllowedSwapSpace=25", cgroupacct.Limits{Memory: 32 * mib}, 137},
		"ConstrainSwapIsNo": {"ConstrainSwapSpace=no", cgroupacct.Limits{Memory: 32 * mib}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			node, _ := choose(t, kernelWorld(t).cfg, confOf(t, c.conf))
			step := create(t, node, stepID, cgroupacct.StepConfig{Limits: c.limits})
			task := start(t, step, 0, workload.Command("touch=64", "print=ready", "input"))
			if c.status == 0 {
				require.Equal(t, "ready", task.line())
				assert.Eventually(t, func() bool {
					return value(t, sample(t, step, 0), cgroupacct.MemorySwap) >= 24*mib
				}, patient, 50*time.Millisecond)
			}
			assert.Equal(t, c.status, wait(t, step, 0, task))
		})
	}
}
