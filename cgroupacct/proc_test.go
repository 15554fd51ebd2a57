package cgroupacct_test

import (
	"errors"
	"os"
	"os/exec"
	"runtime/pprof"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func linuxNode(t *testing.T) *cgroupacct.Node {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(t, err)
	return closing(t, node)
}

func TestLinuxSharesTheSuite(t *testing.T) {
	t.Parallel()
	for name, check := range map[string]func(*testing.T, *cgroupacct.Node){
		"Signal": checkSignalReachesDaemons, "Kill": checkKillEndsAForkingTree, "Gatherer": checkGatherer,
		"WaitEmpty": checkWaitEmpty,
	} {
		t.Run(name, func(t *testing.T) { check(t, linuxNode(t)) })
	}
}

func TestLinuxMemory(t *testing.T) {
	t.Parallel()
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	run(t, step, 0)
	hungry := start(t, step, 1, workload.Command("touch=128", "daemon=touch=128+print=ready+sleep", "input"))
	require.Equal(t, "ready", hungry.line())
	require.Eventually(t, func() bool {
		rss, _ := sample(t, step, 1).Get(cgroupacct.MemoryRSS)
		return rss >= 256*mib
	}, patient, 10*time.Millisecond, "the daemon counts too")

	report := finish(t, step)
	assert.Equal(t, "jobacct_gather/linux", report.Accounting)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 1, 100*mib)
	between(t, report.Tasks[1].Usage, cgroupacct.MemoryPeak, 256*mib, 512*mib)
	between(t, report.Usage, cgroupacct.MemoryPeakIsSampled, 1, 1)
	between(t, report.Usage, cgroupacct.MemoryCurrent, 0, 0)
	for _, m := range []jobstep.Metric{cgroupacct.OOMKills, cgroupacct.MemoryCache} {
		_, measured := report.Usage.Get(m)
		assert.False(t, measured, m.Name)
	}
}

func TestLinuxCountsCPUTimeOnce(t *testing.T) {
	t.Parallel()
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	spin := workload.Command("spin=150ms", "print=ready", "sleep=150ms")
	task := start(t, step, 0, exec.Command("sh", append([]string{"-c", `"$@"; "$@"; cat`, "sh"}, spin.Args...)...))
	for range 2 {
		require.Equal(t, "ready", task.line())
		sample(t, step, 0)
	}
	wait(t, step, 0, task)
	got := cpuTimeOf(t, finish(t, step).Usage)
	assert.InDelta(t, task.ProcessState.UserTime()+task.ProcessState.SystemTime(), got, float64(20*time.Millisecond))
	assert.GreaterOrEqual(t, got, 300*time.Millisecond)
}

func cpuTimeOf(t *testing.T, usage jobstep.Usage) time.Duration {
	return time.Duration(value(t, usage, cgroupacct.CPUUser) + value(t, usage, cgroupacct.CPUSystem))
}

// A parent that is killed together with its child never reaps it.
func TestLinuxKillLosesNoUsage(t *testing.T) {
	t.Parallel()
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	task := start(t, step, 0, workload.Command("run=spin=300ms", "run=touch=128+spin=300ms+print=ready+sleep"))
	require.Equal(t, "ready", task.line())
	require.NoError(t, step.Kill(t.Context()))
	wait(t, step, 0, task)
	report := finish(t, step)
	assert.GreaterOrEqual(t, cpuTimeOf(t, report.Usage), 550*time.Millisecond)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 128*mib, 256*mib)
}

func TestLinuxKeepsTheTimeOfChildrenThatNobodyReaps(t *testing.T) {
	t.Parallel()
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	const child = "run=spin=300ms+until-usr1"
	task := start(t, step, 0, workload.Command("noreap", child, child, "print=done", "input"))
	for range 2 {
		pid, err := strconv.Atoi(task.line())
		require.NoError(t, err)
		require.NoError(t, step.Signal(t.Context(), 0)) // has it look, however lately it did
		require.NoError(t, syscall.Kill(pid, syscall.SIGUSR1))
	}
	require.Equal(t, "done", task.line())
	wait(t, step, 0, task)
	assert.GreaterOrEqual(t, cpuTimeOf(t, finish(t, step).Usage), 550*time.Millisecond)
}

func TestLinuxAttach(t *testing.T) {
	t.Parallel()
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	task := launchTask(t, workload.Command("spin=200ms", "print=ready", "sleep"), (*exec.Cmd).Start)
	require.Equal(t, "ready", task.line())
	require.NoError(t, step.Attach(t.Context(), 0, task.Process.Pid))
	require.ErrorIs(t, step.Attach(t.Context(), 1, 1<<23), syscall.ESRCH)
	require.ErrorContains(t, step.Attach(t.Context(), 1, os.Getpid()), "the manager itself")
	between(t, finish(t, step).Usage, cgroupacct.CPUUser, 0, uint64(100*time.Millisecond))
	task.outputEnds()
}

func TestLinuxRefusesWhatItCannotDo(t *testing.T) {
	t.Parallel()
	node := linuxNode(t)
	for _, cfg := range []cgroupacct.StepConfig{{MemoryLimit: 32 * mib}, {Limits: cgroupacct.Limits{CPUs: []int{0}}}} {
		_, err := node.Create(t.Context(), stepID, cfg)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
	}
	_, err := node.Recover(t.Context())
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

// Left to itself, package os spends a descriptor and a thread on each command.
func TestMoreCommandsThanDescriptors(t *testing.T) {
	if childRole() == "" {
		passes(t, child(t, "limited"))
		return
	}
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 256, Max: 256}))
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	var tasks sync.WaitGroup
	for task := range 1300 {
		cmd := exec.Command("sleep", "600")
		require.NoError(t, step.Start(t.Context(), task, cmd))
		tasks.Go(func() {
			status, err := step.Wait(task, cmd)
			assert.NoError(t, err)
			assert.Equal(t, 137, status)
		})
	}
	assert.Less(t, pprof.Lookup("threadcreate").Count(), 1200)
	require.NoError(t, step.Kill(t.Context()))
	tasks.Wait()
}
