package releaseagent_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var releaseScenarios = []scenario{
	releaseRefusesWhatIsNotItsOwn, releaseFollowsNotifyOnRelease, releaseCatchesUpWithEarlierTasks,
	releaseSparesTheTasksOfALiveSlurmStep, releaseFitsTheUsersCpuset, locateFindsTheMount,
}

func releaseRefusesWhatIsNotItsOwn(b *testbed.Bed) {
	foreign, job := b.Mkdir(b.Memory+"/docker"), b.Mkdir(b.Memory+"/slurm/uid_1/job_1")
	outside := filepath.Join(b.TempDir(), "slurm")
	require.NoError(b, os.Mkdir(outside, 0o755))
	link := filepath.Join(b.TempDir(), "slurm")
	require.NoError(b, os.Symlink(b.Memory+"/slurm", link))
	before, agent := b.Cgroups(), agentOn(b)

	escapes := []string{b.Memory + "/slurm/../docker", job + "/..", outside, link + "/uid_1/job_1", job[1:], "", job + "/cgroup.procs", job + "\x00"}
	for _, dir := range append(escapes, foreign, b.Memory, testbed.Root) {
		_, err := agent.Release(b.Context(), dir)
		assert.ErrorIs(b, err, releaseagent.ErrRefused, "release %q", dir)
		_, err = agent.Sync(b.Context(), dir)
		assert.ErrorIs(b, err, releaseagent.ErrRefused, "sync %q", dir)
	}
	for _, dir := range escapes {
		_, err := agent.Sweep(b.Context(), dir, releaseagent.SweepConfig{})
		assert.ErrorIs(b, err, releaseagent.ErrRefused, "sweep %q", dir)
	}
	assert.ElementsMatch(b, before, b.Cgroups())
	assert.DirExists(b, outside)
	assert.Empty(b, release(b, b.Memory+"/slurm/uid_2/job_9").Removed, "gone is a success")
}

func releaseFollowsNotifyOnRelease(b *testbed.Bed) {
	user := b.V1("memory") + "/slurm/uid_1"
	step := user + "/job_1/step_0"
	b.Mkdir(step + "/task_0")
	b.Mkdir(step + "/task_1")
	b.Write(step+"/notify_on_release", "1")
	b.Write(user+"/job_1/notify_on_release", "0")
	assert.Equal(b, releaseagent.HasChildren, reasons(release(b, user))[user])
	assert.Equal(b, []string{step + "/task_0"}, release(b, step+"//task_0/").Removed)
	assert.Equal(b, []string{step + "/task_1", step}, release(b, step+"/task_1").Removed)
}

func releaseCatchesUpWithEarlierTasks(b *testbed.Bed) {
	node := b.Node(atTop)
	_, exits := b.Step(node, "1.0", 3)
	exits[0]()
	require.NoError(b, node.Close())
	step := b.Memory + "/jobstep/uid_1000/job_1/step_0"
	exits[1]()
	assert.Equal(b, []string{step + "/task_1"}, release(b, step+"/task_1").Removed)
	exits[2]()
	assert.Contains(b, release(b, step+"/task_2").Removed, step+"/task_0")
	assert.False(b, b.Exists(b.Memory+"/jobstep"))
}

func releaseSparesTheTasksOfALiveSlurmStep(b *testbed.Bed) {
	prefix := b.Mkdir(b.V1("memory") + "/slurm")
	b.Write(prefix+"/notify_on_release", "1")
	step := prefix + "/uid_1/job_1/step_0"
	for _, last := range []string{step + "/task_1", step + "/task_1/inner"} {
		ended, exit := b.Mkdir(step+"/task_0"), b.Occupy(last)
		assert.Equal(b, releaseagent.Report{Kept: []releaseagent.Kept{{Dir: ended, Reason: releaseagent.Claimed}}}, release(b, ended))
		exit()
		assert.Contains(b, release(b, last).Removed, ended)
		assert.False(b, b.Exists(prefix+"/uid_1"))
		b.Write(b.Mkdir(prefix)+"/notify_on_release", "1")
	}
}

func releaseFitsTheUsersCpuset(b *testbed.Bed) {
	prefix := b.Mkdir(b.V1("cpuset") + "/slurm")
	b.Write(prefix+"/cpuset.cpus", "1-3")
	user := prefix + "/uid_1000"
	for _, cpu := range []string{"1", "2", "3"} {
		b.Write(b.Mkdir(user+"/job_"+cpu)+"/cpuset.cpus", cpu)
	}
	stray, _ := b.Process()
	b.Write(user+"/cgroup.procs", strconv.Itoa(stray))

	release(b, user+"/job_2")
	assert.Equal(b, "1,3", b.Read(user+"/cpuset.cpus"))
	assert.Equal(b, "0", b.Read(user+"/cpuset.mems"))
	require.NoError(b, b.Sys.Rmdir(user+"/job_3"))
	release(b, user+"/job_3")
	assert.Equal(b, "1", b.Read(user+"/cpuset.cpus"), "also for a job that someone else removed")
	sweep(b, prefix, releaseagent.SweepConfig{DryRun: true})
	assert.False(b, b.Exists(prefix+"/orphan"))

	_, err := agentOn(b).Sync(b.Context(), user+"/job_1")
	require.NoError(b, err)
	assert.Equal(b, strconv.Itoa(stray), b.Read(prefix+"/orphan/tasks"))
	assert.Equal(b, "1-3", b.Read(prefix+"/orphan/cpuset.cpus"))
	assert.Equal(b, "1-3", b.Read(user+"/cpuset.cpus"))

	step, err := b.Node(cgroupacct.Config{Prefix: "/slurm"}).Create(b.Context(), jobstep.MustStepID("4.0"), cgroupacct.StepConfig{UID: 1000, Limits: cgroupacct.Limits{CPUs: []int{2}}})
	require.NoError(b, err)
	pid, _ := b.Process()
	require.NoError(b, step.Attach(b.Context(), 0, pid))
	sweepAll(b)
	assert.Equal(b, "2", b.Read(user+"/cpuset.cpus"), "a sweep fits it too")
	require.NoError(b, step.Remove(b.Context()))
}

func locateFindsTheMount(b *testbed.Bed) {
	agent, cpuacct := agentOn(b), b.V1("cpuacct")
	for _, cgroup := range []string{"/slurm/a b", cpuacct + "/slurm/a b"} {
		dirs, err := agent.Locate("/opt/my_site/release_cpuacct", cgroup)
		require.NoError(b, err)
		assert.Equal(b, []string{cpuacct + "/slurm/a b"}, dirs)
	}
	dirs, err := agent.Locate("release-agent", "/slurm")
	require.NoError(b, err)
	assert.Len(b, dirs, len(b.Mounts))

	_, err = agent.Locate("release_net_cls", "/slurm")
	assert.ErrorIs(b, err, errors.ErrUnsupported)
	assert.ErrorContains(b, err, "/cgroup/net_cls")
	_, err = agent.Locate("release_memory", "/../../../../tmp/slurm")
	assert.ErrorIs(b, err, releaseagent.ErrRefused)
}

func TestAHookWithNothingToDoTakesNoLock(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	b.Step(b.Node(atTop), "1.0", 1)
	b.Tree.Fail(cgrouptest.OpLock, "memory", syscall.EIO)
	job := b.Memory + "/jobstep/uid_1000/job_1"
	assert.Equal(t, releaseagent.Claimed, reasons(release(b, job+"/step_0/task_0"))[job+"/step_0"])
	assert.Zero(t, release(b, job+"/step_1/task_0"))
}

func TestAFailedCpusetWriteIsAFailure(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	user := b.V1("cpuset") + "/slurm/uid_1"
	b.Write(b.Mkdir(user+"/job_1")+"/cpuset.cpus", "1")
	b.Tree.Fail(cgrouptest.OpWrite, "uid_1/cpuset.cpus", syscall.EIO)
	_, err := agentOn(b).Release(t.Context(), b.Mkdir(user+"/job_2"))
	require.ErrorIs(t, err, syscall.EIO)
}

func TestInstall(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.Hybrid)
	agent, hook := agentOn(b), releaseagent.Hook{Program: "/usr/sbin/release-agent"}
	job, foreign := b.Mkdir(b.Memory+"/site/jobstep/uid_1/job_1"), b.Mkdir(b.Memory+"/docker")
	b.Write(b.V1("cpuset")+"/release_agent", "/bin/other")

	err := agent.Install(t.Context(), hook)
	require.ErrorIs(t, err, fs.ErrExist)
	assert.ErrorContains(t, err, "/bin/other")
	assert.Empty(t, b.Read(b.Memory+"/release_agent"), "a refusal changes nothing")
	require.NoError(t, agent.Uninstall(t.Context(), hook))
	assert.Equal(t, "/bin/other", b.Read(b.V1("cpuset")+"/release_agent"))

	require.NoError(t, agent.Install(t.Context(), releaseagent.Hook{Program: hook.Program, Replace: true}))
	require.NoError(t, agent.Install(t.Context(), hook), "our own may be installed again")
	for _, controller := range []string{"memory", "cpuacct", "freezer", "cpuset"} {
		assert.Equal(t, hook.Program, b.Read(b.V1(controller)+"/release_agent"))
	}
	for dir, flag := range map[string]string{job: "1", b.Memory + "/site": "1", b.Memory + "/system.slice/manager.service": "1", foreign: "0"} {
		assert.Equal(t, flag, b.Read(dir+"/notify_on_release"), dir)
	}
	dirs, err := agent.Locate(hook.Program, "/jobstep")
	require.NoError(t, err)
	assert.NotContains(t, dirs, b.Unified()+"/jobstep")

	require.NoError(t, agent.Uninstall(t.Context(), hook))
	assert.Empty(t, b.Read(b.Memory+"/release_agent"))
	assert.ErrorContains(t, agent.Install(t.Context(), releaseagent.Hook{Program: "release-agent"}), "absolute")
	assert.ErrorContains(t, agent.Install(t.Context(), releaseagent.Hook{Program: "/release_memory", Controllers: []string{"cpuset"}}), "serves memory")
	assert.ErrorIs(t, agentOn(testbed.Fake(t, cgrouptest.V2)).Install(t.Context(), hook), errors.ErrUnsupported)
}

func TestConfiguration(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	host, err := os.Hostname()
	require.NoError(t, err)
	host, _, _ = strings.Cut(host, ".")
	conf := new(jobstep.Conf)
	conf.Set("CgroupPrefix", "/jobs_%n")
	dir := b.Mkdir(b.Memory + "/jobs_" + host + "/uid_1")
	report, err := agentWith(b, releaseagent.Config{Conf: conf}).Release(t.Context(), dir)
	require.NoError(t, err)
	assert.Equal(t, []string{dir}, report.Removed)

	for _, prefix := range []string{"/", "a/../b", "."} {
		_, err := releaseagent.Open(releaseagent.Config{FS: b.FS, Prefix: prefix})
		assert.ErrorContains(t, err, "want a directory", prefix)
	}
	conf.Set("CgroupMountpoint", "cgroup")
	_, err = releaseagent.Open(releaseagent.Config{FS: b.FS, Conf: conf})
	assert.ErrorContains(t, err, "CgroupMountpoint")
}

// Whatever the argument, nothing goes but a cgroup in a job hierarchy.
func FuzzHookArgument(f *testing.F) {
	for _, seed := range []string{"/slurm/uid_1/job_1", "/docker", "/slurm/../docker", "/sys/fs/cgroup/memory/slurm/./uid_1/job_1/", "//", "x"} {
		f.Add("release_memory", seed)
	}
	f.Fuzz(func(t *testing.T, program, cgroup string) {
		b := testbed.Fake(t, cgrouptest.V1)
		b.Mkdir(b.Memory + "/docker")
		b.Mkdir(b.Memory + "/slurm/uid_1/job_1")
		agent := agentOn(b)
		dirs, _ := agent.Locate(program, cgroup)
		for _, dir := range append(dirs, cgroup) {
			_, _ = agent.Release(t.Context(), dir)
			_, _ = agent.Sweep(t.Context(), dir, releaseagent.SweepConfig{})
		}
		require.True(t, b.Exists(b.Memory+"/docker"))
	})
}
