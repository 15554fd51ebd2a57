package cgroupacct_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// startTests run on every driver: the fake trees, /proc and the kernel's cgroups.
var startTests = map[string]func(*testing.T, *cgroupacct.Node){
	"ByAnother":                 startByAnother,
	"SlowProgram":               slowProgramStopsNobody,
	"KillEndsAWaitForStorage":   killEndsAWaitForStorage,
	"CallersThreadForks":        callersThreadForks,
	"CleanUpOutlastsItsContext": cleanUpOutlastsItsContext,
}

func procNode(t *testing.T) *cgroupacct.Node {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(t, err)
	return closing(t, node)
}

// Not parallel: a lease needs the only descriptor of its file, and another
// test's fork would copy that of the write before.
func TestStart(t *testing.T) {
	for name, test := range startTests {
		t.Run(name+"/proc", func(t *testing.T) { test(t, procNode(t)) })
		for _, layout := range layouts {
			t.Run(name+"/"+string(layout), func(t *testing.T) { test(t, fakeWorld(t, cgrouptest.Config{Layout: layout}).open()) })
		}
	}
}

func TestKernelStart(t *testing.T) {
	for name, test := range startTests {
		t.Run(name, func(t *testing.T) { test(t, kernelWorld(t).open()) })
	}
}

// startAsAKeeper starts cmd as a keeper would, and tells the step nothing.
func startAsAKeeper(t *testing.T, step *cgroupacct.Step, number int, cmd *exec.Cmd) *task {
	places, err := kept.Of(step).Place(t.Context(), []int{number})
	require.NoError(t, err)
	defer kept.Of(step).Launched()
	return launchTask(t, cmd, func(cmd *exec.Cmd) error {
		return spawn.Start(cmd, spawn.Placement{Cgroups: spawn.OfTask(places.Cgroups, number), Env: places.Env[number]})
	})
}

func startByAnother(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	task := startAsAKeeper(t, step, 3, workload.Command("trap", "daemon=print=ready+sleep", "print=ready", "sleep"))
	require.Equal(t, []string{"ready", "ready"}, []string{task.line(), task.line()})
	assert.Empty(t, step.Tasks())
	first, err := proc.Identify(task.Process.Pid)
	require.NoError(t, err)
	for range 2 { // as after a takeover
		kept.Of(step).Tell(kept.Task{Number: 3, First: first})
	}
	assert.Equal(t, []int{3}, step.Tasks())

	require.NoError(t, step.Signal(t.Context(), syscall.SIGUSR1))
	assert.Equal(t, strconv.Itoa(int(syscall.SIGUSR1)), task.line())
	require.NoError(t, step.Kill(t.Context()))
	task.outputEnds()
}

// A keeper reaps at once, so a sample may have seen a task come and go before its news does.
func TestProcCountsATaskOnceWhoseNewsComesLate(t *testing.T) {
	t.Parallel()
	step := create(t, procNode(t), stepID, cgroupacct.StepConfig{})
	task := startAsAKeeper(t, step, 0, workload.Command("spin=200ms", "print=spun", "sleep"))
	task.line()
	first, err := proc.Identify(task.Process.Pid)
	require.NoError(t, err)
	pids, err := step.Pids(jobstep.WholeStep)
	require.NoError(t, err)
	require.Equal(t, []int{first.Pid}, pids)
	require.NoError(t, task.Process.Kill())
	require.Error(t, task.Wait())
	require.NoError(t, step.WaitEmpty(t.Context()))

	final := proc.Counters{User: time.Second, System: time.Second}
	kept.Of(step).Tell(kept.Task{Number: 0, First: first, Rusage: &proc.Rusage{Counters: final}})
	usage := finish(t, step).Usage
	assert.EqualValues(t, 2*time.Second, value(t, usage, cgroupacct.CPUUser)+value(t, usage, cgroupacct.CPUSystem))
}

// ownDriver stands for a user's, whose groups do nothing.
type ownDriver struct{ cgroupacct.Group }

func (ownDriver) Name() string { return "own" }
func (ownDriver) Close() error { return nil }

func (d ownDriver) Create(context.Context, jobstep.StepID, cgroupacct.StepConfig) (cgroupacct.Group, error) {
	return d, nil
}

func TestAUsersDriverHasNoKeeper(t *testing.T) {
	step := create(t, cgroupacct.NewNode(ownDriver{}, cgroupacct.Config{}), stepID, cgroupacct.StepConfig{})
	assert.Nil(t, kept.Of(step))
	_, ok := step.Dir()
	assert.False(t, ok)
}

func TestProcTakesOverARunningTaskWithItsOrphans(t *testing.T) {
	t.Parallel()
	earlier := procNode(t)
	step, err := earlier.Create(t.Context(), stepID, cgroupacct.StepConfig{})
	require.NoError(t, err)
	require.NoError(t, kept.Of(step).KeepForRecovery())
	state, err := step.State() // from before the task
	require.NoError(t, err)
	task := run(t, step, 0, "spin=100ms", "daemon=sleep")
	require.NoError(t, earlier.Close())

	step, err = procNode(t).Create(t.Context(), stepID, cgroupacct.StepConfig{})
	require.NoError(t, err)
	require.NoError(t, kept.Of(step).KeepForRecovery())
	require.NoError(t, step.Restore(state))
	usage := finish(t, step).Usage
	assert.Greater(t, time.Duration(value(t, usage, cgroupacct.CPUUser)+value(t, usage, cgroupacct.CPUSystem)), 70*time.Millisecond)
	task.outputEnds()
}

func TestProcFindsAnOrphanInTheMiddleOfAnExec(t *testing.T) {
	t.Parallel()
	node := procNode(t)
	for range 20 {
		step, err := node.Create(t.Context(), stepID, cgroupacct.StepConfig{})
		require.NoError(t, err)
		cmd := exec.Command("sh", "-c", "("+strings.Repeat("env ", 100)+"sleep 60 &)")
		cmd.Env = append(os.Environ(), "LONG="+strings.Repeat("x", 50_000))
		require.NoError(t, step.Start(t.Context(), 0, cmd))
		_, err = step.Wait(0, cmd)
		require.NoError(t, err)
		pids, err := step.Pids(0)
		require.NoError(t, errors.Join(err, step.Remove(t.Context())))
		require.Len(t, pids, 1)
	}
}

// startSlowProgram begins to start a script whose interpreter cannot be opened
// until release is called, and returns once something has tried.
func startSlowProgram(t *testing.T, step *cgroupacct.Step) (cmd *exec.Cmd, started <-chan error, release func()) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/interpreter", []byte("#!/bin/sh\nexit 7\n"), 0o755))
	require.NoError(t, os.WriteFile(dir+"/program", []byte("#!"+dir+"/interpreter\n"), 0o755))
	lease, err := os.Open(dir + "/interpreter")
	require.NoError(t, err)
	release = func() { _ = lease.Close() }
	t.Cleanup(release)
	_, err = unix.FcntlInt(lease.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	require.NoError(t, err)

	cmd = exec.Command("./program")
	cmd.Dir = dir
	result := make(chan error, 1)
	go func() { result <- step.Start(t.Context(), 0, cmd) }()
	require.Eventually(t, func() bool {
		kind, _ := unix.FcntlInt(lease.Fd(), unix.F_GETLEASE, 0)
		return kind != unix.F_WRLCK
	}, patient, time.Millisecond)
	return cmd, result, release
}

func slowProgramStopsNobody(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	cmd, started, release := startSlowProgram(t, step)
	other := create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{})
	assert.Zero(t, wait(t, other, 0, run(t, other, 0)))
	for _, signal := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGSTOP, syscall.SIGCONT} {
		require.NoError(t, step.Signal(t.Context(), signal))
		runtime.GC()
	}
	// A collection that had waited for the exec would have outlasted the lease.
	require.Empty(t, started)
	release()
	require.NoError(t, <-started)
	status, err := step.Wait(0, cmd)
	require.NoError(t, err)
	assert.Equal(t, 7, status)
}

func killEndsAWaitForStorage(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	_, started, _ := startSlowProgram(t, step)
	require.NoError(t, step.Kill(t.Context()))
	require.ErrorIs(t, <-started, cgroupacct.ErrKilled)
}

// onThreadThatEnds runs work locked to a thread, and returns as that thread ends.
func onThreadThatEnds(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() { // the main thread never ends
			defer runtime.UnlockOSThread()
			onThreadThatEnds(work)
			return
		}
		work()
	}()
	<-done
}

func callersThreadForks(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	cmd := exec.Command("sleep", "600")
	attr := &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	cmd.SysProcAttr = attr
	onThreadThatEnds(func() { assert.NoError(t, step.Start(t.Context(), 0, cmd)) })
	assert.Same(t, attr, cmd.SysProcAttr)
	assert.Equal(t, syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}, *attr)
	defer time.AfterFunc(patient, func() { _ = cmd.Process.Kill() }).Stop()
	status, err := step.Wait(0, cmd)
	require.NoError(t, err)
	assert.Equal(t, 128+int(syscall.SIGTERM), status, "Pdeathsig belongs to the caller's thread")
}

func cleanUpOutlastsItsContext(t *testing.T, node *cgroupacct.Node) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	expired, cancel := context.WithDeadline(t.Context(), time.Now().Add(-time.Hour))
	defer cancel()
	for _, ctx := range []context.Context{cancelled, expired} {
		step := create(t, node, stepID, cgroupacct.StepConfig{})
		task := start(t, step, 0, exec.Command("sleep", "600"))
		_, err := step.Finish(ctx)
		require.NoError(t, err)
		task.outputEnds()
		require.NoError(t, step.Remove(ctx))
	}
}

func TestOpenTakesAContextAndNamesARemedy(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := cgroupacct.OpenContext(ctx, cgrouptest.NewV2(t).Config())
	require.ErrorIs(t, err, context.Canceled)
	assert.NotContains(t, err.Error(), "lock")

	cfg := cgrouptest.New(t, cgrouptest.Config{ReadOnly: true}).Config()
	_, err = cgroupacct.Open(cfg)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorIs(t, err, fs.ErrPermission)
	lack, ok := errors.AsType[*cgroupacct.HostError](err)
	require.True(t, ok)
	findings, err := cgroupacct.Check(t.Context(), cfg, nil)
	require.NoError(t, err)
	assert.Contains(t, findings, cgroupacct.Finding{Feature: cgroupacct.FeatureDelegation, Detail: lack.Problem, Remedy: lack.Remedy})
}

func TestAHierarchyThatFailsIsDoneWithout(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V1})
	w.fake.Fail(cgrouptest.OpRead, "cpuset.cpus", syscall.EIO)
	node := w.open()
	run(t, create(t, node, stepID, cgroupacct.StepConfig{}), 0)
	_, err := node.Create(t.Context(), jobstep.MustStepID("8.0"), cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: []int{0}}})
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

// duringStart is a command's context, at which package exec looks just before it forks.
type duringStart struct {
	context.Context
	work func()
}

func (d duringStart) Done() <-chan struct{} {
	d.work()
	return nil
}

func stopWaitsForAStart(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	wasDuringStart := false
	start(t, step, 0, exec.CommandContext(duringStart{t.Context(), sync.OnceFunc(func() {
		wasDuringStart = true
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGTSTP} {
			assert.ErrorContains(t, step.Signal(ended, signal), "a task that is being started")
		}
		assert.NoError(t, step.Signal(ended, syscall.SIGTERM), "no other signal waits")
	})}, "sleep", "600"))
	require.True(t, wasDuringStart)
	require.NoError(t, step.Signal(t.Context(), syscall.SIGSTOP))
}

// leaveCgroups moves a task to where the manager is, in every hierarchy.
func (w *world) leaveCgroups(task *task) {
	for _, h := range w.mounts() {
		own, err := h.Own(w.sys)
		require.NoError(w, err)
		require.NoError(w, w.sys.WriteFile(own.File("cgroup.procs"), strconv.Itoa(task.Process.Pid)))
	}
}

func signalsFollowACommandOutOfItsCgroup(w *world) {
	t := w.T
	node := w.open()
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	task := start(t, step, 0, workload.Command("trap", "input", "run=trap+print=ready+sleep"))
	w.leaveCgroups(task)
	require.NoError(t, task.stdin.Close())
	require.Equal(t, "ready", task.line())

	require.NoError(t, step.Signal(t.Context(), syscall.SIGUSR1))
	usr1 := strconv.Itoa(int(syscall.SIGUSR1))
	assert.Equal(t, []string{usr1, usr1}, []string{task.line(), task.line()}, "it and its child")
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	require.ErrorIs(t, step.WaitEmpty(brief), context.DeadlineExceeded)

	handedOver := run(t, step, 1)
	other := create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{})
	require.NoError(t, other.Attach(t.Context(), 0, handedOver.Process.Pid))
	require.NoError(t, step.Kill(t.Context()))
	task.outputEnds()
	assert.Zero(t, wait(t, other, 0, handedOver), "the manager itself moved that one")
}

// sleepers starts tasks, and waits for each in a goroutine until stop is called.
func sleepers(tb testing.TB, count int) (stop func()) {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(tb, err)
	step, err := node.Create(tb.Context(), stepID, cgroupacct.StepConfig{})
	require.NoError(tb, err)
	var waits sync.WaitGroup
	for task := range count {
		cmd := exec.Command("sleep", "3600")
		require.NoError(tb, step.Start(tb.Context(), task, cmd))
		waits.Go(func() {
			status, err := step.Wait(task, cmd)
			assert.NoError(tb, err)
			assert.Equal(tb, 137, status)
		})
	}
	return func() {
		assert.NoError(tb, step.Remove(tb.Context()))
		waits.Wait()
		assert.NoError(tb, node.Close())
	}
}

func threads(tb testing.TB) int {
	entries, err := os.ReadDir("/proc/self/task")
	require.NoError(tb, err)
	return len(entries)
}

func TestWaitsHoldNoThreadEvenWithoutDescriptors(t *testing.T) {
	if childRole() == "" {
		t.Parallel()
		passes(t, child(t, "limited"))
		return
	}
	// The first tasks get pidfds, and the rest must do without.
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 256, Max: 256}))
	runtime.GOMAXPROCS(2)
	before := threads(t)
	defer sleepers(t, 150)()
	assert.Less(t, threads(t), before+32)
}

// BenchmarkIdleWaits reports what 2,560 sleeping tasks cost their manager.
func BenchmarkIdleWaits(b *testing.B) {
	defer sleepers(b, 2560)()
	runtime.GC()
	before := ownCPUTime(b)
	for b.Loop() {
		time.Sleep(time.Second)
	}
	b.ReportMetric(100*(ownCPUTime(b)-before).Seconds()/b.Elapsed().Seconds(), "%core")
	b.ReportMetric(float64(threads(b)), "threads")
}
