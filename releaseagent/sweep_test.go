package releaseagent_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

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

var sweepScenarios = []scenario{
	sweepRemovesOnlyWhatIsEmpty, sweepStaysInJobHierarchies, sweepWithAConfiguredPrefix, sweepKeepsAPrefixWithALimit,
	sweepTakesNamesAsNames, sweepHonoursKeepAndAge, sweepSparesALiveManager, sweepSparesStepsKeptForRecovery,
	sweepSparesAHierarchyInAClaimedTask, sweepCleansAHierarchyInARunningTask, sweepIgnoresAForgedMark, sweepWaitsForTheLock,
	sweepSparesALiveSlurmstepd, sweepSparesTheTasksOfALiveSlurmStep, sweepSaysWhichPrefixItDoesNotKnow,
}

// atTop has a manager put its steps in the same place on every bed.
var atTop = cgroupacct.Config{Prefix: "/jobstep"}

func sweepRemovesOnlyWhatIsEmpty(b *testbed.Bed) {
	user := b.Memory + "/jobstep/uid_7"
	step := user + "/job_1/step_0"
	exit := b.Occupy(step + "/task_0/busy")
	b.Mkdir(step + "/task_0/about to be used")
	b.Mkdir(step + "/task_1/a")
	b.Mkdir(user + "/job_2/step_batch")
	before := b.Cgroups()

	dry := sweep(b, b.Memory, releaseagent.SweepConfig{DryRun: true})
	assert.ElementsMatch(b, before, b.Cgroups())
	report := sweepAll(b)
	assert.ElementsMatch(b, []string{step + "/task_1/a", step + "/task_1", user + "/job_2/step_batch", user + "/job_2"}, report.Removed)
	assert.Equal(b, map[string]releaseagent.Reason{
		step + "/task_0": releaseagent.InUse, step: releaseagent.HasChildren, user + "/job_1": releaseagent.HasChildren,
		user: releaseagent.HasChildren, b.Memory + "/jobstep": releaseagent.HasChildren,
	}, reasons(report))
	assert.ElementsMatch(b, report.Removed, dry.Removed)
	assert.ElementsMatch(b, report.Kept, dry.Kept)
	assert.ElementsMatch(b, before, append(b.Cgroups(), report.Removed...))

	exit()
	sweep(b, user, releaseagent.SweepConfig{})
	assert.Equal(b, []string{b.Memory + "/jobstep"}, b.Cgroups(), "nothing above dir goes")
	assert.Zero(b, sweep(b, user, releaseagent.SweepConfig{}), "gone is a success")
}

func sweepStaysInJobHierarchies(b *testbed.Bed) {
	for _, foreign := range []string{"docker/uid_1/job_1/step_0/task_0", "jobsteps/a", "slurmd.service", "slurm_", "scope/job_1/step_0/slurm"} {
		b.Mkdir(b.Memory + "/" + foreign)
	}
	foreign := b.Cgroups()
	for _, prefix := range []string{"jobstep", "slurm", "slurm_n1", "docker/jobstep"} {
		b.Mkdir(b.Memory + "/" + prefix + "/uid_1/job_1")
	}
	assert.Len(b, sweepAll(b).Removed, 12)
	assert.ElementsMatch(b, foreign, b.Cgroups())
}

func sweepWithAConfiguredPrefix(b *testbed.Bed) {
	for _, dir := range []string{"site/jobs", "deep/site/jobs", "offsite/jobs", "jobstep"} {
		b.Mkdir(b.Memory + "/" + dir + "/uid_1")
	}
	for _, c := range []struct{ prefix, swept string }{{"/site/jobs/", "/site/jobs"}, {"site/jobs", "/deep/site/jobs"}} {
		report, err := agentWith(b, releaseagent.Config{Prefix: c.prefix}).Sweep(b.Context(), b.Memory, releaseagent.SweepConfig{})
		require.NoError(b, err)
		assert.Equal(b, []string{b.Memory + c.swept + "/uid_1"}, report.Removed)
		assert.Equal(b, releaseagent.SitePrefix, reasons(report)[b.Memory+c.swept])
	}
}

func sweepKeepsAPrefixWithALimit(b *testbed.Bed) {
	prefix, file := b.Mkdir(b.Memory+"/slurm"), "/memory.limit_in_bytes"
	if b.Layout == cgrouptest.V2 {
		b.Write(b.Memory+"/cgroup.subtree_control", "+memory")
		file = "/memory.max"
	}
	b.Write(prefix+file, "1073741824")
	b.Mkdir(prefix + "/uid_1")
	assert.Equal(b, releaseagent.Report{
		Removed: []string{prefix + "/uid_1"}, Kept: []releaseagent.Kept{{Dir: prefix, Reason: releaseagent.SitePrefix}},
	}, sweepAll(b))
}

func sweepTakesNamesAsNames(b *testbed.Bed) {
	task := b.Memory + "/jobstep/uid_1/job_1/step_0/task_0"
	for _, name := range []string{"a b", "x;echo EVALUATED", `"'$(id)`, "-n", "...", "\x1b[2J\xff", "slurm", "uid_0/job_1/step_0/task_0"} {
		b.Mkdir(task + "/" + name)
	}
	assert.Equal(b, []string{task + "/a b"}, release(b, task+"/a b").Removed)
	deep := b.Mkdir(task + strings.Repeat("/"+strings.Repeat("n", 200), 45))
	require.Greater(b, len(deep), 2*unix.PathMax)
	exit := b.Occupy(deep)
	assert.Equal(b, []string{task + "/slurm"}, sweepAll(b).Removed, "only a nested prefix goes while the task runs")
	exit()
	sweepAll(b)
	assert.Empty(b, b.Cgroups())
}

func sweepHonoursKeepAndAge(b *testbed.Bed) {
	job := b.Memory + "/jobstep/uid_1/job_1"
	kept, stale := b.Mkdir(job+"/step_0/task_0"), b.Mkdir(job+"/step_1/task_0")
	report := sweep(b, b.Memory, releaseagent.SweepConfig{MinAge: time.Hour})
	assert.Empty(b, report.Removed)
	assert.Equal(b, releaseagent.TooYoung, reasons(report)[stale])

	cfg := releaseagent.SweepConfig{MinAge: time.Nanosecond, Keep: func(_ string, id jobstep.StepID) bool { return id.String() == "1.0" }}
	report = sweep(b, b.Memory, cfg)
	assert.Equal(b, []string{stale, job + "/step_1"}, report.Removed)
	assert.Equal(b, releaseagent.Vetoed, reasons(report)[job+"/step_0"])
	assert.Empty(b, sweep(b, kept, cfg).Removed, "Keep is asked about what lies above dir too")
	report = sweep(b, b.Memory, releaseagent.SweepConfig{Keep: func(dir string, _ jobstep.StepID) bool { return dir == kept }})
	assert.Equal(b, releaseagent.Vetoed, reasons(report)[kept], "and about a step's only task")
}

func sweepSparesALiveManager(b *testbed.Bed) {
	node := b.Node(atTop)
	b.Step(node, "1.1", 0)
	step, exits := b.Step(node, "1.0", 1)
	exits[0]()
	dir := b.Memory + "/jobstep/uid_1000/job_1/step_0"
	report := sweep(b, testbed.Root, releaseagent.SweepConfig{IgnoreRecovery: true})
	assert.Empty(b, report.Removed)
	assert.Equal(b, releaseagent.Claimed, reasons(report)[dir])
	assert.Equal(b, releaseagent.Report{Kept: []releaseagent.Kept{{Dir: dir, Reason: releaseagent.Claimed}}}, release(b, dir+"/task_0"))
	require.NoError(b, step.Sample(0, new(jobstep.Usage)))

	require.NoError(b, node.Close())
	sweepAll(b)
	assert.Empty(b, b.Cgroups())
}

func sweepSparesStepsKeptForRecovery(b *testbed.Bed) {
	node := b.Node(cgroupacct.Config{Prefix: "/jobstep", KeepForRecovery: true})
	_, exits := b.Step(node, "1.0", 1)
	exits[0]()
	require.NoError(b, node.Close())
	dir := b.Memory + "/jobstep/uid_1000/job_1/step_0"
	report := sweepAll(b)
	assert.Empty(b, report.Removed)
	assert.Equal(b, releaseagent.ForRecovery, reasons(report)[dir])
	assert.Empty(b, release(b, dir+"/task_0").Removed)

	sweep(b, testbed.Root, releaseagent.SweepConfig{IgnoreRecovery: true})
	assert.Empty(b, b.Cgroups())
}

func sweepSparesAHierarchyInAClaimedTask(b *testbed.Bed) {
	_, exits := b.Step(b.Node(cgroupacct.Config{Prefix: "/outer"}), "1.0", 1)
	exits[0]()
	nested := b.Mkdir(b.Memory + "/outer/uid_1000/job_1/step_0/task_0/jobstep/uid_1/job_2")
	assert.Empty(b, sweepAll(b).Removed)
	assert.Empty(b, sweep(b, nested, releaseagent.SweepConfig{}).Removed)
	assert.Empty(b, release(b, nested).Removed)
}

func sweepCleansAHierarchyInARunningTask(b *testbed.Bed) {
	task := b.Memory + "/slurm/uid_1/job_1/step_0/task_0"
	b.Occupy(task + "/shell")
	own := b.Mkdir(task + "/own")
	b.Mkdir(task + "/jobstep/uid_1")
	assert.Equal(b, releaseagent.InUse, reasons(release(b, own))[own])
	assert.Equal(b, []string{task + "/jobstep/uid_1", task + "/jobstep"}, sweepAll(b).Removed)
}

func sweepIgnoresAForgedMark(b *testbed.Bed) {
	// Slurm hands the step's own directory to the user.
	for _, step := range []string{"/jobstep/uid_1/job_1/step_0/task_0/uid_1/job_1/step_0", "/slurm/uid_1/job_1/step_0"} {
		forged := b.Mkdir(b.Memory + step)
		require.NoError(b, b.Sys.Chown(forged, 1000))
		require.NoError(b, b.Sys.Chmod(forged, 0o755|cgroupfs.KeepMode))
	}
	sweepAll(b)
	assert.Empty(b, b.Cgroups())
}

func sweepSparesALiveSlurmstepd(b *testbed.Bed) {
	for _, job := range []string{"job_1", "s1FXMAP8QWAG00"} {
		sweepBesideSlurmstepd(b, job)
	}
}

func sweepBesideSlurmstepd(b *testbed.Bed, job string) {
	scope := b.Unified() + "/slurmstepd.scope"
	step, stale := scope+"/"+job+"/step_0", scope+"/"+job+"/step_1"
	exit := b.Occupy(step + "/slurm")
	finished := b.Mkdir(step + "/user/task_0")
	b.Mkdir(step + "/user/task_special")
	b.Mkdir(stale + "/slurm")
	assert.Equal(b, releaseagent.Report{Kept: []releaseagent.Kept{{Dir: scope, Reason: releaseagent.UnknownPrefix}}}, sweepAll(b), "its slurm leaves are no job hierarchies")
	agent := agentWith(b, releaseagent.Config{Prefix: "slurmstepd.scope"})
	report, err := agent.Sweep(b.Context(), scope, releaseagent.SweepConfig{})
	require.NoError(b, err)
	assert.Equal(b, []string{stale + "/slurm", stale}, report.Removed)
	assert.Equal(b, releaseagent.Claimed, reasons(report)[step])
	report, err = agent.Release(b.Context(), finished)
	require.NoError(b, err)
	assert.Empty(b, report.Removed)

	exit()
	_, err = agent.Sweep(b.Context(), scope, releaseagent.SweepConfig{})
	require.NoError(b, err)
	assert.Equal(b, []string{scope}, b.Cgroups())
}

func sweepSparesTheTasksOfALiveSlurmStep(b *testbed.Bed) {
	const step = "/slurm/uid_1/job_1/step_0"
	memory, freezer := b.V1("memory"), b.V1("freezer")
	for _, live := range []string{memory + step, memory + step + "/task_1", freezer + step} {
		exit := b.Occupy(live)
		ended, stale := b.Mkdir(memory+step+"/task_0"), b.Mkdir(memory+"/slurm/uid_1/job_1/step_1/task_0")
		report := sweepAll(b)
		assert.Equal(b, releaseagent.Claimed, reasons(report)[ended], live)
		assert.Contains(b, report.Removed, stale)
		exit()
		sweepAll(b)
		assert.Empty(b, b.Cgroups())
	}
}

func sweepSaysWhichPrefixItDoesNotKnow(b *testbed.Bed) {
	prefix := b.Mkdir(b.Memory + "/mine")
	want := releaseagent.Report{Kept: []releaseagent.Kept{{Dir: prefix, Reason: releaseagent.UnknownPrefix}}}
	assert.Equal(b, want, sweep(b, prefix, releaseagent.SweepConfig{}))
	b.Mkdir(prefix + "/uid_1/job_1/step_0")
	assert.Equal(b, want, sweepAll(b))
	for _, dir := range []string{prefix, prefix + "/uid_1/job_1"} {
		_, err := agentOn(b).Sweep(b.Context(), dir, releaseagent.SweepConfig{})
		assert.ErrorIs(b, err, releaseagent.ErrRefused)
		assert.ErrorContains(b, err, `give the prefix "/mine"`)
	}
}

func sweepWaitsForTheLock(b *testbed.Bed) {
	unlock := b.Lock(b.Memory)
	dir := b.Mkdir(b.Memory + "/slurm/uid_1/job_1")
	agent := agentWith(b, releaseagent.Config{LockTimeout: 20 * time.Millisecond})
	_, err := agent.Sweep(b.Context(), b.Memory, releaseagent.SweepConfig{})
	require.ErrorIs(b, err, context.DeadlineExceeded)
	_, err = agent.Release(b.Context(), dir)
	require.ErrorContains(b, err, "wait for the lock on "+b.Memory)
	require.True(b, b.Exists(dir))

	report, err := agent.Sync(b.Context(), dir)
	require.NoError(b, err)
	assert.Equal(b, []string{dir}, report.Removed)
	unlock()
}

func TestSweepCarriesOnPastFailures(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	for job := range 15 {
		b.Mkdir(fmt.Sprintf("%s/jobstep/uid_1/job_%d", b.Memory, job))
	}
	good := b.Mkdir(b.Memory + "/jobstep/uid_2")
	b.Tree.Fail(cgrouptest.OpRmdir, "job_*", syscall.EIO)
	report, err := agentOn(b).Sweep(t.Context(), b.Memory, releaseagent.SweepConfig{})
	require.ErrorIs(t, err, syscall.EIO)
	assert.ErrorContains(t, err, "and 5 more")
	assert.Equal(t, []string{good}, report.Removed)
	assert.Equal(t, releaseagent.Failed, reasons(report)[b.Memory+"/jobstep/uid_1/job_3"])
}

func TestAStepWhoseClaimCannotBeCheckedStays(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	b.Mkdir(b.Memory + "/jobstep/uid_1/job_1/step_0")
	b.Tree.Fail(cgrouptest.OpRead, "cgroup.max.depth", syscall.EACCES)
	report, err := agentOn(b).Sweep(t.Context(), b.Memory, releaseagent.SweepConfig{})
	require.ErrorIs(t, err, syscall.EACCES)
	assert.Empty(t, report.Removed)
}

func TestMinAgeTellsOldFromNew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testbed.Fake(t, cgrouptest.V1)
		old := b.Mkdir(b.Memory + "/jobstep/uid_1/job_1")
		time.Sleep(time.Hour)
		b.Mkdir(b.Memory + "/jobstep/uid_1/job_2")
		assert.Equal(t, []string{old}, sweep(b, b.Memory, releaseagent.SweepConfig{MinAge: time.Minute}).Removed)
	})
}

func TestALongSweepLetsAManagerIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testbed.Fake(t, cgrouptest.V1)
		node := b.Node(cgroupacct.Config{Prefix: "/jobstep", LockTimeout: time.Second})
		for step := range 100 {
			b.Mkdir(fmt.Sprintf("%s/jobstep/uid_1/job_1/step_%d", b.Memory, step))
		}
		done := make(chan releaseagent.Report)
		go func() {
			done <- sweep(b, b.Memory, releaseagent.SweepConfig{Keep: func(string, jobstep.StepID) bool {
				time.Sleep(100 * time.Millisecond)
				return false
			}})
		}()
		synctest.Wait()
		b.Step(node, "2.0", 1)
		assert.Len(t, (<-done).Removed, 102)
	})
}

func TestSweepRemovesADeadManagersLeaf(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	leaf := b.Memory + "/system.slice/jobstep.manager"
	exit := b.Occupy(leaf)
	assert.Empty(t, sweepAll(b).Removed)
	exit()
	assert.Equal(t, []string{leaf}, sweepAll(b).Removed)
}

func TestReportKeepsItsJSONForm(t *testing.T) {
	golden, err := os.ReadFile("testdata/golden/report.json")
	require.NoError(t, err)
	report := releaseagent.Report{Removed: []string{"/a"}}
	for _, reason := range []releaseagent.Reason{
		releaseagent.InUse, releaseagent.HasChildren, releaseagent.Claimed, releaseagent.ForRecovery,
		releaseagent.TooYoung, releaseagent.Vetoed, releaseagent.SitePrefix, releaseagent.Failed,
	} {
		report.Kept = append(report.Kept, releaseagent.Kept{Dir: "/b", Reason: reason})
	}
	data, err := json.Marshal(report)
	require.NoError(t, err)
	assert.JSONEq(t, string(golden), string(data))
}

// In a tree that Slurm made, anyone can open the claim file and take a shared lock.
func TestKernelSharedLockIsNoClaim(t *testing.T) {
	b := testbed.Kernel(t)
	b.Mkdir(b.Memory + "/slurm/uid_1/job_1/step_0")
	user := cgroupfs.Cgroup{Hierarchy: &cgroupfs.Hierarchy{V2: b.Layout == cgrouptest.V2}, Dir: b.Memory + "/slurm/uid_1"}
	file, err := os.Open(cgroupfs.ClaimFile(user))
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}))
	sweepAll(b)
	assert.Empty(t, b.Cgroups())
}
