package cgroupacct_test

import (
	"context"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func isSuspended(t *testing.T, step *cgroupacct.Step) bool {
	t.Helper()
	suspended, err := step.Suspended()
	require.NoError(t, err)
	return suspended
}

// freezer returns the file by which the step is frozen, and the value that does so.
func (w *world) freezer() (path, frozen string) {
	for _, dir := range w.find("step_0") {
		for file, frozen := range map[string]string{"/cgroup.freeze": "1", "/freezer.state": "FROZEN"} {
			if _, err := w.sys.Stat(dir + file); err == nil {
				return dir + file, frozen
			}
		}
	}
	w.Fatal("the step has no freezer")
	return "", ""
}

func suspendAndResume(w *world) {
	t, ctx := w.T, w.Context()
	node := w.open()
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	require.NoError(t, step.Resume(ctx))
	echo, trapper := start(t, step, 0, exec.Command("cat")), run(t, step, 1, "trap")
	require.NoError(t, step.Suspend(ctx))
	require.NoError(t, step.Suspend(ctx))
	_, err := io.WriteString(echo.stdin, "awake\n")
	require.NoError(t, err)
	echoed := make(chan bool, 1)
	go func() { echoed <- echo.lines.Scan() }()

	require.NoError(t, step.Signal(ctx, syscall.SIGCONT))
	require.NoError(t, step.SignalTask(ctx, 1, syscall.SIGUSR1))
	assert.ErrorIs(t, step.Start(ctx, 2, exec.Command("cat")), cgroupacct.ErrSuspended)
	_, step = w.takeOver(node)
	assert.True(t, isSuspended(t, step))
	assert.ErrorIs(t, step.Start(ctx, 2, exec.Command("cat")), cgroupacct.ErrSuspended)
	path, frozen := w.freezer()
	assert.Equal(t, frozen, w.read(path))
	assert.Empty(t, echoed, "it ran while it was suspended")

	require.NoError(t, step.Resume(ctx))
	assert.False(t, isSuspended(t, step))
	assert.True(t, <-echoed)
	assert.Equal(t, strconv.Itoa(int(syscall.SIGUSR1)), trapper.line(), "the signal waited")
	start(t, step, 2, exec.Command("cat"))
}

func suspendedStepIsKilled(w *world) {
	for _, kill := range []func(*cgroupacct.Step) error{
		func(step *cgroupacct.Step) error { return step.Kill(w.Context()) },
		func(step *cgroupacct.Step) error { return step.Signal(w.Context(), syscall.SIGKILL) },
	} {
		step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
		task := start(w.T, step, 0, exec.Command("cat"))
		require.NoError(w, step.Suspend(w.Context()))
		require.NoError(w, kill(step))
		assert.Equal(w, 137, wait(w.T, step, 0, task))
		assert.False(w, isSuspended(w.T, step))
		require.NoError(w, step.Remove(w.Context()))
	}
}

// Only the v2 freezer lets a process die of a signal that it does not handle.
func fatalSignalWhileSuspended(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
	task := start(w.T, step, 0, exec.Command("cat"))
	require.NoError(w, step.Suspend(w.Context()))
	require.NoError(w, step.Signal(w.Context(), syscall.SIGTERM))
	if w.layout == cgrouptest.V1 {
		pids, err := step.Pids(0)
		require.NoError(w, err)
		assert.Len(w, pids, 1)
		require.NoError(w, step.Resume(w.Context()))
	}
	task.outputEnds()
	assert.Equal(w, 128+int(syscall.SIGTERM), wait(w.T, step, 0, task))
}

func TestSuspendThatFailsLeavesTheStepRunning(t *testing.T) {
	onFakes(t, func(w *world) {
		step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
		path, _ := w.freezer()
		restore := w.fake.Fail(cgrouptest.OpWrite, filepath.Base(path), syscall.EIO)
		assert.ErrorIs(w, step.Suspend(w.Context()), syscall.EIO)
		restore()
		w.probe(step, 0)
		assert.False(w, isSuspended(w.T, step))
	})
}

func TestChangesOverlapStartsAndRemove(t *testing.T) {
	onFakes(t, func(w *world) {
		step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
		var work sync.WaitGroup
		var attached [8]error
		for number := range attached {
			work.Go(func() { attached[number] = step.Attach(w.Context(), number, w.fake.Spawn()) })
			work.Go(func() { assert.NoError(w, step.SetLimits(w.Context(), tight)) })
			work.Go(func() { assert.NoError(w, step.Signal(w.Context(), syscall.SIGCONT)) })
		}
		work.Wait()
		for number, err := range attached {
			require.NoError(w, err)
			assert.False(w, w.fake.Allows(stepID, number, demand{Device: gpu0}), "task %d", number)
		}

		// These may lose to Remove. The world checks that no cgroup is left either way.
		work.Go(func() { _ = step.SetLimits(w.Context(), slow) })
		work.Go(func() { _ = step.Suspend(w.Context()) })
		assert.NoError(w, step.Remove(w.Context()))
		work.Wait()
	})
}

func recoverEndsABriefFreeze(w *world) {
	node := w.open()
	step := create(w.T, node, stepID, cgroupacct.StepConfig{})
	task := start(w.T, step, 0, exec.Command("cat"))
	path, frozen := w.freezer()

	// Somebody else's freeze is a suspension.
	require.NoError(w, w.sys.WriteFile(path, frozen))
	require.NoError(w, step.Signal(w.Context(), syscall.SIGCONT))
	node, step = w.takeOver(node)
	assert.True(w, isSuspended(w.T, step))

	// This is what a manager leaves that dies in the middle of a signal.
	require.NoError(w, w.sys.Chmod(path, 0o644|os.ModeSticky))
	_, step = w.takeOver(node)
	assert.False(w, isSuspended(w.T, step))
	_, err := io.WriteString(task.stdin, "awake\n")
	require.NoError(w, err)
	assert.Equal(w, "awake", task.line())
}

// exhaustMemory starts a task that the kernel kills once it has begun to run.
func (w *world) exhaustMemory(step *cgroupacct.Step, number int) {
	w.Helper()
	if w.fake != nil {
		w.probe(step, number)
		w.fake.OOMKill(step.ID(), number)
		return
	}
	start(w.T, step, number, workload.Command("touch=64"))
}

func watchOOM(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{MemoryLimit: 32 * mib})
	bystander := start(w.T, step, 0, exec.Command("cat"))
	watch := func() <-chan cgroupacct.OOMKill {
		kills := make(chan cgroupacct.OOMKill, 8)
		ctx, cancel := context.WithTimeout(w.Context(), patient)
		go func() {
			defer close(kills)
			defer cancel()
			assert.NoError(w, step.WatchOOM(ctx, func(kill cgroupacct.OOMKill) { kills <- kill }))
		}()
		return kills
	}
	early := watch()
	w.exhaustMemory(step, 3)
	assert.Equal(w, cgroupacct.OOMKill{Task: 3, Count: 1}, <-early)
	late := watch()
	assert.Equal(w, cgroupacct.OOMKill{Task: 3, Count: 1}, <-late)

	assert.Zero(w, wait(w.T, step, 0, bystander))
	finish(w.T, step)
	assert.Zero(w, <-early)
	assert.Zero(w, <-late)
}

func TestOOMIsReportedWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V1})
		step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
		reported := make(chan time.Time)
		go func() { _ = step.WatchOOM(t.Context(), func(cgroupacct.OOMKill) { reported <- time.Now() }) }()
		time.Sleep(time.Minute + time.Millisecond)
		w.exhaustMemory(step, 0)
		killed := time.Now()
		assert.WithinDuration(t, killed, <-reported, time.Second/2)
	})
}

func oomKillsStep(w *world) {
	node := w.open()
	step := create(w.T, node, stepID, cgroupacct.StepConfig{MemoryLimit: 32 * mib, OOMKillsStep: true})
	bystander := start(w.T, step, 0, exec.Command("cat"))
	_, step = w.takeOver(node)
	w.exhaustMemory(step, 1)
	bystander.outputEnds()
	assert.Equal(w, 137, wait(w.T, step, 0, bystander))
}

func pidsAndSignalOfOneTask(w *world) {
	checkOneTask(w.T, create(w.T, w.open(), stepID, cgroupacct.StepConfig{}), w.fake == nil)
}

func checkOneTask(t *testing.T, step *cgroupacct.Step, seesDescendants bool) {
	first := start(t, step, 0, exec.Command("cat"))
	second := start(t, step, 1, workload.Command("daemon=until-usr1", "print=ready", "input"))
	// The daemon's pid and "ready" come in either order, and a digit sorts first.
	child, err := strconv.Atoi(min(second.line(), second.line()))
	require.NoError(t, err)
	ofSecond := []int{second.Process.Pid}
	if seesDescendants {
		ofSecond = append(ofSecond, child)
	}
	for task, want := range map[int][]int{0: {first.Process.Pid}, 1: ofSecond, jobstep.WholeStep: append([]int{first.Process.Pid}, ofSecond...)} {
		pids, err := step.Pids(task)
		require.NoError(t, err)
		assert.ElementsMatch(t, want, pids, "task %d", task)
	}
	_, err = step.Pids(2)
	assert.ErrorIs(t, err, fs.ErrNotExist)
	assert.ErrorIs(t, step.SignalTask(t.Context(), 2, syscall.SIGTERM), fs.ErrNotExist)

	require.NoError(t, step.SignalTask(t.Context(), 1, syscall.SIGTERM))
	second.outputEnds()
	assert.Equal(t, 128+int(syscall.SIGTERM), wait(t, step, 1, second))
	assert.Zero(t, wait(t, step, 0, first))
}
