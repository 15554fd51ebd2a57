package cgroupacct_test

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The tests here need what no fake has: real charges, permissions and namespaces.

func TestKernelFileShowsAsCache(t *testing.T) {
	w := kernelWorld(t)
	// The guest has no disk, but a file on ramfs is plain page cache too.
	dir := t.TempDir()
	require.NoError(t, unix.Mount("ramfs", dir, "ramfs", 0, ""))
	defer func() { assert.NoError(t, unix.Unmount(dir, 0)) }()
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	run(t, step, 0, "write=96:"+dir+"/file")
	run(t, step, 1, "write=32:"+t.TempDir()+"/on-tmpfs")

	file, shared := sample(t, step, 0), sample(t, step, 1)
	between(t, file, cgroupacct.MemoryCache, 95*mib, 97*mib)
	between(t, file, cgroupacct.MemoryRSS, 1, 16*mib)
	between(t, file, cgroupacct.MemoryShared, 0, 0)
	between(t, shared, cgroupacct.MemoryCache, 31*mib, 33*mib)
	between(t, shared, cgroupacct.MemoryShared, 31*mib, 33*mib)
	between(t, sample(t, step, jobstep.WholeStep), cgroupacct.MemoryCache, 126*mib, 130*mib)
}

func TestKernelNoTaskEscapesAndNoManagerMemoryLeaksIn(t *testing.T) {
	w := kernelWorld(t)
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	ctx, stop := context.WithCancel(t.Context())
	var busy sync.WaitGroup
	busy.Go(func() {
		for ctx.Err() == nil {
			memory, err := unix.Mmap(-1, 0, 16*mib, unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
			if assert.NoError(t, err) {
				assert.NoError(t, unix.Munmap(memory))
			}
		}
	})
	for task := range 20 {
		cat := start(t, step, task, exec.Command("grep", "-c", fmt.Sprintf("/task_%d$", task), "/proc/self/cgroup"))
		assert.Equal(t, strconv.Itoa(len(w.find("step_0"))), cat.line())
		wait(t, step, task, cat)
	}
	stop()
	busy.Wait()
	for _, task := range finish(t, step).Tasks {
		between(t, task.Usage, cgroupacct.MemoryPeak, 1, 4*mib)
	}
	threads, err := filepath.Glob("/proc/self/task/*/cgroup")
	require.NoError(t, err)
	for _, thread := range threads {
		assert.NotContains(t, w.read(thread), "step_0")
	}
}

func asUser(cmd *exec.Cmd) *exec.Cmd {
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1000, Gid: 1000}}
	return cmd
}

func TestKernelUserCannotShedTheLimit(t *testing.T) {
	w := kernelWorld(t)
	defer syscall.Umask(syscall.Umask(0o077))
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{UID: 1000, MemoryLimit: 32 * mib})
	limit := map[bool]string{true: "memory.max", false: "memory.limit_in_bytes"}[w.layout == cgrouptest.V2]
	claims := cgroupfs.ClaimFile(cgroupfs.Cgroup{Hierarchy: w.memoryTree(), Dir: w.find("uid_1000")[0]})
	const script = `cd "$1/task_0" || exit
		for attempt in "echo 1G >$2" "echo 1G >../$2" "mkdir ../x" "mkdir ../../x" "mkdir ../../../x" "mv ../task_0 ../x" \
			"echo $$ >../cgroup.procs" "echo $$ >../../../../../cgroup.procs" "cat $3"; do
			sh -c "$attempt" 2>/dev/null && echo "allowed: $attempt"
		done
		mkdir mine && echo $$ >mine/cgroup.procs && echo divided
		exec dd if=/dev/zero of=/dev/null bs=64M count=1`
	task := start(t, step, 0, asUser(exec.Command("sh", "-c", script, "sh", w.find("step_0")[0], limit, claims)))
	assert.Equal(t, "divided", task.line())
	assert.Equal(t, 137, wait(t, step, 0, task))
	between(t, finish(t, step).Tasks[0].Usage, cgroupacct.OOMKills, 1, 1)
}

func TestKernelRemovesATreeDeeperThanPathMax(t *testing.T) {
	w := kernelWorld(t)
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	task := run(t, step, 0)
	for _, dir := range w.find("task_0") {
		root, err := os.OpenRoot(dir)
		require.NoError(t, err)
		deepest := strings.Repeat(strings.Repeat("x", 250)+"/", 40)
		require.NoError(t, root.MkdirAll(deepest, 0o755))
		require.NoError(t, root.WriteFile(deepest+"cgroup.procs", []byte(strconv.Itoa(task.Process.Pid)), 0))
		require.NoError(t, root.Close())
	}
	between(t, sample(t, step, jobstep.WholeStep), cgroupacct.OOMKills, 0, 0)
	require.NoError(t, step.Signal(t.Context(), syscall.SIGTERM))
	task.outputEnds()
}

func TestKernelUnkillableProcessIsNamed(t *testing.T) {
	w := kernelWorld(t)
	// A process that a v1 freezer holds outlives SIGKILL. A v2 host can mount one.
	freezer := w.mounts().V1(w.sys, "freezer")
	if freezer == nil {
		freezer = &cgroupfs.Hierarchy{Mount: t.TempDir()}
		require.NoError(t, unix.Mount("cgroup", freezer.Mount, "cgroup", 0, "freezer"))
		defer func() { assert.NoError(t, unix.Unmount(freezer.Mount, 0)) }()
	}
	ice := freezer.Top().Child("ice")
	require.NoError(t, os.Mkdir(ice.Dir, 0o755))
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	task := start(t, step, 0, exec.Command("sleep", "600"))
	require.NoError(t, w.sys.WriteFile(ice.File("cgroup.procs"), strconv.Itoa(task.Process.Pid)))
	require.NoError(t, kernel.Of(w.sys).Freeze(ice))

	// Before Linux 6.1 each signal wakes a frozen process for a moment, so its state varies.
	checkUnkillable(t, step, task.Process.Pid, fmt.Sprintf(`pid %d "sleep" in state `, task.Process.Pid))
	require.NoError(t, kernel.Of(w.sys).Thaw(ice))
	assert.Equal(t, 137, wait(t, step, 0, task))
	require.NoError(t, os.Remove(ice.Dir))
}

// child prepares another process that runs only the calling test, in which
// childRole returns role.
func child(t *testing.T, role string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(self, "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "JOBSTEP_TEST_ROLE="+role)
	return cmd
}

func childRole() string { return os.Getenv("JOBSTEP_TEST_ROLE") }

func passes(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	output, err := cmd.CombinedOutput()
	assert.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "PASS")
}

func TestKernelConcurrentManagers(t *testing.T) {
	if manager := childRole(); manager != "" {
		node, err := cgroupacct.Open(cgroupacct.Config{})
		require.NoError(t, err)
		closing(t, node)
		for round := range 150 {
			step := create(t, node, jobstep.MustStepID(fmt.Sprintf("%d.%s-%d", round%2, manager, round)), cgroupacct.StepConfig{UID: 1000})
			cmd := exec.Command("true")
			require.NoError(t, step.Start(t.Context(), 0, cmd))
			require.NoError(t, cmd.Wait())
			require.NoError(t, step.Remove(t.Context()))
		}
		return
	}
	kernelWorld(t)
	var managers sync.WaitGroup
	for i := range 4 {
		cmd := child(t, strconv.Itoa(i))
		managers.Go(func() { passes(t, cmd) })
	}
	managers.Wait()
}

// inService runs a child in a new cgroup of each hierarchy, owned by uid, as a
// service manager or container runtime would.
func (w *world) inService(uid uint32, cmds ...*exec.Cmd) {
	var in []cgroupfs.Cgroup
	for _, h := range w.mounts() {
		service := h.Top().Child("service")
		require.NoError(w, os.Mkdir(service.Dir, 0o755))
		if h.Has("cpuset") {
			require.NoError(w, cgroupfs.InheritCpuset(w.sys, service))
		}
		if w.layout == cgrouptest.V2 {
			require.NoError(w, w.sys.WriteFile(h.Top().File("cgroup.subtree_control"), "+memory +cpuset"))
		}
		for _, name := range []string{".", "cgroup.procs", "tasks", "cgroup.subtree_control"} {
			require.NoError(w, cgroupfs.IgnoreGone(w.sys.Chown(service.File(name), uid)))
		}
		in = append(in, service)
	}
	var last *task
	for _, cmd := range cmds {
		last = launchTask(w.T, cmd, func(cmd *exec.Cmd) error {
			_, err := kernel.Of(w.sys).Start(cmd, in, 0)
			return err
		})
	}
	last.outputEnds()
	assert.NoError(w, last.Wait())
	for _, cmd := range cmds[:len(cmds)-1] {
		for _, service := range in {
			assert.Equal(w, strconv.Itoa(cmd.Process.Pid), w.read(service.File("cgroup.procs")), "a neighbour is never moved")
		}
		require.NoError(w, cmd.Process.Kill())
		require.Error(w, cmd.Wait())
	}
	for _, service := range in {
		if service.V2 {
			assert.Empty(w, w.read(service.File("cgroup.subtree_control")))
		}
		assert.NoError(w, os.Remove(service.Dir), "nothing is left beneath it")
	}
}

// manageAStep is a child's whole job: two nodes, one of them closed early.
func manageAStep(t *testing.T, wantPath string) {
	w := kernelWorld(t)
	before := w.read("/proc/self/cgroup")
	t.Cleanup(func() { assert.Equal(t, before, w.read("/proc/self/cgroup")) })
	first, node := w.open(), w.open()
	require.NoError(t, first.Close())
	step := create(t, node, stepID, cgroupacct.StepConfig{MemoryLimit: 256 * mib, Limits: cgroupacct.Limits{CPUs: []int{1}}})
	task := run(t, step, 0, "touch=64")
	assert.Contains(t, w.read(fmt.Sprintf("/proc/%d/cgroup", task.Process.Pid)), ":"+wantPath+"/uid_0/job_7/step_0/task_0")
	report := finish(t, step)
	between(t, report.Tasks[0].Usage, cgroupacct.MemoryPeak, 64*mib, 80*mib)
	assert.Equal(t, 12, plainMetrics(report.Usage))
}

func TestKernelStaysBeneathItsOwnCgroup(t *testing.T) {
	if childRole() != "" {
		manageAStep(t, "/service/jobstep")
		return
	}
	kernelWorld(t).inService(0, child(t, "root"))
}

func TestKernelDelegatedToAUser(t *testing.T) {
	if childRole() != "" {
		manageAStep(t, "/service/jobstep")
		return
	}
	kernelWorld(t).inService(1000, asUser(child(t, "user")))
}

func TestKernelOrdinaryUserFallsBack(t *testing.T) {
	if childRole() != "" {
		_, choice := choose(t, cgroupacct.Config{}, nil)
		assert.Regexp(t, "^jobacct_gather/linux .* is not writable", choice.String())
		return
	}
	kernelWorld(t).inService(0, asUser(child(t, "user")))
}

func TestKernelSharingItsCgroup(t *testing.T) {
	switch {
	case childRole() == "":
		kernelWorld(t).inService(0, workload.Command("sleep"), child(t, "sharing"))
	case os.Getenv("KERNEL_LAB") != "v2":
		manageAStep(t, "/service/jobstep")
	default:
		_, err := cgroupacct.Open(cgroupacct.Config{})
		require.ErrorContains(t, err, "/service holds other processes")
		w := kernelWorld(t)
		w.cfg.Prefix = "/slurm"
		run(t, create(t, w.open(), stepID, cgroupacct.StepConfig{}), 0)
	}
}

// remount gives a child's private mount namespace the view of a container.
func remount(t *testing.T, mount func(h *cgroupfs.Hierarchy, target string) error) {
	mounts, err := cgroupfs.ReadMounts(cgroupfs.Host{})
	require.NoError(t, err)
	elsewhere, err := os.MkdirTemp("", "cgroup mounts") //nolint:usetesting // TempDir would try to empty the mounts
	require.NoError(t, err)
	for i, h := range mounts {
		target := fmt.Sprint(elsewhere, "/", i)
		require.NoError(t, os.Mkdir(target, 0o755))
		require.NoError(t, mount(h, target))
	}
	require.NoError(t, unix.Mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, ""))
}

func TestKernelInContainers(t *testing.T) {
	switch childRole() {
	case "namespace":
		_, err := cgroupacct.Open(cgroupacct.Config{})
		require.ErrorContains(t, err, "mount the hierarchy again inside this cgroup namespace")
		remount(t, func(h *cgroupfs.Hierarchy, target string) error {
			return unix.Mount("none", target, map[bool]string{true: "cgroup2", false: "cgroup"}[h.V2], 0, strings.Join(h.Options, ","))
		})
		manageAStep(t, "/jobstep")
	case "bind":
		remount(t, func(h *cgroupfs.Hierarchy, target string) error {
			return unix.Mount(h.Mount+"/service", target, "", unix.MS_BIND, "")
		})
		manageAStep(t, "/service/jobstep")
	default:
		for role, flags := range map[string]uintptr{"namespace": unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP, "bind": unix.CLONE_NEWNS} {
			cmd := child(t, role)
			cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: flags}
			kernelWorld(t).inService(0, cmd)
		}
	}
}

// Container runtimes filter out clone3, and Linux before 5.7 cannot use it so.
func TestKernelWithoutClone3(t *testing.T) {
	if childRole() == "" {
		kernelWorld(t).inService(0, child(t, "filtered"))
		return
	}
	require.True(t, spawn.CanCloneInto())
	forbid(t, unix.SYS_CLONE3)
	require.False(t, spawn.CanCloneInto())
	manageAStep(t, "/service/jobstep")
}

func TestKernelSampleAllocatesNothing(t *testing.T) {
	for name, maxOpenFiles := range map[string]int{"held": 0, "reopened": -1} {
		t.Run(name, func(t *testing.T) {
			w := kernelWorld(t)
			w.cfg.MaxOpenFiles = maxOpenFiles
			step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
			run(t, step, 0)
			usage := sample(t, step, 0)
			assert.Zero(t, testing.AllocsPerRun(100, func() { _ = step.Sample(0, &usage) }))
			assert.Equal(t, 12, usage.Len())
		})
	}
}

func TestKernelReader(t *testing.T) {
	w := kernelWorld(t)
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{})
	run(t, step, 0, "touch=32")
	reader, err := cgroupacct.OpenReader(w.find("step_0")...)
	require.NoError(t, err)
	defer reader.Close()
	var usage jobstep.Usage
	require.NoError(t, reader.Sample(&usage)) // for a kernel that tracks no peak
	report := finish(t, step)

	require.NoError(t, reader.Sample(&usage))
	assert.Equal(t, 12, usage.Len())
	assert.InDelta(t, value(t, report.Usage, cgroupacct.MemoryPeak), value(t, usage, cgroupacct.MemoryPeak), mib)
	require.NoError(t, step.Remove(t.Context()))
	require.ErrorIs(t, reader.Sample(&usage), os.ErrNotExist)
	assert.Zero(t, usage.Len())
}

func TestKernelTenThousandTasks(t *testing.T) {
	if childRole() == "" {
		if kernelWorld(t).layout == cgrouptest.Hybrid {
			t.Skip("its memory hierarchy is that of v1, where this slow test runs")
		}
		passes(t, child(t, "limited"))
		return
	}
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1024, Max: 1024}))
	descriptors := func() int {
		runtime.GC()
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	kernelWorld(t)
	// Go's poller and opencontainers/cgroups keep three descriptors from first use.
	node, steps := recoveredSteps(t, 1, 1)
	require.NoError(t, steps[0].Remove(t.Context()))
	require.NoError(t, node.Close())
	before := descriptors()

	node, steps = recoveredSteps(t, 100, 100)
	for _, step := range steps {
		for _, task := range step.Tasks() {
			between(t, sample(t, step, task), cgroupacct.MemoryPeakIsSampled, 0, 0)
		}
	}
	assert.InDelta(t, before+256+10, descriptors(), 4, "the budget is a quarter of the limit, the reserve ten, and steps cost none")
	for _, step := range steps {
		require.Len(t, finish(t, step).Tasks, 100)
		require.NoError(t, step.Remove(t.Context()))
	}
	require.NoError(t, node.Close())
	assert.Equal(t, before, descriptors())
}

// recoveredSteps makes tasks by hand and recovers them, since the guest has
// neither the room nor the speed for that many processes.
func recoveredSteps(tb testing.TB, steps, tasks int) (*cgroupacct.Node, []*cgroupacct.Step) {
	sys := cgroupfs.Host{}
	mounts, err := cgroupfs.ReadMounts(sys)
	require.NoError(tb, err)
	top := cmp.Or(mounts.V1(sys, "memory"), mounts.V2(sys)).Top()
	for step := range steps {
		c := top
		for _, name := range []string{"jobstep", "uid_0", fmt.Sprint("job_", step), "step_0"} {
			c = c.Child(name)
			require.NoError(tb, os.MkdirAll(c.Dir, 0o755))
			if c.V2 {
				require.NoError(tb, sys.WriteFile(c.Parent().File("cgroup.subtree_control"), "+memory"))
				require.NoError(tb, sys.WriteFile(c.File("cgroup.subtree_control"), "+memory"))
			}
		}
		for task := range tasks {
			require.NoError(tb, os.Mkdir(c.Child(cgroupfs.TaskName(task)).Dir, 0o755))
		}
	}
	node, err := cgroupacct.Open(cgroupacct.Config{})
	require.NoError(tb, err)
	recovered, err := node.Recover(tb.Context())
	require.NoError(tb, err)
	require.Len(tb, recovered, steps)
	return node, recovered
}
