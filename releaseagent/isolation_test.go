package releaseagent_test

import (
	"fmt"
	"io/fs"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The tests here are of what a job or another user can do to the agent.

var isolationScenarios = []scenario{
	aUsersFlockStopsNoSweep, sweepRemovesAnyNesting, aJobsOwnCgroupsGoWithoutTheLock,
	sweepLeavesAStepThatIsRecoveredMeanwhile, sweepRemovesTheKeepersPlaceOnceEmpty,
}

func aUsersFlockStopsNoSweep(b *testbed.Bed) {
	for _, kind := range []int{unix.LOCK_EX, unix.LOCK_SH} {
		unlock := b.LockAsUser(b.Memory, kind)
		task := b.Mkdir(b.Memory + "/jobstep/uid_1/job_1/step_0/task_0")
		b.Mkdir(b.Memory + "/jobstep/uid_2/job_2/step_0/task_0")
		assert.Contains(b, release(b, task).Removed, task)
		sweepAll(b)
		assert.Empty(b, b.Cgroups())
		unlock()
	}
}

func sweepRemovesAnyNesting(b *testbed.Bed) {
	// The paths of the first chain add up to 80 MB, which the fake would store.
	longNames, levels := 200, 400
	if b.Tree != nil {
		longNames = 20
	}
	task := b.Mkdir(b.Memory + "/slurm/uid_1/job_1/step_0/task_0")
	require.Equal(b, longNames, b.Nest(task, strings.Repeat("n", 4000), longNames))
	require.Equal(b, levels, b.Nest(task, "n", levels))
	require.Equal(b, levels, b.Nest(b.Memory+"/slurm/uid_1/job_1", "n", levels), "Slurm gives the user this too")

	dry := sweep(b, b.Memory, releaseagent.SweepConfig{DryRun: true})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	report := sweep(b, b.Memory, releaseagent.SweepConfig{})
	runtime.ReadMemStats(&after)
	assert.Empty(b, b.Cgroups())
	assert.ElementsMatch(b, dry.Removed, report.Removed)
	assert.Less(b, len(strings.Join(report.Removed, "")), 100<<10)
	if b.Tree == nil {
		assert.Less(b, after.TotalAlloc-before.TotalAlloc, uint64(32<<20), "each walk copies a name a few times, and never its whole path")
	}
}

// rmdirSpy calls before ahead of each removal by path.
type rmdirSpy struct {
	fs.FS
	cgroupfs.System
	before func(dir string)
}

func (s rmdirSpy) Rmdir(dir string) error {
	s.before(dir)
	return s.System.Rmdir(dir)
}

func sweepSpying(b *testbed.Bed, before func(dir string)) releaseagent.Report {
	agent := agentWith(b, releaseagent.Config{FS: rmdirSpy{b.FS, b.Sys, before}})
	report, err := agent.Sweep(b.Context(), b.Memory, releaseagent.SweepConfig{})
	require.NoError(b, err)
	return report
}

func aJobsOwnCgroupsGoWithoutTheLock(b *testbed.Bed) {
	task := b.Memory + "/jobstep/uid_1/job_1/step_0/task_0"
	b.Mkdir(task + "/a/b")
	report := sweepSpying(b, func(dir string) {
		unlock, err := b.Sys.TryLock(b.Memory)
		if err == nil {
			unlock()
		}
		assert.Equal(b, strings.HasPrefix(dir, task+"/"), err == nil, "the lock is free at %s", dir)
	})
	assert.Len(b, report.Removed, 7)
}

func sweepLeavesAStepThatIsRecoveredMeanwhile(b *testbed.Bed) {
	first := b.Node(atTop)
	_, exits := b.Step(first, "1.0", 1)
	exits[0]()
	require.NoError(b, first.Close())
	step := b.Memory + "/jobstep/uid_1000/job_1/step_0"
	own := b.Mkdir(step + "/task_0/own")

	second := b.Node(atTop)
	var recovered []*cgroupacct.Step
	report := sweepSpying(b, func(dir string) {
		if dir == own {
			recovered, _ = second.Recover(b.Context())
		}
	})
	require.Len(b, recovered, 1)
	assert.Equal(b, []string{own}, report.Removed)
	assert.Equal(b, releaseagent.Claimed, reasons(report)[step])
	assert.NoError(b, recovered[0].Sample(0, new(jobstep.Usage)))
	assert.NoError(b, recovered[0].Remove(b.Context()))
}

func sweepRemovesTheKeepersPlaceOnceEmpty(b *testbed.Bed) {
	var exits []func()
	for _, h := range b.Mounts {
		exits = append(exits, b.Occupy(fmt.Sprintf("%s/jobstep/%s", h.Mount, cgroupfs.KeepersLeaf)))
	}
	before := b.Cgroups()
	sweepAll(b)
	assert.ElementsMatch(b, before, b.Cgroups(), "and no keeper is moved to the orphans")
	for _, exit := range exits {
		exit()
	}
	sweepAll(b)
	assert.Empty(b, b.Cgroups())
}

func TestAPrefixWhoseLimitCannotBeReadStays(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	prefix := b.Mkdir(b.Memory + "/slurm")
	b.Tree.Fail(cgrouptest.OpRead, "memory.limit_in_bytes", syscall.EMFILE)
	_, err := agentOn(b).Sweep(t.Context(), b.Memory, releaseagent.SweepConfig{})
	require.ErrorIs(t, err, syscall.EMFILE)
	assert.True(t, b.Exists(prefix))
}

func TestManagerAndAgentReadAPrefixAlike(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	const prefix = "/a/./b//"
	node := b.Node(cgroupacct.Config{Prefix: prefix})
	_, exits := b.Step(node, "1.0", 1)
	exits[0]()
	require.NoError(t, node.Close())
	report, err := agentWith(b, releaseagent.Config{Prefix: prefix}).Sweep(t.Context(), b.Memory, releaseagent.SweepConfig{})
	require.NoError(t, err)
	assert.Contains(t, report.Removed, b.Memory+"/a/b/uid_1000")
}
