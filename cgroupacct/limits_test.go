package cgroupacct_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// limitsSuite runs unchanged on the fake trees and on the real kernel.
var limitsSuite = map[string]func(*world){
	"BiteFromTheStart":          limitsBiteFromTheStart,
	"ChangeWhileRunning":        limitsChangeWhileRunning,
	"ChangeKeepsTheRest":        changeKeepsTheOtherLimits,
	"AllowedDevices":            allowedDevices,
	"LastProcess":               taskMayHaveTheLastProcess,
	"Refused":                   limitsThatCannotBeEnforced,
	"ControlFiles":              controlFiles,
	"JobLimitsBite":             jobLimitsBite,
	"JobOutlastsItsSteps":       jobOutlastsItsSteps,
	"JobIsShared":               jobIsSharedByTwoManagers,
	"JobKeepsOthersDeviceRules": jobKeepsAnotherHoldersDeviceRules,
	"JobKeepsOthersSwap":        jobKeepsAnotherHoldersSwap,
	"JobIsRecovered":            jobIsRecovered,
	"JobLimitReachesIdleStep":   jobLimitReachesAnIdleStep,
	"StartHeedsForeignFreeze":   startHeedsAnotherProgramsFreeze,
	"Suspend":                   suspendAndResume,
	"SuspendedStepIsKilled":     suspendedStepIsKilled,
	"FatalSignalWhileSuspended": fatalSignalWhileSuspended,
	"RecoverEndsBriefFreeze":    recoverEndsABriefFreeze,
	"WatchOOM":                  watchOOM,
	"OOMKillsStep":              oomKillsStep,
	"OneTask":                   pidsAndSignalOfOneTask,
}

func TestLimits(t *testing.T) {
	t.Parallel()
	for name, test := range limitsSuite {
		t.Run(name, func(t *testing.T) { onFakes(t, test) })
	}
}

func TestKernelLimits(t *testing.T) {
	kernelWorld(t)
	const pool = "/proc/sys/vm/nr_hugepages"
	require.NoError(t, os.WriteFile(pool, []byte("4"), 0))
	defer func() { assert.NoError(t, os.WriteFile(pool, []byte("0"), 0)) }()
	for name, test := range limitsSuite {
		t.Run(name, func(t *testing.T) { test(kernelWorld(t)) })
	}
}

type sizes = map[jobstep.Size]jobstep.Size

// Two devices that every kernel has, and that a list of allowed ones does not imply.
const gpu0, gpu1 = "/dev/kmsg", "/dev/ttyS0"

var (
	tight = cgroupacct.Limits{
		Memory: 48 * mib, CPUs: []int{1, 2}, Pids: 20, HugePages: sizes{2 * mib: 2 * mib}, DenyDevices: []string{gpu0},
	}
	withinTight = []demand{{Memory: 4 * mib}, {CPUs: []int{1, 2}}, {Pids: 2}, {HugePages: sizes{2 * mib: 2 * mib}}, {Device: gpu1}}
	beyondTight = []demand{{Memory: 56 * mib}, {CPUs: []int{0}}, {Pids: 22}, {HugePages: sizes{2 * mib: 4 * mib}}, {Device: gpu0}}

	// A quota has limits of its own, or it would slow every other probe.
	slow       = cgroupacct.Limits{CPUQuota: 0.1}
	withinSlow = demand{CPUQuota: 0.05}
	beyondSlow = demand{CPUQuota: 0.3}

	liftAll = cgroupacct.Limits{Lift: cgroupacct.Lift{Memory: true, CPUs: true, MemoryNodes: true, CPUQuota: true, Pids: true, HugePages: true, Devices: true}}
)

func limitsBiteFromTheStart(w *world) {
	node := w.open()
	p := w.probe(create(w.T, node, stepID, cgroupacct.StepConfig{UID: 1000, Limits: tight}), 0)
	p.isGranted(withinTight...)
	p.isRefused(beyondTight...)

	p = w.probe(create(w.T, node, jobstep.MustStepID("7.1"), cgroupacct.StepConfig{UID: 1000, Limits: slow}), 0)
	p.isGranted(withinSlow, demand{Device: gpu0})
	p.isRefused(beyondSlow)
}

// takeOver closes a node, as its manager's death would, and recovers its one step.
func (w *world) takeOver(old *cgroupacct.Node) (*cgroupacct.Node, *cgroupacct.Step) {
	w.Helper()
	require.NoError(w, old.Close())
	node := w.open()
	steps, err := node.Recover(w.Context())
	require.NoError(w, err)
	require.Len(w, steps, 1)
	return node, steps[0]
}

func limitsChangeWhileRunning(w *world) {
	node := w.open()
	step := create(w.T, node, stepID, cgroupacct.StepConfig{UID: 1000})
	p := w.probe(step, 0)
	require.NoError(w, step.SetLimits(w.Context(), tight))
	p.isRefused(beyondTight...)
	p.isGranted(withinTight...)
	later := w.probe(step, 1)
	later.isRefused(demand{Device: gpu0}, demand{CPUs: []int{0}})

	_, step = w.takeOver(node)
	p.isRefused(demand{Device: gpu0})
	// Without Restore the manager does not know the rules, so its own are added to them.
	require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{"/dev/full"}}))
	require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{CPUQuota: slow.CPUQuota, CPUs: []int{0}, DenyDevices: []string{gpu1}}))
	p.isRefused(beyondSlow, demand{Device: gpu0}, demand{Device: gpu1}, demand{CPUs: []int{1}})
	require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{gpu1}, Lift: cgroupacct.Lift{Devices: true}}))
	p.isRefused(demand{Device: gpu1})
	p.isGranted(demand{Device: gpu0}, demand{CPUs: []int{0}})

	assert.ErrorContains(w, step.SetLimits(w.Context(), cgroupacct.Limits{}), "Limits.Lift")
	require.NoError(w, step.SetLimits(w.Context(), liftAll))
	p.isGranted(beyondTight...)
	p.isGranted(beyondSlow, demand{Device: gpu1}, demand{CPUs: []int{0, 1, 2, 3}})
}

func changeKeepsTheOtherLimits(w *world) {
	node := w.open()
	step := create(w.T, node, stepID, cgroupacct.StepConfig{Limits: tight})
	p := w.probe(step, 0)
	state, err := step.State()
	require.NoError(w, err)

	// The kernel keeps the others even for a manager that knows nothing of them.
	_, step = w.takeOver(node)
	for range 2 {
		require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{Memory: 96 * mib, MemoryNodes: []int{0}}))
	}
	p.isGranted(beyondTight[0])
	p.isRefused(beyondTight[1:]...)

	// Allowing a device does not take back its denial.
	require.NoError(w, step.Restore(state))
	require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{AllowDevices: []string{gpu0, gpu1}, Lift: cgroupacct.Lift{Pids: true}}))
	p.isRefused(demand{Device: gpu0})
	p.isGranted(demand{Device: gpu1}, demand{Pids: 22})
	want := tight
	want.Memory, want.MemoryNodes, want.Pids, want.AllowDevices = 96*mib, []int{0}, 0, []string{gpu0, gpu1}
	assert.Equal(w, want, step.Limits())

	// A restored step knows its rules, so a list replaces the last one.
	require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{gpu1}}))
	p.isGranted(demand{Device: gpu0})
	p.isRefused(demand{Device: gpu1})
}

func allowedDevices(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{AllowDevices: []string{gpu0}}})
	p := w.probe(step, 0)
	p.isGranted(demand{Device: gpu0}, demand{Device: "/dev/null"}, demand{Device: "/dev/urandom"}, demand{Device: "/dev/ptmx"})
	p.isRefused(demand{Device: gpu1})

	require.NoError(w, step.Suspend(w.Context()))
	require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{AllowDevices: []string{gpu0, gpu1}, DenyDevices: []string{gpu0, "/dev/zero"}}))
	assert.True(w, isSuspended(w.T, step), "a change of limits does not resume it")
	require.NoError(w, step.Resume(w.Context()))
	p.isGranted(demand{Device: gpu1}, demand{Device: "/dev/null"})
	p.isRefused(demand{Device: gpu0}, demand{Device: "/dev/zero"})
}

func taskMayHaveTheLastProcess(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{Pids: 2}})
	start(w.T, step, 0, exec.Command("cat"))
	start(w.T, step, 1, exec.Command("cat"))
	assert.ErrorIs(w, step.Start(w.Context(), 2, exec.Command("cat")), syscall.EAGAIN)
	limit, err := step.ReadControl("pids.max")
	require.NoError(w, err)
	assert.Equal(w, "2", limit)
}

func limitsThatCannotBeEnforced(w *world) {
	node := w.open()
	running := create(w.T, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{Limits: cgroupacct.Limits{Pids: 20}})
	p := w.probe(running, 0)
	for want, limits := range map[error]cgroupacct.Limits{
		errors.ErrUnsupported: {HugePages: sizes{32 * mib: 0}},
		fs.ErrNotExist:        {DenyDevices: []string{"/no/such/device"}},
	} {
		_, err := node.Create(w.Context(), stepID, cgroupacct.StepConfig{Limits: limits})
		assert.ErrorIs(w, err, want)
		_, err = node.OpenJob(w.Context(), "7", cgroupacct.JobConfig{Limits: limits})
		assert.ErrorIs(w, err, want)
		assert.Empty(w, w.find("job_7"))
		assert.ErrorIs(w, running.SetLimits(w.Context(), limits), want)
	}
	p.isRefused(demand{Pids: 22})

	w.cfg.Controllers = "absent"
	_, err := w.open().Create(w.Context(), stepID, cgroupacct.StepConfig{})
	assert.ErrorIs(w, err, errors.ErrUnsupported)
	assert.ErrorContains(w, err, "absent controller")
}

func controlFiles(w *world) {
	w.cfg.Controllers = "cpu"
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
	weight := "cpu.shares"
	if w.layout == cgrouptest.V2 {
		weight = "cpu.weight"
	}
	require.NoError(w, step.WriteControl(weight, "50"))
	value, err := step.ReadControl(weight)
	require.NoError(w, err)
	assert.Equal(w, "50", value)

	_, err = step.ReadControl("rdma.max")
	assert.ErrorIs(w, err, fs.ErrNotExist)
	for _, name := range []string{"", "tasks", "..", "../" + weight, "task_0/" + weight, "cgroup.procs", "freezer.state"} {
		assert.ErrorIs(w, step.WriteControl(name, "1"), fs.ErrInvalid, name)
	}
	require.NoError(w, step.Remove(w.Context()))
	assert.ErrorIs(w, step.WriteControl(weight, "50"), fs.ErrClosed)
}

func TestFakeTakesAFurtherController(t *testing.T) {
	onFakes(t, func(w *world) {
		w.fake.AddController("rdma", map[string]string{"rdma.max": "mlx5_0 hca_handle=max"})
		w.before = w.cgroups()
		w.cfg.Controllers = "rdma"
		step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
		w.probe(step, 0)
		require.NoError(w, step.WriteControl("rdma.max", "mlx5_0 hca_handle=2"))
		dirs := w.fake.StepDirs(stepID)
		dir := dirs[len(dirs)-1]
		assert.Equal(w, "mlx5_0 hca_handle=2", w.read(dir, "rdma.max"))
		assert.Equal(w, "mlx5_0 hca_handle=max", w.read(dir, "task_0/rdma.max"))
	})
}

func (w *world) openJob(node *cgroupacct.Node, limits cgroupacct.Limits) *cgroupacct.Job {
	w.Helper()
	job, err := node.OpenJob(w.Context(), stepID.Job(), cgroupacct.JobConfig{Limits: limits})
	require.NoError(w, err)
	return job
}

func jobLimitsBite(w *world) {
	node := w.open()
	job := w.openJob(node, tight)
	p := w.probe(create(w.T, node, stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{Pids: 100}}), 0)
	p.isGranted(withinTight...)
	p.isRefused(beyondTight...)
	_, err := node.Create(w.Context(), jobstep.MustStepID("7.1"), cgroupacct.StepConfig{Limits: cgroupacct.Limits{CPUs: []int{0}}})
	assert.ErrorContains(w, err, "has only 1-2")

	changed := cgroupacct.Limits{CPUQuota: slow.CPUQuota, CPUs: []int{0, 3}, DenyDevices: []string{gpu0, gpu1}, Lift: cgroupacct.Lift{HugePages: true}}
	require.NoError(w, job.SetLimits(w.Context(), changed))
	p.isRefused(beyondSlow, demand{CPUs: []int{1}}, demand{Device: gpu1})
	p.isGranted(demand{CPUs: []int{0, 3}}, demand{HugePages: sizes{2 * mib: 4 * mib}})

	if err := job.SetLimits(w.Context(), liftAll); w.layout == cgrouptest.V2 {
		require.NoError(w, err)
		p.isGranted(demand{Device: gpu0})
	} else {
		assert.ErrorIs(w, err, errors.ErrUnsupported, "v1 cannot take back a job's denial")
	}
}

func (w *world) sweep() {
	w.Helper()
	agent, err := releaseagent.Open(releaseagent.Config{FS: w.cfg.FS})
	require.NoError(w, err)
	_, err = agent.Sweep(w.Context(), "/sys/fs/cgroup", releaseagent.SweepConfig{})
	require.NoError(w, err)
}

func jobOutlastsItsSteps(w *world) {
	node := w.open()
	job := w.openJob(node, cgroupacct.Limits{Memory: 48 * mib})
	first := create(w.T, node, stepID, cgroupacct.StepConfig{})
	task := run(w.T, first, 0, "touch=24")
	w.pretend(func(tree *cgrouptest.Tree) {
		tree.SetMemory(stepID, 0, 25*mib)
		tree.Set(stepID, 0, cgroupacct.CPUUser, 1e8)
	})
	if !w.tracksPeak() {
		require.NoError(w, job.Sample(new(jobstep.Usage)))
	}
	require.Zero(w, wait(w.T, first, 0, task))
	spent := value(w.T, finish(w.T, first).Usage, cgroupacct.CPUUser)
	require.NoError(w, first.Remove(w.Context()))
	w.sweep()

	var usage jobstep.Usage
	require.NoError(w, job.Sample(&usage))
	between(w.T, usage, cgroupacct.MemoryPeak, 24*mib, 48*mib)
	between(w.T, usage, cgroupacct.CPUUser, spent/2, math.MaxUint64)
	_, hasOOMKills := usage.Get(cgroupacct.OOMKills)
	assert.Equal(w, w.layout == cgrouptest.V2, hasOOMKills)

	second := create(w.T, node, jobstep.MustStepID("7.1"), cgroupacct.StepConfig{})
	w.probe(second, 0).isRefused(demand{Memory: 56 * mib})
	require.NoError(w, second.Remove(w.Context()))
	require.NoError(w, job.Release(w.Context()))
	require.NoError(w, job.Release(w.Context()))
	assert.Empty(w, w.find("job_7"))
	require.NoError(w, job.Sample(&usage))
	between(w.T, usage, cgroupacct.MemoryPeak, 24*mib, 49*mib)
	assert.ErrorIs(w, job.SetLimits(w.Context(), slow), fs.ErrClosed)
}

func jobIsSharedByTwoManagers(w *world) {
	one, other := w.open(), w.open()
	limits := cgroupacct.Limits{Pids: 40, AllowDevices: []string{gpu0}}
	first := w.openJob(one, limits)
	crowd := create(w.T, one, stepID, cgroupacct.StepConfig{})
	var tasks []*task
	for number := range 16 {
		tasks = append(tasks, start(w.T, crowd, number, exec.Command("cat")))
	}
	second := w.openJob(other, cgroupacct.Limits{AllowDevices: limits.AllowDevices})
	p := w.probe(create(w.T, other, jobstep.MustStepID("7.1"), cgroupacct.StepConfig{}), 0)
	p.isRefused(demand{Pids: 26}, demand{Device: gpu1})

	limits.HugePages = sizes{2 * mib: 0}
	if err := second.SetLimits(w.Context(), limits); w.layout == cgrouptest.V2 {
		assert.NoError(w, err)
	} else {
		assert.ErrorContains(w, err, "step 7.0 of another manager")
	}

	for number, task := range tasks {
		assert.Zero(w, wait(w.T, crowd, number, task)) // a zombie still counts
	}
	require.NoError(w, crowd.Remove(w.Context()))
	require.NoError(w, first.Release(w.Context()))
	p.isGranted(demand{Pids: 26}, demand{Device: gpu0})
	require.NoError(w, p.step.Remove(w.Context()))
	assert.NotEmpty(w, w.find("job_7"), "the other manager still holds it")
	require.NoError(w, other.Close())
	assert.Empty(w, w.find("job_7"))
}

func jobKeepsAnotherHoldersDeviceRules(w *world) {
	node := w.open()
	first := w.openJob(node, cgroupacct.Limits{AllowDevices: []string{gpu0}, DenyDevices: []string{"/dev/full"}})
	p := w.probe(create(w.T, node, stepID, cgroupacct.StepConfig{}), 0)
	second := w.openJob(w.open(), cgroupacct.Limits{DenyDevices: []string{"/dev/zero"}})
	p.isRefused(demand{Device: gpu1}, demand{Device: "/dev/full"}, demand{Device: "/dev/zero"})
	require.NoError(w, second.SetLimits(w.Context(), cgroupacct.Limits{AllowDevices: []string{gpu0, gpu1}}))
	require.NoError(w, first.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{"/dev/full", "/dev/random"}}))
	p.isRefused(demand{Device: gpu1}, demand{Device: "/dev/full"}, demand{Device: "/dev/zero"}, demand{Device: "/dev/random"})
	p.isGranted(demand{Device: gpu0})

	// This holder has set no rules, as after a recovery.
	third := w.openJob(w.open(), cgroupacct.Limits{})
	err := third.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{gpu0}, Lift: cgroupacct.Lift{Devices: true}})
	if w.layout != cgrouptest.V2 {
		assert.ErrorIs(w, err, errors.ErrUnsupported)
		return
	}
	require.NoError(w, err)
	p.isRefused(demand{Device: gpu0})
	require.NoError(w, third.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{gpu1}}))
	p.isGranted(demand{Device: gpu0}, demand{Device: "/dev/zero"})
}

func jobKeepsAnotherHoldersSwap(w *world) {
	expect := func(memory, swap int) {
		w.Helper()
		memoryFile, swapFile := "memory.max", "memory.swap.max"
		if w.layout != cgrouptest.V2 {
			memoryFile, swapFile, swap = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", memory+swap
		}
		dirs := w.find("job_7")
		at := slices.IndexFunc(dirs, func(dir string) bool { return w.layout == cgrouptest.V2 || strings.Contains(dir, "/memory/") })
		assert.Equal(w, strconv.Itoa(memory), w.read(dirs[at], memoryFile))
		assert.Equal(w, strconv.Itoa(swap), w.read(dirs[at], swapFile))
	}
	first := w.openJob(w.open(), cgroupacct.Limits{Memory: 32 * mib, Swap: 8 * mib})
	second := w.openJob(w.open(), cgroupacct.Limits{Memory: 64 * mib})
	expect(64*mib, 8*mib)
	require.NoError(w, second.SetLimits(w.Context(), cgroupacct.Limits{Memory: 48 * mib}))
	expect(48*mib, 8*mib)
	require.NoError(w, second.SetLimits(w.Context(), cgroupacct.Limits{Swap: 4 * mib}))
	require.NoError(w, first.SetLimits(w.Context(), cgroupacct.Limits{Memory: 96 * mib}))
	expect(96*mib, 4*mib)
	require.NoError(w, second.SetLimits(w.Context(), cgroupacct.Limits{Swap: 2 * mib}))
	expect(96*mib, 2*mib)
	require.NoError(w, first.SetLimits(w.Context(), cgroupacct.Limits{Memory: 32 * mib, Lift: cgroupacct.Lift{Memory: true}}))
	expect(32*mib, 0)
}

func jobIsRecovered(w *world) {
	w.cfg.KeepForRecovery = true
	old := w.open()
	w.openJob(old, cgroupacct.Limits{Pids: 20})
	jobs, err := w.open().RecoverJobs(w.Context())
	require.NoError(w, err)
	assert.Empty(w, jobs, "its manager is alive")
	require.NoError(w, old.Close())
	w.sweep()

	// Opening it again adopts the hold that was left, so one Release is enough.
	again := w.open()
	w.openJob(again, cgroupacct.Limits{})
	require.NoError(w, again.Close())

	node := w.open()
	steps, err := node.Recover(w.Context())
	require.NoError(w, err)
	assert.Empty(w, steps)
	jobs, err = node.RecoverJobs(w.Context())
	require.NoError(w, err)
	require.Len(w, jobs, 1)
	assert.Equal(w, "7", jobs[0].ID())
	w.probe(create(w.T, node, stepID, cgroupacct.StepConfig{}), 0).isRefused(demand{Pids: 22})
	require.NoError(w, jobs[0].Release(w.Context()))
}

func TestBadLimitsAreNamed(t *testing.T) {
	w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V2})
	node := w.open()
	for want, limits := range map[string]cgroupacct.Limits{
		"a CPU quota of 0.001":      {CPUQuota: 0.001},
		"a CPU quota of NaN":        {CPUQuota: math.NaN()},
		"a CPU quota of -1":         {CPUQuota: -1},
		"an allocation of 3.9 KiB":  {Allocation: cgroupacct.Allocation{Memory: 4000}},
		"a limit of -1 processes":   {Pids: -1},
		"no huge page has 2 bytes":  {HugePages: sizes{2: 0}},
		"a whole number of pages":   {HugePages: sizes{2 * mib: mib}},
		"more than 512 devices":     {DenyDevices: make([]string, 513)},
		"MemoryLimit and Limits di": {Memory: 32 * mib},
	} {
		_, err := node.Create(t.Context(), stepID, cgroupacct.StepConfig{MemoryLimit: 64 * mib, Limits: limits})
		assert.ErrorContains(t, err, want)
	}
	_, err := node.Create(t.Context(), jobstep.MustStepID("7.jobstep-hold-0"), cgroupacct.StepConfig{})
	assert.ErrorContains(t, err, "reserved")
	_, err = node.OpenJob(t.Context(), "../7", cgroupacct.JobConfig{})
	assert.ErrorContains(t, err, `"../7"`)
}

func TestLimitsAsJSON(t *testing.T) {
	all := tight
	all.Swap, all.MemoryNodes, all.CPUQuota, all.AllowDevices = mib, []int{0}, 0.5, []string{gpu1}
	golden, err := os.ReadFile(filepath.Join("testdata", "golden", "limits-v1.json"))
	require.NoError(t, err)
	written, err := json.Marshal(all)
	require.NoError(t, err)
	assert.JSONEq(t, string(golden), string(written))
	var read cgroupacct.Limits
	require.NoError(t, json.Unmarshal(golden, &read))
	assert.Equal(t, all, read)

	written, err = json.Marshal(liftAll)
	require.NoError(t, err)
	assert.JSONEq(t, `{"lift":{"memory":true,"cpus":true,"memory_nodes":true,"cpu_quota":true,"pids":true,"huge_pages":true,"devices":true}}`, string(written))
}

func TestWithoutCgroupsLimitsAreRefused(t *testing.T) {
	ctx := t.Context()
	registry, err := jobstep.NewRegistry(cgroupacct.LinuxPlugin(cgroupacct.Config{}))
	require.NoError(t, err)
	node, err := cgroupacct.PluginType.Open(ctx, registry, "linux", nil)
	require.NoError(t, err)
	closing(t, node)
	for _, cfg := range []cgroupacct.StepConfig{{Limits: slow}, {Limits: cgroupacct.Limits{Memory: 8 * mib}}, {OOMKillsStep: true}} {
		_, err := node.Create(ctx, stepID, cfg)
		assert.ErrorIs(t, err, errors.ErrUnsupported, fmt.Sprint(cfg))
	}
	_, err = node.OpenJob(ctx, "7", cgroupacct.JobConfig{})
	assert.ErrorIs(t, err, errors.ErrUnsupported)

	step := create(t, node, stepID, cgroupacct.StepConfig{})
	assert.ErrorIs(t, step.SetLimits(ctx, slow), errors.ErrUnsupported)
	assert.ErrorIs(t, step.Suspend(ctx), errors.ErrUnsupported)
	assert.ErrorIs(t, step.WatchOOM(context.Background(), func(cgroupacct.OOMKill) {}), errors.ErrUnsupported)
	assert.False(t, isSuspended(t, step))
	checkOneTask(t, step, true)
}

func TestParseCPUs(t *testing.T) {
	for _, list := range []string{"0-2,8", "8,0,1-2,2", " 0 - 2, 8\n"} {
		cpus, err := cgroupacct.ParseCPUs(list)
		require.NoError(t, err)
		assert.Equal(t, []int{0, 1, 2, 8}, cpus)
	}
	for _, list := range []string{"", "1,", "1 2", "3-1", "-1", "1-2-3", "65536", "0-65535,0-65535"} {
		_, err := cgroupacct.ParseCPUs(list)
		assert.ErrorContains(t, err, "such as 0-3,8", list)
	}
}

func FuzzParseCPUs(f *testing.F) {
	f.Add("0-3, 8")
	f.Fuzz(func(t *testing.T, list string) {
		if cpus, err := cgroupacct.ParseCPUs(list); err == nil {
			require.NotEmpty(t, cpus)
			require.IsIncreasing(t, cpus)
		}
	})
}
