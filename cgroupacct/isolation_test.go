package cgroupacct_test

import (
	"context"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// isolationSuite is of what keeps a job, another user and a keeper apart. It runs
// unchanged on the fake trees and on the real kernel.
var isolationSuite = map[string]func(*testbed.Bed){
	"UsersFlockStopsNothing":      usersFlockStopsNothing,
	"RootStillExcludesRoot":       rootStillExcludesRoot,
	"CreateOutlastsAnOlderAgent":  createOutlastsAnOlderAgent,
	"JobsCgroupsGoWithoutTheLock": jobsCgroupsGoWithoutTheLock,
	"JobsCgroupsAreBounded":       jobsCgroupsAreBounded,
	"KillAndSampleReachAnyDepth":  killAndSampleReachAnyDepth,
	"KeeperIsNoPartOfTheStep":     keeperIsNoPartOfTheStep,
	"KeepersPlaceGoesAtClose":     keepersPlaceGoesAtClose,
	"FailedKeeperLeavesNothing":   failedKeeperLeavesNothing,
}

func TestIsolation(t *testing.T) {
	t.Parallel()
	for name, test := range isolationSuite {
		for _, layout := range layouts {
			t.Run(name+"/"+string(layout), func(t *testing.T) {
				t.Parallel()
				test(testbed.Fake(t, layout))
			})
		}
	}
}

func TestKernelIsolation(t *testing.T) {
	testbed.Kernel(t)
	for name, test := range isolationSuite {
		t.Run(name, func(t *testing.T) { test(testbed.Kernel(t)) })
	}
}

// atMounts puts the steps in the same place on every bed.
var atMounts = cgroupacct.Config{Prefix: "/jobstep"}

const firstStepDir = "/jobstep/uid_1000/job_1/step_0"

func usersFlockStopsNothing(b *testbed.Bed) {
	for _, kind := range []int{unix.LOCK_EX, unix.LOCK_SH} {
		var unlocks []func()
		for _, h := range b.Mounts {
			unlocks = append(unlocks, b.LockAsUser(h.Mount, kind))
		}
		node := b.Node(atMounts)
		step, _ := b.Step(node, "1.0", 2)
		_, err := node.Recover(b.Context())
		require.NoError(b, err)
		require.NoError(b, step.Remove(b.Context()))
		assert.Empty(b, b.Cgroups())
		for _, unlock := range unlocks {
			unlock()
		}
	}
}

func rootStillExcludesRoot(b *testbed.Bed) {
	b.LockAsUser(b.Memory, unix.LOCK_EX)
	b.Lock(b.Memory)
	_, err := cgroupacct.Open(cgroupacct.Config{FS: b.FS, Prefix: "/jobstep", LockTimeout: 50 * time.Millisecond})
	assert.ErrorContains(b, err, "wait for the lock on "+b.Memory)
}

func TestKernelTellsWhoseFlockItIs(t *testing.T) {
	b := testbed.Kernel(t)
	dir, err := os.Open(b.Memory)
	require.NoError(t, err)
	defer dir.Close()
	take := func(timeout time.Duration) error {
		return cgroupfs.NewLock(b.Sys, b.Memory, timeout).Do(t.Context(), func() error { return nil })
	}
	// As after "flock 9" in a shell, the process that took the lock is gone.
	taker := workload.Command("flock=2")
	taker.ExtraFiles = []*os.File{dir}
	require.NoError(t, taker.Run())
	require.ErrorIs(t, take(3*time.Second), context.DeadlineExceeded, "root has the descriptor")

	b.RunAsUser(dir)
	require.NoError(t, dir.Close())
	require.NoError(t, take(patient), "only a user has it")
}

// spiedSystem lets a test act just before some of a manager's calls.
type spiedSystem struct {
	fs.FS
	cgroupfs.System
	kernel.Kernel
	before func(call, path string)
}

func (s spiedSystem) Mkdir(dir string, mode fs.FileMode) error {
	s.before("mkdir", dir)
	return s.System.Mkdir(dir, mode)
}

func (s spiedSystem) TryLock(dir string) (func(), error) {
	s.before("lock", dir)
	return s.System.TryLock(dir)
}

func (s spiedSystem) OpenCursor(dir string) (cgroupfs.Cursor, error) {
	s.before("walk", dir)
	return s.System.OpenCursor(dir)
}

func spiedNode(b *testbed.Bed, before func(call, path string)) *cgroupacct.Node {
	node, err := cgroupacct.Open(cgroupacct.Config{Prefix: "/jobstep", FS: spiedSystem{b.FS, b.Sys, kernel.Of(b.Sys), before}})
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, node.Close()) })
	return node
}

// An agent that knows only the flock gets in if the user lets go during our turn.
func createOutlastsAnOlderAgent(b *testbed.Bed) {
	b.LockAsUser(b.Memory, unix.LOCK_EX)
	dir := b.Memory + firstStepDir
	var tookJob, tookStep bool
	node := spiedNode(b, func(call, path string) {
		switch {
		case call == "mkdir" && path == dir && !tookJob:
			tookJob = b.Sys.Rmdir(filepath.Dir(dir)) == nil
		case call == "lock" && path == b.Memory && !tookStep:
			tookStep = b.Sys.Rmdir(dir) == nil
		}
	})
	step, _ := b.Step(node, "1.0", 1)
	assert.True(b, tookJob && tookStep)
	require.NoError(b, step.Remove(b.Context()))
	assert.Empty(b, b.Cgroups())
}

func jobsCgroupsGoWithoutTheLock(b *testbed.Bed) {
	walks := 0
	node := spiedNode(b, func(call, path string) {
		if call != "walk" || !strings.HasPrefix(path, b.Memory+firstStepDir) {
			return
		}
		walks++
		unlock, err := b.Sys.TryLock(b.Memory)
		require.NoError(b, err, "the lock is held for a walk of %s", path)
		unlock()
	})
	task := b.Mkdir(b.Memory + firstStepDir + "/task_0")
	name := strings.Repeat("n", 4000)
	require.Equal(b, 20, b.Nest(task, name, 20), "in a stale step of the same name")
	step, _ := b.Step(node, "1.0", 1)
	require.Equal(b, 20, b.Nest(task, name, 20))
	require.NoError(b, step.Remove(b.Context()))
	assert.GreaterOrEqual(b, walks, 2)
	assert.False(b, b.Exists(task))
}

func jobsCgroupsAreBounded(b *testbed.Bed) {
	step, _ := b.Step(b.Node(atMounts), "1.0", 2)
	if b.Layout == cgrouptest.V1 {
		require.NoError(b, step.Remove(b.Context()))
		b.Skip("only cgroup v2 has bounds")
	}
	dir := b.Unified() + firstStepDir
	assert.Equal(b, 64, b.Nest(dir+"/task_0", "n", 100))
	assert.Equal(b, "4098", b.Read(dir+"/cgroup.max.descendants"), "two tasks, and 4,096 of the job's own")
	for _, file := range []string{"/cgroup.max.depth", "/cgroup.max.descendants"} {
		info, err := b.Sys.Stat(dir + file)
		require.NoError(b, err)
		assert.Zero(b, info.UID, "the job cannot raise %s", file)
	}

	// Making thousands is slow, so the bound comes down to what there is.
	b.Write(dir+"/cgroup.max.descendants", "66")
	assert.Zero(b, b.Nest(dir+"/task_1", "n", 1))
	pid, _ := b.Process()
	assert.NoError(b, step.Attach(b.Context(), 2, pid), "a task still fits")
	require.NoError(b, step.Remove(b.Context()))
}

func killAndSampleReachAnyDepth(b *testbed.Bed) {
	node := b.Node(atMounts)
	step, _ := b.Step(node, "1.0", 1)
	pid, _ := b.Process()
	require.NoError(b, step.Attach(b.Context(), 0, pid))
	name := strings.Repeat("n", 1000)
	for _, h := range b.Mounts {
		task := h.Mount + firstStepDir + "/task_0"
		if !b.Exists(task) {
			continue
		}
		deepest := task + strings.Repeat("/"+name, b.Nest(task, name, 100))
		b.Write(deepest+"/cgroup.procs", strconv.Itoa(pid))
		if h.Has("freezer") {
			b.Write(deepest+"/freezer.state", "FROZEN") // which outlasts SIGKILL
		}
	}
	pids, err := step.Pids(0)
	require.NoError(b, err)
	assert.Contains(b, pids, pid)
	require.NoError(b, step.Sample(jobstep.WholeStep, new(jobstep.Usage)))
	require.NoError(b, step.Remove(b.Context()))
	assert.Empty(b, b.Cgroups())
}

func startKeeper(b *testbed.Bed, step *cgroupacct.Step) (keeper *exec.Cmd, end func()) {
	keeper = exec.Command("sleep", "3600")
	require.NoError(b, keeper.Start())
	end = func() {
		_ = keeper.Process.Kill()
		_ = keeper.Wait()
	}
	b.Cleanup(end)
	require.NoError(b, kept.Of(step).PlaceKeeper(b.Context(), keeper.Process.Pid))
	return keeper, end
}

func keeperIsNoPartOfTheStep(b *testbed.Bed) {
	node := b.Node(atMounts)
	step, _ := b.Step(node, "1.0", 1)
	other, _ := b.Step(node, "2.0", 0)
	keeper, endKeeper := startKeeper(b, step)
	for _, h := range b.Mounts {
		isTracker := h.V2 || h.Has("name=systemd")
		if isTracker || b.Exists(h.Mount+firstStepDir) {
			place, err := h.Of(b.Sys, keeper.Process.Pid)
			require.NoError(b, err)
			assert.Equal(b, h.Mount+"/jobstep/"+cgroupfs.KeepersLeaf, place.Dir)
		}
	}
	assert.Equal(b, []int{0}, step.Tasks())
	require.NoError(b, other.Remove(b.Context()))
	require.NoError(b, step.Signal(b.Context(), syscall.SIGTERM))
	_, err := step.Finish(b.Context())
	require.NoError(b, err)
	require.NoError(b, step.WaitEmpty(b.Context()))

	require.NoError(b, keeper.Process.Signal(syscall.SIGUSR1))
	assert.EqualError(b, keeper.Wait(), "signal: user defined signal 1", "it lived until now")
	endKeeper()
	require.NoError(b, step.Remove(b.Context()))
	assert.Empty(b, b.Cgroups())
}

func keepersPlaceGoesAtClose(b *testbed.Bed) {
	node := b.Node(cgroupacct.Config{})
	step, _ := b.Step(node, "1.0", 0)
	_, endKeeper := startKeeper(b, step)
	require.NoError(b, step.Remove(b.Context()))
	assert.True(b, b.Exists(node.Dirs()[0]+"/"+cgroupfs.KeepersLeaf))
	endKeeper()
	require.NoError(b, node.Close())
	assert.Empty(b, b.Cgroups())
}

func failedKeeperLeavesNothing(b *testbed.Bed) {
	step, _ := b.Step(b.Node(atMounts), "1.0", 0)
	before := b.Cgroups()
	keeper := exec.Command("sleep", "3600")
	require.NoError(b, keeper.Start())
	ctx, cancel := context.WithCancel(b.Context())
	cancel()
	assert.ErrorIs(b, kept.Of(step).PlaceKeeper(ctx, keeper.Process.Pid), context.Canceled)
	require.NoError(b, keeper.Process.Kill())
	require.Error(b, keeper.Wait())
	assert.ElementsMatch(b, before, b.Cgroups())
}

func TestKeeperOutlivesACrashOnTheFake(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	step, _ := b.Step(b.Node(atMounts), "1.0", 1)
	keeper, _ := startKeeper(b, step)
	b.Tree.Crash()
	steps, err := b.Node(atMounts).Recover(t.Context())
	require.NoError(t, err)
	require.Len(t, steps, 1)
	require.NoError(t, steps[0].Remove(t.Context()))
	pids, err := cgroupfs.Pids(b.Sys, b.Memory+"/jobstep/"+cgroupfs.KeepersLeaf)
	require.NoError(t, err)
	assert.Equal(t, []int{keeper.Process.Pid}, pids)
}

func TestKeeperWithoutCgroupsIsNoPartOfTheStep(t *testing.T) {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(t, err)
	step := create(t, closing(t, node), jobstep.MustStepID("1.0"), cgroupacct.StepConfig{})
	keeper := exec.Command("sleep", "3600")
	require.NoError(t, keeper.Start())
	require.NoError(t, kept.Of(step).PlaceKeeper(t.Context(), keeper.Process.Pid))
	assert.Empty(t, finish(t, step).Tasks)
	require.NoError(t, keeper.Process.Signal(syscall.SIGUSR1))
	assert.EqualError(t, keeper.Wait(), "signal: user defined signal 1")
}
