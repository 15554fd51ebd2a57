package cgroupacct_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// suite runs unchanged on the fake trees and on the real kernel.
var suite = map[string]func(*world){
	"PeakBelongsToItsTask":      peakBelongsToItsTask,
	"CPUTime":                   cpuTime,
	"OOMKill":                   oomKill,
	"Names":                     names,
	"Prefixes":                  prefixes,
	"Ownership":                 ownership,
	"Cpuset":                    cpuset,
	"SignalReachesDaemons":      signalReachesDaemons,
	"KillEndsAForkingTree":      killEndsAForkingTree,
	"StopWaitsForAStart":        stopWaitsForAStart,
	"CommandLeavesItsCgroup":    signalsFollowACommandOutOfItsCgroup,
	"WaitEmpty":                 waitEmpty,
	"Attach":                    attach,
	"FailedStartLeavesNothing":  failedStartLeavesNothing,
	"RemoveSparesOtherSteps":    removeSparesOtherSteps,
	"RemoveTakesJobsOwnCgroups": removeTakesJobsOwnCgroups,
	"HeldLock":                  heldLock,
	"ExistingStep":              existingStep,
	"FinishIsRepeatable":        finishIsRepeatable,
	"Close":                     closeKeepsOnlyWhatMatters,
	"CloseWithKeepForRecovery":  closeKeepsFinishedStepsForRecovery,
	"Recover":                   recoverSteps,
	"RecoverHalfMadeStep":       recoverHalfMadeStep,
	"ManyGoroutines":            manyGoroutines,
	"IsAGatherer":               isAGatherer,
}

func TestSuite(t *testing.T) {
	t.Parallel()
	for name, test := range suite {
		t.Run(name, func(t *testing.T) { onFakes(t, test) })
	}
}

func TestKernelSuite(t *testing.T) {
	for name, test := range suite {
		t.Run(name, func(t *testing.T) { test(kernelWorld(t)) })
	}
}

func peakBelongsToItsTask(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	hungry, idle := run(t, step, 0, "touch=64"), run(t, step, 1)
	w.pretend(func(tree *cgrouptest.Tree) {
		tree.SetMemory(stepID, 0, 66*mib)
		tree.SetMemory(stepID, 1, 2*mib)
	})
	for _, task := range []int{0, jobstep.WholeStep} {
		usage := sample(t, step, task)
		for _, m := range []jobstep.Metric{cgroupacct.MemoryCurrent, cgroupacct.MemoryRSS, cgroupacct.MemoryWorkingSet} {
			between(t, usage, m, 63*mib, 90*mib)
		}
		for _, m := range []jobstep.Metric{cgroupacct.MemoryCache, cgroupacct.MemoryShared, cgroupacct.MemorySwap} {
			between(t, usage, m, 0, mib)
		}
		assert.Equal(t, 12, usage.Len(), "every metric is measured: %s", usage)
	}
	assert.Zero(t, wait(t, step, 0, hungry))
	assert.Zero(t, wait(t, step, 1, idle))

	report := finish(t, step)
	assert.Equal(t, "jobacct_gather/cgroup", report.Accounting)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 64*mib, 80*mib)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryRSS, 0, mib)
	between(t, report.Tasks[1].Usage, cgroupacct.MemoryPeak, 1, 16*mib)
	between(t, report.Usage, cgroupacct.MemoryPeak, 64*mib, 96*mib)
	assert.Equal(t, w.tracksPeak(), value(t, report.Usage, cgroupacct.MemoryPeakIsSampled) == 0)
	between(t, report.Usage, cgroupacct.OOMKills, 0, 0)
}

func ownCPUTime(tb testing.TB) time.Duration {
	var usage unix.Rusage
	require.NoError(tb, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// cpuTime holds each task to its own rusage, since a loaded emulator inflates both.
func cpuTime(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	var used, starting [2]time.Duration
	for number, spin := range []string{"spin=1s", "spin=0s"} {
		before := ownCPUTime(t)
		task := start(t, step, number, workload.Command(spin, "input"))
		starting[number] = ownCPUTime(t) - before // on v1 the forking thread is counted too
		require.Zero(t, wait(t, step, number, task))
		user, system := task.ProcessState.UserTime(), task.ProcessState.SystemTime()
		used[number] = user + system
		w.pretend(func(tree *cgrouptest.Tree) {
			tree.Set(stepID, number, cgroupacct.CPUUser, uint64(user))
			tree.Set(stepID, number, cgroupacct.CPUSystem, uint64(system))
		})
	}
	report := finish(t, step)
	total := func(usage jobstep.Usage) time.Duration {
		return time.Duration(value(t, usage, cgroupacct.CPUUser) + value(t, usage, cgroupacct.CPUSystem))
	}
	for number, task := range report.Tasks {
		assert.GreaterOrEqual(t, total(task.Usage), used[number]*9/10-20*time.Millisecond)
		assert.LessOrEqual(t, total(task.Usage), used[number]+starting[number]+200*time.Millisecond)
	}
	busy, idle := report.Tasks[0].Usage, report.Tasks[1].Usage
	assert.Greater(t, time.Duration(value(t, busy, cgroupacct.CPUUser)), 500*time.Millisecond)
	assert.InDelta(t, total(busy)+total(idle), total(report.Usage), float64(time.Millisecond))
}

func oomKill(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{MemoryLimit: 32 * mib})
	limitFile := "memory.limit_in_bytes"
	if w.layout == cgrouptest.V2 {
		limitFile = "memory.max"
	}
	assert.Equal(t, strconv.Itoa(32*mib), w.read(w.find("step_0")[0], limitFile))

	assert.Zero(t, wait(t, step, 0, run(t, step, 0)))
	greedy := start(t, step, 1, workload.Command("touch=128", "sleep"))
	w.pretend(func(tree *cgrouptest.Tree) {
		tree.SetMemory(stepID, 1, 32*mib)
		tree.OOMKill(stepID, 1)
	})
	assert.Equal(t, 128+int(syscall.SIGKILL), wait(t, step, 1, greedy))
	// The kernel may count each thread that it finds dying.
	kills := value(t, sample(t, step, 1), cgroupacct.OOMKills)
	assert.NotZero(t, kills)
	between(t, sample(t, step, jobstep.WholeStep), cgroupacct.OOMKills, kills, kills)

	report := finish(t, step)
	between(t, report.Tasks[0].Usage, cgroupacct.OOMKills, 0, 0)
	between(t, report.Usage, cgroupacct.OOMKills, kills, kills)
	if w.tracksPeak() {
		between(t, report.Usage, cgroupacct.MemoryPeak, 30*mib, 40*mib) // a dying process may overdraw
	}
	assert.Equal(t, 137, report.Status())
}

func names(w *world) {
	t := w.T
	own, err := w.memoryTree().Own(w.sys)
	require.NoError(t, err)
	node := w.open()
	assert.Equal(t, own.Child("jobstep").Dir, node.Dirs()[0])
	for _, c := range []struct{ id, leader, dir string }{
		{"7.batch", "", "job_7/step_batch"},
		{"7.extern", "0", "job_7/step_extern"},
		{"17.pbs01.2", "4294967294", "job_17.pbs01/step_2"},
		{"38.0", "38", "job_38/step_0"},
		{"39.0", "38", "job_38/step_0.39"},
	} {
		step := create(t, node, jobstep.MustStepID(c.id), cgroupacct.StepConfig{UID: 1000, LeaderJob: c.leader})
		task := run(t, step, 3)
		assert.Equal(t, strconv.Itoa(task.Process.Pid), w.read(own.Dir, "jobstep/uid_1000", c.dir, "task_3/cgroup.procs"))
	}
}

func prefixes(w *world) {
	t := w.T
	top := w.memoryTree().Top()
	require.NoError(t, w.sys.Mkdir(top.Child("site").Dir, 0o755))
	for prefix, remains := range map[string]bool{"/slurm": false, "/site": true, "/site//a b;/c/": false} {
		w.cfg.Prefix = prefix
		node := w.open()
		step := create(t, node, stepID, cgroupacct.StepConfig{})
		task := run(t, step, 0)
		assert.Equal(t, strconv.Itoa(task.Process.Pid), w.read(top.Dir, prefix, "uid_0/job_7/step_0/task_0/cgroup.procs"))
		require.NoError(t, step.Remove(t.Context()))
		require.NoError(t, node.Close())
		_, err := w.sys.Stat(filepath.Join(top.Dir, prefix))
		assert.Equal(t, remains, err == nil, "only a prefix that was there before remains: %s", prefix)
	}
	require.NoError(t, w.sys.Rmdir(top.Child("site").Dir))
}

func ownership(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{UID: 1000, MemoryLimit: 64 * mib})
	run(t, step, 0)
	owner := func(path string) uint32 {
		info, err := w.sys.Stat(path)
		require.NoError(t, err)
		return info.UID
	}
	for _, task := range w.find("task_0") {
		assert.EqualValues(t, 1000, owner(task))
		assert.EqualValues(t, 1000, owner(task+"/cgroup.procs"))
		for dir := filepath.Dir(task); filepath.Base(dir) != "jobstep"; dir = filepath.Dir(dir) {
			assert.Zero(t, owner(dir))
			assert.Zero(t, owner(dir+"/cgroup.procs"))
		}
	}
}

func cpuset(w *world) {
	t := w.T
	node := w.open()
	for i, cpus := range [][]int{{2, 1, 1}, {3}} {
		id := jobstep.MustStepID(fmt.Sprint("7.", i))
		step := create(t, node, id, cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: cpus}})
		task := run(t, step, 0)
		h, file := w.mounts().V1(w.sys, "cpuset"), "cpuset.cpus"
		if h == nil {
			h, file = w.memoryTree(), "cpuset.cpus.effective"
		}
		in, err := h.Of(w.sys, task.Process.Pid)
		require.NoError(t, err)
		want := []string{"1-2", "3"}[i]
		assert.Equal(t, want, w.read(in.Parent().File(file)))
		if w.fake == nil {
			assert.Contains(t, w.read(fmt.Sprintf("/proc/%d/status", task.Process.Pid)), "Cpus_allowed_list:\t"+want+"\n")
			assert.Contains(t, w.read("/proc/self/status"), "Cpus_allowed_list:\t0-3\n")
		}
	}
	before := w.newCgroups()
	_, err := node.Create(t.Context(), jobstep.MustStepID("8.0"), cgroupacct.StepConfig{UID: 5, Limits: cgroupacct.Limits{CPUs: []int{3, 4}}})
	require.ErrorContains(t, err, "CPUs 3-4 are wanted")
	assert.ElementsMatch(t, before, w.newCgroups())
}

func signalReachesDaemons(w *world) {
	checkSignalReachesDaemons(w.T, w.open())
}

func checkSignalReachesDaemons(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	task := start(t, step, 0, workload.Command("trap", "daemon=trap+print=ready+sleep", "print=ready", "input"))
	assert.Equal(t, []string{"ready", "ready"}, []string{task.line(), task.line()})
	require.NoError(t, step.Signal(t.Context(), syscall.SIGUSR1))
	usr1 := strconv.Itoa(int(syscall.SIGUSR1))
	assert.Equal(t, []string{usr1, usr1}, []string{task.line(), task.line()})
	assert.Zero(t, wait(t, step, 0, task), "the step is thawed again")
	finish(t, step)
	task.outputEnds()
}

func killEndsAForkingTree(w *world) {
	checkKillEndsAForkingTree(w.T, w.open())
}

func checkKillEndsAForkingTree(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	const script = `trap '' TERM; n=0
		while :; do
			(setsid sleep 600 &)
			n=$((n+1)); [ $n = 10 ] && echo ready; [ $n = 300 ] && sleep 600
		done`
	task := start(t, step, 0, exec.Command("sh", "-c", script))
	require.Equal(t, "ready", task.line())
	require.NoError(t, step.Kill(t.Context()))
	task.outputEnds()
	assert.Equal(t, 137, wait(t, step, 0, task))
	require.ErrorIs(t, step.Start(t.Context(), 1, workload.Command()), cgroupacct.ErrKilled)
}

func attach(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	task := launchTask(t, workload.Command("touch=64", "print=ready", "input", "touch=16", "print=ready", "sleep"), (*exec.Cmd).Start)
	require.Equal(t, "ready", task.line())
	require.NoError(t, step.Attach(t.Context(), 0, task.Process.Pid))
	require.NoError(t, step.Attach(t.Context(), 0, task.Process.Pid), "again")
	require.NoError(t, task.stdin.Close())
	require.Equal(t, "ready", task.line())
	w.pretend(func(tree *cgrouptest.Tree) { tree.SetMemory(stepID, 0, 16*mib) })
	between(t, sample(t, step, 0), cgroupacct.MemoryPeak, 16*mib, 24*mib)

	zombie := launchTask(t, workload.Command(), (*exec.Cmd).Start)
	awaitZombie(t, zombie.Process.Pid)
	require.ErrorIs(t, step.Attach(t.Context(), 1, zombie.Process.Pid), syscall.ESRCH)
	require.NoError(t, zombie.Wait())
	require.ErrorIs(t, step.Attach(t.Context(), 1, zombie.Process.Pid), syscall.ESRCH)
	require.ErrorContains(t, step.Attach(t.Context(), 1, 0), "0 is not a pid")
	require.ErrorContains(t, step.Attach(t.Context(), 1, os.Getpid()), "the manager itself")
	assert.Empty(t, w.find("task_1"))
	assert.Equal(t, []int{0}, step.Tasks())

	finish(t, step)
	task.outputEnds()
}

// awaitZombie returns once a child has exited, and leaves it unreaped.
func awaitZombie(t *testing.T, pid int) {
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
	}
	require.NoError(t, err)
}

func failedStartLeavesNothing(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0)
	for _, number := range []int{0, 1} {
		require.ErrorIs(t, step.Start(t.Context(), number, exec.Command("/no/such/program")), fs.ErrNotExist)
	}
	assert.Empty(t, w.find("task_1"))
	require.ErrorIs(t, step.Sample(1, new(jobstep.Usage)), fs.ErrNotExist)
	assert.Equal(t, strconv.Itoa(task.Process.Pid), w.read(w.find("task_0")[0], "cgroup.procs"))
}

func removeSparesOtherSteps(w *world) {
	t := w.T
	node := w.open()
	var steps []*cgroupacct.Step
	for _, id := range []string{"7.0", "7.1", "8.0"} {
		steps = append(steps, create(t, node, jobstep.MustStepID(id), cgroupacct.StepConfig{}))
	}
	run(t, steps[0], 0)
	neighbour := run(t, steps[1], 0)
	require.NoError(t, steps[0].Remove(t.Context()))
	assert.Empty(t, w.find("job_7/step_0"))
	assert.Zero(t, wait(t, steps[1], 0, neighbour))

	require.NoError(t, steps[1].Remove(t.Context()))
	assert.Empty(t, w.find("job_7"))
	assert.Zero(t, wait(t, steps[2], 0, run(t, steps[2], 0)), "an empty step is spared too")
	require.NoError(t, steps[2].Remove(t.Context()))
	assert.Empty(t, w.find("jobstep"))
}

func removeTakesJobsOwnCgroups(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0)
	for _, dir := range w.find("task_0") {
		for _, name := range []string{"/a b", "/a b/$(x);'", "/unused"} {
			require.NoError(t, w.sys.Mkdir(dir+name, 0o700))
		}
		inner := dir + "/a b/$(x);'"
		require.NoError(t, w.sys.WriteFile(inner+"/cgroup.procs", strconv.Itoa(task.Process.Pid)))
		_ = w.sys.WriteFile(inner+"/freezer.state", "FROZEN") // each tree has at most one of the two
		_ = w.sys.WriteFile(inner+"/cgroup.freeze", "1")
	}
	require.NoError(t, step.Remove(t.Context()))
	task.outputEnds()
	assert.Empty(t, w.find("jobstep"))
}

func heldLock(w *world) {
	t := w.T
	w.cfg.LockTimeout = time.Nanosecond // a free lock is taken however short the time
	node := w.open()
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	before := w.newCgroups()
	mount := w.memoryTree().Mount
	unlock, err := w.sys.TryLock(mount)
	require.NoError(t, err)

	_, createErr := node.Create(t.Context(), jobstep.MustStepID("8.0"), cgroupacct.StepConfig{})
	startErr := step.Start(t.Context(), 0, workload.Command())
	assert.ElementsMatch(t, before, w.newCgroups())
	_, openErr := cgroupacct.Open(w.cfg)
	for _, err := range []error{createErr, startErr, openErr, step.Remove(t.Context())} {
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorContains(t, err, "lock on "+mount)
	}
	unlock()
	require.NoError(t, step.Remove(t.Context()))
}

func existingStep(w *world) {
	t := w.T
	first, second := w.open(), w.open()
	step := create(t, first, stepID, cgroupacct.StepConfig{})
	for _, node := range []*cgroupacct.Node{first, second} {
		_, err := node.Create(t.Context(), stepID, cgroupacct.StepConfig{})
		require.ErrorIs(t, err, fs.ErrExist)
	}
	task := run(t, step, 0, "touch=32")
	w.pretend(func(tree *cgrouptest.Tree) { tree.SetMemory(stepID, 0, 32*mib) })
	require.NoError(t, first.Close())
	_, err := second.Create(t.Context(), stepID, cgroupacct.StepConfig{})
	require.ErrorIs(t, err, fs.ErrExist)
	require.ErrorContains(t, err, "still has processes")

	require.NoError(t, task.stdin.Close())
	require.NoError(t, task.Wait())
	fresh := create(t, second, stepID, cgroupacct.StepConfig{})
	between(t, sample(t, fresh, jobstep.WholeStep), cgroupacct.MemoryPeak, 0, mib)
}

func waitEmpty(w *world) { checkWaitEmpty(w.T, w.open()) }

func checkWaitEmpty(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	require.NoError(t, step.WaitEmpty(t.Context()), "it has no task yet")
	first, last := run(t, step, 0), run(t, step, 1)
	wait(t, step, 0, first)
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, step.WaitEmpty(brief), context.DeadlineExceeded)

	emptied := make(chan error, 1)
	go func() { emptied <- step.WaitEmpty(t.Context()) }()
	assert.Zero(t, wait(t, step, 1, last), "waiting did it no harm")
	require.NoError(t, <-emptied)
	require.NoError(t, step.Remove(t.Context()))
	require.NoError(t, step.WaitEmpty(t.Context()))
}

func finishIsRepeatable(w *world) {
	t := w.T
	node := w.open()
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0, "touch=8")
	w.pretend(func(tree *cgrouptest.Tree) { tree.SetMemory(stepID, 0, 8*mib) })
	report := finish(t, step)
	task.outputEnds()
	assert.Equal(t, cgroupacct.UnknownStatus, report.Status())
	assert.NotEmpty(t, w.find("task_0"), "the usage is still there to recover")
	assert.Equal(t, report, finish(t, step))

	require.NoError(t, step.Remove(t.Context()))
	successor := create(t, node, stepID, cgroupacct.StepConfig{})
	next := run(t, successor, 0)
	require.NoError(t, step.Kill(t.Context()))
	require.NoError(t, step.Remove(t.Context()))
	require.ErrorIs(t, step.Signal(t.Context(), syscall.SIGKILL), fs.ErrClosed)
	assert.Equal(t, report, finish(t, step))
	assert.Equal(t, report.Tasks[0].Usage.String(), sample(t, step, 0).String())
	assert.Zero(t, wait(t, successor, 0, next), "a removed step cannot touch its namesake")
	assert.Equal(t, []*cgroupacct.Step{successor}, node.Steps())
}

func closeKeepsOnlyWhatMatters(w *world) {
	t := w.T
	node := w.open()
	step := func(id string) *cgroupacct.Step {
		return create(t, node, jobstep.MustStepID(id), cgroupacct.StepConfig{})
	}
	step("1.unused")
	finished, unread, running := step("1.finished"), step("1.unread"), step("1.running")
	run(t, finished, 0)
	finish(t, finished)
	wait(t, unread, 0, run(t, unread, 0))
	task := run(t, running, 0)
	require.NoError(t, node.Close())
	require.NoError(t, node.Close())

	_, err := node.Create(t.Context(), stepID, cgroupacct.StepConfig{})
	require.ErrorIs(t, err, fs.ErrClosed)
	require.ErrorIs(t, running.Sample(0, new(jobstep.Usage)), fs.ErrClosed)
	require.ErrorIs(t, running.Remove(t.Context()), fs.ErrClosed)
	require.ErrorIs(t, running.WaitEmpty(t.Context()), fs.ErrClosed)
	steps, err := w.open().Recover(t.Context())
	require.NoError(t, err)
	require.Len(t, steps, 2)
	assert.Equal(t, "1.running 1.unread", fmt.Sprint(steps[0].ID(), " ", steps[1].ID()))
	assert.Zero(t, wait(t, steps[0], 0, task))
	assert.NoError(t, steps[0].WaitEmpty(t.Context()))
}

// A manager that could not store a record must get another chance to.
func closeKeepsFinishedStepsForRecovery(w *world) {
	t := w.T
	w.cfg.KeepForRecovery = true
	node := w.open()
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	run(t, step, 0, "touch=16")
	w.pretend(func(tree *cgrouptest.Tree) { tree.SetMemory(stepID, 0, 16*mib) })
	peak := value(t, finish(t, step).Usage, cgroupacct.MemoryPeak)
	require.NoError(t, node.Close())

	steps, err := w.open().Recover(t.Context())
	require.NoError(t, err)
	require.Len(t, steps, 1)
	if w.tracksPeak() {
		assert.Equal(t, peak, value(t, finish(t, steps[0]).Usage, cgroupacct.MemoryPeak))
	}
	require.NoError(t, steps[0].Remove(t.Context()))
}

func recoverSteps(w *world) {
	t := w.T
	w.cfg.KeepForRecovery = true
	id := jobstep.MustStepID("39.0")
	old := w.open()
	step := create(t, old, id, cgroupacct.StepConfig{UID: 1000, LeaderJob: "38", Limits: cgroupacct.Limits{CPUs: []int{0}}})
	ended, running := run(t, step, 0, "touch=32"), run(t, step, 5)
	w.pretend(func(tree *cgrouptest.Tree) { tree.SetMemory(id, 0, 32*mib) })
	sample(t, step, 0) // for a kernel that tracks no peak
	wait(t, step, 0, ended)
	state, err := step.State()
	require.NoError(t, err)

	node := w.open()
	for _, n := range []*cgroupacct.Node{old, node} {
		steps, err := n.Recover(t.Context())
		require.NoError(t, err)
		assert.Empty(t, steps, "its manager is alive")
	}
	require.NoError(t, old.Close())
	_, err = node.Create(t.Context(), id, cgroupacct.StepConfig{UID: 1000, LeaderJob: "38"})
	require.ErrorContains(t, err, "kept for recovery")

	steps, err := node.Recover(t.Context())
	require.NoError(t, err)
	require.Len(t, steps, 1)
	step = steps[0]
	assert.Equal(t, id, step.ID())
	assert.EqualValues(t, 1000, step.UID())
	assert.Equal(t, []int{0, 5}, step.Tasks())
	require.NoError(t, step.Restore(state))
	assert.Zero(t, wait(t, step, 6, run(t, step, 6)))

	report := finish(t, step)
	running.outputEnds()
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 32*mib, 48*mib)
	assert.Equal(t, []int{0, cgroupacct.UnknownStatus}, []int{report.Tasks[0].Status, report.Tasks[1].Status})
	require.NoError(t, step.Remove(t.Context()))
	assert.Empty(t, w.find("jobstep"))

	rerun := create(t, node, id, cgroupacct.StepConfig{})
	require.ErrorIs(t, rerun.Restore(state), jobstep.ErrStateCorrupt)
}

func recoverHalfMadeStep(w *world) {
	t := w.T
	node := w.open()
	create(t, node, stepID, cgroupacct.StepConfig{})
	prefix := w.find("jobstep")[0]
	for _, dir := range []string{"uid_1", "uid_1/job_2", "uid_1/job_2/step_0", "uid_2", "uid_2/job_3", "uid_3"} {
		require.NoError(t, w.sys.Mkdir(prefix+"/"+dir, 0o700))
	}
	require.NoError(t, w.sys.Mkdir(prefix+"/foreign", 0o755))
	steps, err := node.Recover(t.Context())
	require.NoError(t, err)
	assert.Empty(t, steps)
	left, err := w.sys.Subdirs(prefix)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"uid_0", "foreign"}, left)
	require.NoError(t, cgroupfs.RemoveTree(w.Context(), w.sys, prefix+"/foreign"))
}

func manyGoroutines(w *world) {
	t := w.T
	nodes := []*cgroupacct.Node{w.open(), w.open()}
	var steps sync.WaitGroup
	for i := range 6 {
		steps.Go(func() {
			step, err := nodes[i%2].Create(t.Context(), jobstep.MustStepID(fmt.Sprint(i/3, ".", i)), cgroupacct.StepConfig{})
			if !assert.NoError(t, err) {
				return
			}
			// Whichever starts win the race with Kill, none may outlive it.
			var tasks sync.WaitGroup
			started := make(chan struct{}, 4)
			for task := range cap(started) {
				tasks.Go(func() {
					cmd := exec.Command("sleep", "600")
					err := step.Start(t.Context(), task/2, cmd)
					started <- struct{}{}
					if err != nil {
						assert.ErrorIs(t, err, cgroupacct.ErrKilled)
						return
					}
					assert.NoError(t, step.Sample(task/2, new(jobstep.Usage)))
					status, err := step.Wait(task/2, cmd)
					assert.NoError(t, err)
					assert.Equal(t, 137, status)
				})
			}
			<-started
			assert.NoError(t, step.Signal(t.Context(), syscall.SIGCONT))
			assert.NoError(t, step.Kill(t.Context()))
			tasks.Wait()
			assert.NoError(t, step.Remove(t.Context()))
		})
	}
	steps.Wait()
}

func isAGatherer(w *world) {
	checkGatherer(w.T, w.open())
}

func checkGatherer(t *testing.T, node *cgroupacct.Node) {
	run(t, create(t, node, stepID, cgroupacct.StepConfig{}), 0)
	require.NoError(t, jobstep.CheckGatherer(t.Context(), node, jobstep.CheckConfig{Target: jobstep.Target{Step: stepID}}))
	for _, target := range []jobstep.Target{{Step: stepID, Task: 1}, {Step: jobstep.MustStepID("8.0")}} {
		require.ErrorIs(t, node.Gather(t.Context(), target, new(jobstep.Usage)), fs.ErrNotExist)
	}
}
