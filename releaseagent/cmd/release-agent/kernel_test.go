package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// built is the command itself, which kernel-test --add puts in the guest.
const built = "/lab/release-agent"

func command(b *testbed.Bed, program string, args ...string) (output string, status int) {
	cmd := exec.Command(program, args...)
	out, err := cmd.CombinedOutput()
	require.NotNil(b, cmd.ProcessState, err)
	return string(out), cmd.ProcessState.ExitCode()
}

func mustRun(b *testbed.Bed, program string, args ...string) {
	b.Helper()
	output, status := command(b, program, args...)
	require.Zero(b, status, output)
}

func linkAs(b *testbed.Bed, controller string) string {
	link := filepath.Join(b.TempDir(), "release_"+controller)
	require.NoError(b, os.Symlink(built, link))
	return link
}

func install(b *testbed.Bed, program string) {
	mustRun(b, program, "install")
	b.Cleanup(func() { mustRun(b, program, "uninstall") })
}

func startWatcher(b *testbed.Bed, dir string) {
	cmd := exec.Command(built, "watch", dir)
	var log strings.Builder
	cmd.Stderr = &log
	require.NoError(b, cmd.Start())
	b.Cleanup(func() {
		assert.NoError(b, errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait()))
		assert.NotContains(b, log.String(), "level=ERROR")
	})
}

// startAgents sets up what a host of the bed's layout needs.
func startAgents(b *testbed.Bed) {
	if b.Layout != cgrouptest.V2 {
		install(b, built)
	}
	if b.Layout != cgrouptest.V1 {
		startWatcher(b, testbed.Root)
	}
}

func TestKernelCallsTheHook(t *testing.T) {
	b := testbed.Kernel(t)
	b.V1("memory")
	install(b, linkAs(b, "memory"))
	step := b.Memory + "/slurm_n1/uid_1000/job_1/step_0"
	exit0, exit1 := b.Occupy(step+"/task_0/x;echo 'a b'"), b.Occupy(step+"/task_1")
	other := filepath.Dir(step) + "/step_1"
	exitOther := b.Occupy(other + "/task_0")
	exit0()
	exitOther()
	b.AwaitGone(other)
	assert.True(t, b.Exists(step+"/task_0"), "its step still runs")
	exit1()
	b.AwaitClean()

	output, status := command(b, built, "install", "memory")
	assert.Equal(t, exitFailure, status)
	assert.Contains(t, output, "use -replace")
	agent, err := releaseagent.Open(releaseagent.Config{})
	require.NoError(t, err)
	assert.ErrorContains(t, agent.Install(t.Context(), releaseagent.Hook{Program: built + " sync", Replace: true}), "without arguments")
	open := filepath.Join(t.TempDir(), "open")
	require.NoError(t, errors.Join(os.WriteFile(open, nil, 0o700), os.Chmod(open, 0o777)))
	assert.ErrorContains(t, agent.Install(t.Context(), releaseagent.Hook{Program: open, Replace: true}), "writable by nobody else")
}

func TestKernelInstallRefusesAPathThatAUserCanChange(t *testing.T) {
	b := testbed.Kernel(t)
	b.V1("memory")
	agent, err := releaseagent.Open(releaseagent.Config{})
	require.NoError(t, err)
	safe := t.TempDir()
	home, shared, sticky := safe+"/home", safe+"/shared", safe+"/sticky"
	for dir, mode := range map[string]os.FileMode{home: 0o755, shared: 0o775, sticky: 0o777 | os.ModeSticky} {
		require.NoError(t, errors.Join(os.MkdirAll(dir+"/bin", 0o755), os.Chmod(dir, mode), os.WriteFile(dir+"/bin/hook", nil, 0o700)))
	}
	require.NoError(t, errors.Join(
		os.Chown(home, 1000, 1000), os.Symlink(built, home+"/link"), os.Symlink("home/link", safe+"/through"),
		os.Symlink(built, sticky+"/theirs"), os.Lchown(sticky+"/theirs", 1000, 1000), os.Symlink("../sticky/bin", sticky+"/ours"),
	))
	for program, culprit := range map[string]string{
		home + "/bin/hook": home, shared + "/bin/hook": shared, home + "/link": home, safe + "/through": home, sticky + "/theirs": sticky + "/theirs",
	} {
		assert.ErrorContains(t, agent.Install(t.Context(), releaseagent.Hook{Program: program}), culprit+" must belong to root")
	}
	assert.Empty(t, b.Read(b.Memory+"/release_agent"))
	hook := releaseagent.Hook{Program: sticky + "/ours/hook"}
	assert.NoError(t, errors.Join(agent.Install(t.Context(), hook), agent.Uninstall(t.Context(), hook)))
}

func TestKernelCpusetUnionAndOrphans(t *testing.T) {
	b := testbed.Kernel(t)
	prefix := b.V1("cpuset") + "/slurm"
	install(b, linkAs(b, "cpuset"))
	user := prefix + "/uid_1000"
	b.Write(b.Mkdir(prefix)+"/cpuset.cpus", "1-3")
	var exits []func()
	for _, cpu := range []string{"1", "2", "3"} {
		b.Write(b.Mkdir(user+"/job_"+cpu)+"/cpuset.cpus", cpu)
		exits = append(exits, b.Occupy(user+"/job_"+cpu+"/step_0"))
	}
	stray, _ := b.Process()
	b.Write(user+"/cgroup.procs", strconv.Itoa(stray))

	exits[1]()
	b.Eventually(func() bool { return b.Read(user+"/cpuset.cpus") == "1,3" })
	exits[0]()
	b.Eventually(func() bool { return b.Read(user+"/cpuset.cpus") == "3" })
	exits[2]()
	b.AwaitGone(user)
	assert.Equal(t, "/slurm/orphan", b.Read(fmt.Sprintf("/proc/%d/cpuset", stray)))

	step, err := b.Node(cgroupacct.Config{Prefix: "/slurm"}).Create(t.Context(), jobstep.MustStepID("4.0"), cgroupacct.StepConfig{UID: 1000, Limits: cgroupacct.Limits{CPUs: []int{2}}})
	require.NoError(t, err)
	next := exec.Command("grep", "-q", "Cpus_allowed_list:.2$", "/proc/self/status")
	require.NoError(t, step.Start(t.Context(), 0, next))
	assert.NoError(t, next.Wait())
	assert.NoError(t, step.Remove(t.Context()))
}

func TestKernelFailureReachesTheSystemLog(t *testing.T) {
	b := testbed.Kernel(t)
	b.V1("freezer")
	install(b, linkAs(b, "freezer"))
	b.Occupy(b.V1("freezer") + "/docker")()
	b.Eventually(func() bool {
		output, _ := command(b, "dmesg")
		return strings.Contains(output, `freezer/docker": refused`)
	})

	daemon, err := net.ListenPacket("unixgram", "/dev/log")
	require.NoError(t, err)
	defer func() { assert.NoError(t, errors.Join(daemon.Close(), os.Remove("/dev/log"))) }()
	b.Occupy(b.V1("freezer") + "/docker")()
	require.NoError(t, daemon.SetReadDeadline(time.Now().Add(time.Minute)))
	message := make([]byte, 4096)
	n, _, err := daemon.ReadFrom(message)
	require.NoError(t, err)
	assert.Regexp(t, `^<27>.*release-agent\[\d+\]: release .*/docker": refused`, string(message[:n]))
	assert.True(t, b.Exists(b.V1("freezer")+"/docker"))
}

func TestKernelFindsTheMount(t *testing.T) {
	b := testbed.Kernel(t)
	b.V1("memory")
	root := t.TempDir()
	mount, conf := root+"/net_cls", root+"/cgroup.conf"
	require.NoError(t, errors.Join(os.Mkdir(mount, 0o755), syscall.Mount("cgroup", mount, "cgroup", 0, "net_cls")))
	defer func() { assert.NoError(t, syscall.Unmount(mount, 0)) }()
	hook := linkAs(b, "net_cls")

	require.NoError(t, os.Mkdir(mount+"/slurm", 0o755))
	mustRun(b, hook, "/slurm")
	assert.NoDirExists(t, mount+"/slurm")

	require.NoError(t, errors.Join(os.Mkdir(mount+"/slurm", 0o755), os.WriteFile(conf, []byte("CgroupMountpoint="+root), 0o600)))
	mustRun(b, "unshare", "-m", "sh", "-c", `umount -l /proc && exec "$@"`, "sh", hook, "-conf", conf, "sync", "/slurm")
	assert.NoDirExists(t, mount+"/slurm")
}

func TestKernelCleansUpAfterADeadManager(t *testing.T) {
	b := testbed.Kernel(t)
	startAgents(b)
	node := b.Node(cgroupacct.Config{})
	_, exits := b.Step(node, "1.0", 2)
	exits[0]()
	require.NoError(t, node.Close())
	exits[1]()
	b.AwaitClean()
}

func TestKernelAgentsRaceManagers(t *testing.T) {
	const managers, steps = 3, 10
	const lockTimeout = 5 * time.Minute // an emulated kernel on a busy machine can be that slow
	b := testbed.Kernel(t)
	startAgents(b)
	agent, err := releaseagent.Open(releaseagent.Config{LockTimeout: lockTimeout})
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var sweeper, workers sync.WaitGroup
	sweeps, spared := 0, 0
	sweeper.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			report, err := agent.Sweep(t.Context(), testbed.Root, releaseagent.SweepConfig{})
			assert.NoError(t, err)
			sweeps++
			for _, kept := range report.Kept {
				if kept.Reason == releaseagent.Claimed {
					spared++
				}
			}
		}
	})
	for manager := range managers {
		node := b.Node(cgroupacct.Config{LockTimeout: lockTimeout, KillTimeout: lockTimeout})
		workers.Go(func() {
			for n := range steps {
				assert.NoError(t, runStep(t.Context(), node, jobstep.MustStepID(fmt.Sprint(n/2, ".", manager))))
			}
		})
	}
	workers.Wait()
	stop()
	sweeper.Wait()
	t.Logf("%d steps, %d sweeps, which met a claimed step %d times", managers*steps, sweeps, spared)
	assert.Positive(t, spared)
	b.AwaitClean()
}

func runStep(ctx context.Context, node *cgroupacct.Node, id jobstep.StepID) error {
	step, err := node.Create(ctx, id, cgroupacct.StepConfig{UID: 1000, Limits: cgroupacct.Limits{CPUs: []int{int(id.Step()[0]) % 4}}})
	if err != nil {
		return err
	}
	cmd := exec.Command("true")
	if err := errors.Join(step.Start(ctx, 0, cmd), cmd.Wait()); err != nil {
		return err
	}
	report, err := step.Finish(ctx)
	if err != nil {
		return err
	}
	if peak, _ := report.Tasks[0].Usage.Get(cgroupacct.MemoryPeak); peak == 0 {
		return fmt.Errorf("step %s has lost its usage", id)
	}
	return step.Remove(ctx)
}
