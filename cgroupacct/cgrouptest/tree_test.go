package cgrouptest_test

import (
	"context"
	"fmt"
	"io/fs"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The kernel's rules are tested by cgroupacct's suite, which also runs on a real
// one. These tests are of what only a fake has.

var id = jobstep.MustStepID("7.0")

func onLayouts(t *testing.T, test func(*testing.T, *cgrouptest.Tree)) {
	t.Parallel()
	for _, layout := range []cgrouptest.Layout{cgrouptest.V1, cgrouptest.V2, cgrouptest.Hybrid} {
		t.Run(string(layout), func(t *testing.T) { test(t, cgrouptest.New(t, cgrouptest.Config{Layout: layout})) })
	}
}

// newStep has a made-up process in task 0.
func newStep(t *testing.T, tree *cgrouptest.Tree) (step *cgroupacct.Step, pid int) {
	node, err := cgroupacct.Open(tree.Config())
	require.NoError(t, err)
	step, err = node.Create(t.Context(), id, cgroupacct.StepConfig{})
	require.NoError(t, err)
	pid = tree.Spawn()
	require.NoError(t, step.Attach(t.Context(), 0, pid))
	return step, pid
}

func reads(t *testing.T, step *cgroupacct.Step, want map[jobstep.Metric]uint64) {
	t.Helper()
	for _, task := range []int{0, jobstep.WholeStep} {
		var usage jobstep.Usage
		require.NoError(t, step.Sample(task, &usage))
		for m, value := range want {
			got, ok := usage.Get(m)
			assert.True(t, ok && got == value, "task %d: want %s=%d in %s", task, m.Name, value, usage)
		}
	}
}

func TestWhatIsSetIsRead(t *testing.T) {
	onLayouts(t, func(t *testing.T, tree *cgrouptest.Tree) {
		step, _ := newStep(t, tree)
		set := map[jobstep.Metric]uint64{
			cgroupacct.MemoryRSS: 1000, cgroupacct.MemoryCache: 300, cgroupacct.MemoryShared: 20, cgroupacct.MemorySwap: 4,
			cgroupacct.MajorFaults: 5, cgroupacct.OOMKills: 6, cgroupacct.CPUUser: 1230e6, cgroupacct.CPUSystem: 70e6,
		}
		for m, value := range set {
			tree.Set(id, 0, m, value)
		}
		reads(t, step, set)
		reads(t, step, map[jobstep.Metric]uint64{cgroupacct.MemoryCurrent: 1300, cgroupacct.MemoryWorkingSet: 1020})

		tree.Exit(id, 0)
		reads(t, step, map[jobstep.Metric]uint64{
			cgroupacct.MemoryRSS: 0, cgroupacct.MemorySwap: 0, cgroupacct.MemoryCurrent: 300,
			cgroupacct.MemoryPeak: 1300, cgroupacct.CPUUser: 1230e6,
		})
	})
}

func TestMadeUpProcessesActOnSignals(t *testing.T) {
	onLayouts(t, func(t *testing.T, tree *cgrouptest.Tree) {
		step, pid := newStep(t, tree)
		for _, signal := range []syscall.Signal{syscall.SIGCONT, syscall.SIGTERM, syscall.SIGINT} {
			require.NoError(t, step.Signal(t.Context(), signal))
		}
		assert.Equal(t, []syscall.Signal{syscall.SIGCONT, syscall.SIGTERM}, tree.Signals(pid))
	})
}

func TestUnkillableInVirtualTime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		tree := cgrouptest.NewV2(t)
		step, pid := newStep(t, tree)
		tree.SetUnkillable(pid)
		began := time.Now()
		require.ErrorIs(t, step.Kill(t.Context()), context.DeadlineExceeded)
		assert.Equal(t, time.Minute, time.Since(began))
		tree.ExitProcess(pid)
		require.NoError(t, step.Remove(t.Context()))
		assert.Empty(t, tree.StepDirs(id))
	})
}

func TestRealCommandsEnd(t *testing.T) {
	t.Parallel()
	killed, forgotten := exec.Command("sleep", "600"), exec.Command("sleep", "600")
	t.Run("test", func(t *testing.T) {
		tree := cgrouptest.NewV2(t)
		step, _ := newStep(t, tree)
		require.NoError(t, step.Start(t.Context(), 1, killed))
		require.NoError(t, step.Start(t.Context(), 2, forgotten))
		tree.OOMKill(id, 1)
		status, err := step.Wait(1, killed)
		require.NoError(t, err)
		assert.Equal(t, 137, status)
	})
	assert.EqualError(t, forgotten.Wait(), "signal: killed")
}

func TestCrashFreesStepsForRecovery(t *testing.T) {
	onLayouts(t, func(t *testing.T, tree *cgrouptest.Tree) {
		newStep(t, tree)
		node, err := cgroupacct.Open(tree.Config())
		require.NoError(t, err)
		steps, err := node.Recover(t.Context())
		require.NoError(t, err)
		require.Empty(t, steps)

		tree.Crash()
		steps, err = node.Recover(t.Context())
		require.NoError(t, err)
		require.Len(t, steps, 1)
		require.NoError(t, steps[0].Remove(t.Context()))
		require.NoError(t, node.Close())
		assert.Empty(t, tree.Cgroups())
	})
}

func TestFSIsAFileSystem(t *testing.T) {
	onLayouts(t, func(t *testing.T, tree *cgrouptest.Tree) {
		_, pid := newStep(t, tree)
		procs := strings.TrimPrefix(tree.StepDirs(id)[0], "/") + "/task_0/cgroup.procs"
		data, err := fs.ReadFile(tree.FS(), procs)
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprintln(pid), string(data))
		assert.NoError(t, fstest.TestFS(struct{ fs.FS }{tree.FS()}, procs))
	})
}

// recorder keeps the failures that would fail a test.
type recorder struct {
	testing.TB
	failures []string
}

func (r *recorder) Errorf(format string, args ...any) {
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func TestMisuseFailsTheTest(t *testing.T) {
	t.Parallel()
	r := &recorder{TB: t}
	tree := cgrouptest.NewV2(r)
	newStep(t, tree)
	tree.Set(id, 0, cgroupacct.MajorFaults, 2)
	task := tree.StepDirs(id)[0] + "/task_0"
	for want, misuse := range map[string]func(){
		"has no task 1":              func() { tree.SetMemory(id, 1, 1) },
		"step 8.0 has no task":       func() { tree.OOMKill(jobstep.MustStepID("8.0"), 0) },
		"cannot be set":              func() { tree.Set(id, 0, cgroupacct.MemoryPeak, 1) },
		"cannot fall from 2 to 1":    func() { tree.Set(id, 0, cgroupacct.MajorFaults, 1) },
		"no process 1":               func() { tree.SetUnkillable(1) },
		"no cgroup /nowhere":         func() { tree.SpawnIn("/nowhere") },
		"in the same hierarchy":      func() { tree.SpawnIn(task, task) },
		"below a mount point":        func() { tree.Mkdir("/tmp/x") },
		"syntax error in pattern":    func() { tree.Fail(cgrouptest.OpRead, "[", syscall.EIO) },
		`unknown kind of access "x"`: func() { tree.Fail("x", "*", syscall.EIO) },
		"needs an error":             func() { tree.Fail(cgrouptest.OpRead, "*", nil) },
	} {
		r.failures = nil
		misuse()
		if assert.Len(t, r.failures, 1, want) {
			assert.Contains(t, r.failures[0], want)
		}
	}
}
