package cgroupacct_test

import (
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEnforcedMemory(t *testing.T) {
	t.Parallel()
	const unlimited = 1<<62 - 1
	var node syscall.Sysinfo_t
	require.NoError(t, syscall.Sysinfo(&node))
	half := jobstep.Size(node.Totalram) * jobstep.Size(node.Unit) / 2
	host, err := os.Hostname()
	require.NoError(t, err)
	const both = "ConstrainRAMSpace=yes ConstrainSwapSpace=yes "
	nodes := "\nNodeName=DEFAULT RealMemory=1000\nNodeName=other[1-9] RealMemory=5\nNodeName=more[1,2]," + host
	type sizes struct{ memory, swap jobstep.Size }
	for _, c := range []struct {
		conf           string
		allocated      jobstep.Size
		outright, want sizes
	}{
		{"", 100 * mib, sizes{}, sizes{}},
		{"AllowedRAMSpace=50 AllowedSwapSpace=50", 0, sizes{100 * mib, 0}, sizes{100 * mib, 0}},
		{"ConstrainRAMSpace=no", 100 * mib, sizes{}, sizes{}},
		{"ConstrainRAMSpace=no", 0, sizes{100 * mib, mib}, sizes{100 * mib, mib}},
		{"ConstrainRAMSpace=yes", 0, sizes{}, sizes{}},
		{"constrainramspace=YES", 100 * mib, sizes{}, sizes{100 * mib, unlimited}},
		{"ConstrainRAMSpace=yes AllowedRAMSpace=101.5", 200 * mib, sizes{}, sizes{203 * mib, unlimited}},
		{"ConstrainRAMSpace=yes AllowedRAMSpace=150", 0, sizes{100 * mib, 0}, sizes{100 * mib, 0}},
		{"ConstrainRAMSpace=yes AllowedRAMSpace=50%", 0, sizes{100 * mib, 0}, sizes{50 * mib, 0}},
		{"ConstrainRAMSpace=yes AllowedRAMSpace=0 MinRAMSpace=0", 100 * mib, sizes{}, sizes{mib, unlimited}},
		{"ConstrainRAMSpace=yes", 10 * mib, sizes{}, sizes{30 * mib, unlimited}},
		{"ConstrainRAMSpace=yes", 0, sizes{10 * mib, 0}, sizes{10 * mib, 0}},
		{"ConstrainRAMSpace=yes ConstrainSwapSpace=yes AllowedSwapSpace=50 MinRAMSpace=120", 100 * mib, sizes{}, sizes{120 * mib, 30 * mib}},
		{"ConstrainRAMSpace=yes MaxRAMPercent=50", 100 * mib, sizes{}, sizes{100 * mib, unlimited}},
		{"ConstrainRAMSpace=yes MaxRAMPercent=50", 1 << 50, sizes{}, sizes{half, unlimited}},
		{"ConstrainRAMSpace=yes MaxRAMPercent=50", 0, sizes{}, sizes{half, unlimited}},
		{both + "MaxRAMPercent=50" + nodes, 0, sizes{}, sizes{500 * mib, 0}},
		{both + "MaxRAMPercent=50" + nodes + " RealMemory=1", 0, sizes{}, sizes{half, 0}},
		{both + "AllowedRAMSpace=150" + nodes, 900 * mib, sizes{}, sizes{1000 * mib, 0}},
		{both + "\nNodeName=alias RealMemory=200 NodeHostname=" + host, 0, sizes{}, sizes{200 * mib, 0}},
		{both + nodes + " MemSpecLimit=100", 0, sizes{}, sizes{900 * mib, 0}},
		{both + "MaxRAMPercent=50" + nodes + " MemSpecLimit=100", 0, sizes{}, sizes{500 * mib, 0}},
		{both + "\nNodeName=DEFAULT MemSpecLimit=100" + nodes, 0, sizes{}, sizes{900 * mib, 0}},
		{both + nodes + " MemSpecLimit=100", 200 * mib, sizes{}, sizes{200 * mib, 0}},
		{"MaxRAMPercent=50" + nodes, 0, sizes{}, sizes{}},
		{both + "AllowedSwapSpace=50 MaxSwapPercent=80" + nodes, 100 * mib, sizes{}, sizes{100 * mib, 50 * mib}},
		{both + "AllowedSwapSpace=50 MaxSwapPercent=80" + nodes, 700 * mib, sizes{}, sizes{700 * mib, 100 * mib}},
		{both + "AllowedSwapSpace=50 MaxSwapPercent=0" + nodes, 700 * mib, sizes{}, sizes{700 * mib, 0}},
		{both + "MaxRAMPercent=50 MaxSwapPercent=80" + nodes, 0, sizes{}, sizes{500 * mib, 300 * mib}},
		{"ConstrainSwapSpace=no MaxRAMPercent=50", 0, sizes{}, sizes{}},
		{"ConstrainRAMSpace=yes TaskPlugin=task/affinity", 100 * mib, sizes{}, sizes{}},
		{"ConstrainRAMSpace=yes TaskPlugin=affinity,cgroup JobAcctGatherType=none", 100 * mib, sizes{}, sizes{100 * mib, unlimited}},
		{"ConstrainRAMSpace=yes AllowedRAMSpace=1000000", 1 << 61, sizes{}, sizes{unlimited, unlimited}},
		{"ConstrainRAMSpace=yes ConstrainSwapSpace=no", 100 * mib, sizes{}, sizes{100 * mib, unlimited}},
		{"ConstrainRAMSpace=yes ConstrainSwapSpace=yes AllowedRAMSpace=150 AllowedSwapSpace=10", 100 * mib, sizes{}, sizes{150 * mib, 10 * mib}},
		{"ConstrainSwapSpace=yes AllowedRAMSpace=10 AllowedSwapSpace=50", 100 * mib, sizes{}, sizes{150 * mib, 0}},
		{"ConstrainSwapSpace=yes AllowedSwapSpace=50", 0, sizes{100 * mib, 0}, sizes{100 * mib, 50 * mib}},
		{"ConstrainSwapSpace=no", 0, sizes{100 * mib, 7 * mib}, sizes{100 * mib, 7 * mib}},
	} {
		node, _ := choose(t, cgrouptest.NewV2(t).Config(), confOf(t, c.conf))
		got := node.Enforced(cgroupacct.Limits{
			Memory: c.outright.memory, Swap: c.outright.swap, Allocation: cgroupacct.Allocation{Memory: c.allocated},
		})
		assert.Equal(t, c.want, sizes{got.Memory, got.Swap}, "%+v", c)
	}
}

func TestBadSiteValues(t *testing.T) {
	t.Parallel()
	for _, line := range []string{
		"ConstrainCores=maybe", "AllowedRAMSpace=-1", "AllowedRAMSpace=NaN", "AllowedSwapSpace=1G", "MemorySwappiness=-1", "MinRAMSpace=some", "MaxRAMPercent=98,5",
		"JobAcctGatherParams=UsePss,NoShared",
	} {
		key, _, _ := strings.Cut(line, "=")
		_, _, err := tryToChoose(t, cgrouptest.NewV2(t).Config(), confOf(t, "\n"+line))
		assert.ErrorContains(t, err, "slurm.conf:2: "+key+": want ")
	}
}

func TestInfiniteKillTimeout(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{})
	node, _ := choose(t, w.cfg, confOf(t, "UnkillableStepTimeout=INFINITE"))
	step, _ := w.madeUpStep(node)
	assert.NoError(t, step.Kill(t.Context()))
}

func TestCheckNamesIgnoredKeys(t *testing.T) {
	t.Parallel()
	settings := func(tree *cgrouptest.Tree, file, text string) cgroupacct.Finding {
		conf, err := jobstep.ParseConf(file, strings.NewReader(text))
		require.NoError(t, err)
		findings, err := cgroupacct.Check(t.Context(), tree.Config(), conf)
		require.NoError(t, err)
		last := findings[len(findings)-1]
		require.Equal(t, cgroupacct.FeatureSettings, last.Feature)
		return last
	}
	const honoured = "ConstrainSwapSpace=yes MemorySwappiness=5 ConstrainCores=no CgroupPrefix=/a CgroupMountpoint=/sys/fs/cgroup"
	assert.True(t, settings(cgrouptest.NewV1(t), "cgroup.conf", honoured).Supported)
	host, err := os.Hostname()
	require.NoError(t, err)
	assert.True(t, settings(cgrouptest.NewV2(t), "slurm.conf", "ConstrainRAMSpace=yes\nNodeName="+host+" RealMemory=99 MemSpecLimit=9").Supported)
	for _, c := range []struct{ file, text, want string }{
		{"cgroup.conf", honoured, "MemorySwappiness on cgroup v2 (cgroup.conf:1)"},
		{"cgroup.conf", "maxswappercent=90\nConstrainRAM=yes", "maxswappercent without ConstrainSwapSpace=yes (cgroup.conf:1), ConstrainRAM (cgroup.conf:2)"},
		{"limits.conf", "SlurmdPort=1\nConstraintCores=yes", "ConstraintCores, perhaps for ConstrainCores (limits.conf:2)"},
		{"slurm.conf", "TaskPlugin=task/none\nConstrainCores=yes", "ConstrainCores without task/cgroup in TaskPlugin (slurm.conf:2)"},
		{"slurm.conf", "TaskPlugin=task/cgroup,task/affinity\nNamespaceType=namespace/linux", `TaskPlugin="task/affinity" (slurm.conf:1), NamespaceType="namespace/linux" (slurm.conf:2)`},
		{"cgroup.conf", "ConstrainRAMSpace=yes AllowedRAMSpace=150", "AllowedRAMSpace's throttling between the allocation and the limit (cgroup.conf:1)"},
		{"cgroup.conf", "AllowedRAMSpace=90", "AllowedRAMSpace without ConstrainRAMSpace=yes (cgroup.conf:1)"},
		{"slurm.conf", "SlurmdPort=1\nJobAcctGatherParams=UsePss,OverMemoryKill", `JobAcctGatherParams="OverMemoryKill" (slurm.conf:2)`},
		{"slurm.conf", "NodeName=a MemSpecLimit=9\nNodeName=b MemSpecLimit=9", "MemSpecLimit (slurm.conf:1)"},
		{"slurm.conf", "GresTypes=gpu\nNodeName=a Gres=gpu:2 CoreSpecCount=1", "GresTypes (slurm.conf:1), CoreSpecCount (slurm.conf:2), Gres (slurm.conf:2)"},
		{"gres.conf", "Name=gpu File=/dev/nvidia0\nNodeName=a Name=gpu File=/dev/nvidia1", "File (gres.conf:2), File (gres.conf:1)"},
		{"slurm.conf", "PartitionName=p Nodes=a MaxTime=60 DefMemPerCPU=100", "MaxTime (slurm.conf:1), DefMemPerCPU (slurm.conf:1)"},
	} {
		finding := settings(cgrouptest.NewV2(t), c.file, c.text)
		assert.False(t, finding.Supported)
		assert.Equal(t, "ignored: "+c.want, finding.Detail)
	}
}

func TestSiteLimitsBite(t *testing.T)       { onFakes(t, siteLimitsBite) }
func TestKernelSiteLimitsBite(t *testing.T) { siteLimitsBite(kernelWorld(t)) }

func siteLimitsBite(w *world) {
	t := w.T
	node, _ := choose(t, w.cfg, confOf(t, "JobAcctGatherType=linux ConstrainRAMSpace=yes ConstrainSwapSpace=yes AllowedRAMSpace=400 ConstrainCores=yes ConstrainDevices=yes"))
	granted := cgroupacct.Allocation{Memory: 16 * mib, CPUs: []int{1}, WithheldDevices: []string{"/dev/full"}}
	step := create(t, node, stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{Allocation: granted}})
	wait(t, step, 0, run(t, step, 0, "touch=32"))
	if w.layout != cgrouptest.V2 {
		assert.Equal(t, strconv.Itoa(16*mib), w.read(w.find("step_0")[0], "memory.soft_limit_in_bytes"))
	}
	if w.fake != nil {
		run(t, step, 1)
		assert.True(t, w.fake.Allows(stepID, 1, cgrouptest.Demand{Memory: 32 * mib, CPUs: []int{1}, Device: "/dev/zero"}))
		for _, demand := range []cgrouptest.Demand{{Memory: 128 * mib}, {CPUs: []int{0}}, {Device: "/dev/full"}} {
			assert.False(t, w.fake.Allows(stepID, 1, demand), "%+v", demand)
		}
		return
	}
	probe := start(t, step, 1, exec.Command("sh", "-c", "grep Cpus_allowed_list /proc/self/status; head -c 1 /dev/full"))
	assert.Equal(t, "Cpus_allowed_list:\t1", probe.line())
	assert.Contains(t, probe.line(), "not permitted")
	assert.Equal(t, 137, wait(t, step, 2, start(t, step, 2, workload.Command("touch=128"))))
}

func TestSwapExtendsTheSitesMemoryLimit(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V2})
	node, _ := choose(t, w.cfg, confOf(t, "ConstrainRAMSpace=yes MinRAMSpace=1"))
	limits := cgroupacct.Limits{Swap: 2 * mib, Allocation: cgroupacct.Allocation{Memory: 16 * mib}}
	create(t, node, stepID, cgroupacct.StepConfig{Limits: limits})
	assert.Equal(t, strconv.Itoa(16*mib), w.read(w.find("step_0")[0], "memory.max"))
	assert.Equal(t, strconv.Itoa(2*mib), w.read(w.find("step_0")[0], "memory.swap.max"))
}

func TestSiteLimitsReachJobsAndChanges(t *testing.T) {
	t.Parallel()
	w := fakeWorld(t, cgrouptest.Config{Layout: cgrouptest.V2})
	node, _ := choose(t, w.cfg, confOf(t, "ConstrainRAMSpace=yes AllowedRAMSpace=200 MinRAMSpace=1 MaxRAMPercent=90 ConstrainSwapSpace=no"))
	allocate := func(memory jobstep.Size) cgroupacct.Limits {
		return cgroupacct.Limits{Allocation: cgroupacct.Allocation{Memory: memory}}
	}
	job, err := node.OpenJob(t.Context(), "7", cgroupacct.JobConfig{Limits: allocate(100 * mib)})
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(200*mib), w.read(w.find("job_7")[0], "memory.max"))
	require.NoError(t, job.SetLimits(t.Context(), allocate(50*mib)))
	require.NoError(t, w.openJob(node, cgroupacct.Limits{}).Release(t.Context()), "a second holder that names no limit")
	assert.Equal(t, strconv.Itoa(100*mib), w.read(w.find("job_7")[0], "memory.max"))
	step := create(t, node, stepID, cgroupacct.StepConfig{})
	require.NoError(t, step.SetLimits(t.Context(), allocate(10*mib)))
	assert.Equal(t, strconv.Itoa(20*mib), w.read(w.find("step_0")[0], "memory.max"))
	assert.Equal(t, "max", w.read(w.find("step_0")[0], "memory.swap.max"))
	require.NoError(t, job.Release(t.Context()))
}

func TestSwapIsKeptFromAStepThatHasNone(t *testing.T) { onFakes(t, swapIsKeptFromAStepThatHasNone) }
func TestKernelSwapIsKeptFromAStepThatHasNone(t *testing.T) {
	swapIsKeptFromAStepThatHasNone(kernelWorld(t))
}

func swapIsKeptFromAStepThatHasNone(w *world) {
	t := w.T
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{MemoryLimit: 256 * mib})
	run(t, step, 0)
	if w.layout == cgrouptest.V2 {
		assert.Equal(t, "0", w.read(w.find("step_0")[0], "memory.swap.max"))
		return
	}
	swappiness := func() string { return w.read(w.find("task_0")[0], "memory.swappiness") }
	assert.Equal(t, "0", swappiness())
	require.NoError(t, step.SetLimits(t.Context(), cgroupacct.Limits{Memory: 256 * mib, Swap: mib}))
	assert.Equal(t, "60", swappiness())
	require.NoError(t, step.Remove(t.Context()))

	node, _ := choose(t, w.cfg, confOf(t, "ConstrainSwapSpace=yes MemorySwappiness=700"))
	run(t, create(t, node, stepID, cgroupacct.StepConfig{}), 0)
	assert.Equal(t, "100", swappiness())
}

func TestChangeKeepsSwapAndWithheldDevices(t *testing.T) {
	onFakes(t, func(w *world) {
		node, _ := choose(w.T, w.cfg, confOf(w.T, "ConstrainRAMSpace=yes ConstrainDevices=yes"))
		granted := cgroupacct.Allocation{Memory: 16 * mib, WithheldDevices: []string{gpu0}}
		step := create(w.T, node, stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{Swap: mib, Allocation: granted}})
		p := w.probe(step, 0)
		require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{Allocation: cgroupacct.Allocation{Memory: 64 * mib}}))
		require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{DenyDevices: []string{gpu1}}))
		p.isGranted(demand{Memory: 56 * mib})
		p.isRefused(demand{Device: gpu0}, demand{Device: gpu1})
		assert.EqualValues(w, mib, step.Limits().Swap)
	})
}

func TestKeysThatLimitNothingGetAWarning(t *testing.T) {
	t.Parallel()
	conf, err := jobstep.ParseConf("cgroup.conf", strings.NewReader("ConstraintRAMSpace=yes\nCgroupAutomount=yes\nConstrainCores=yes\nLimitAll=yes"))
	require.NoError(t, err)
	conf.Set("TaskPlugin", "task/affinity")
	var log strings.Builder
	cfg := cgrouptest.NewV2(t).Config()
	cfg.Logger = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	choose(t, cfg, conf)
	assert.Contains(t, log.String(), "cgroup.conf:1: ConstraintRAMSpace: no such key; is ConstrainRAMSpace meant?")
	assert.Contains(t, log.String(), "cgroup.conf:3: ConstrainCores: limits nothing")
	assert.Contains(t, log.String(), "cgroup.conf:4: LimitAll: no such key")
	assert.Equal(t, 3, strings.Count(log.String(), "\n"))
}

func TestCheckFailsWhereTheSitesLimitsAreRefused(t *testing.T) {
	t.Parallel()
	for _, readOnly := range []bool{false, true} {
		cfg := cgrouptest.New(t, cgrouptest.Config{ReadOnly: readOnly}).Config()
		conf := confOf(t, "JobAcctGatherType=linux ConstrainRAMSpace=yes")
		findings, err := cgroupacct.Check(t.Context(), cfg, conf)
		require.NoError(t, err)
		assert.Equal(t, !readOnly, findings.Supports(cgroupacct.FeatureSiteLimits), "%s", findings)

		node, _ := choose(t, cfg, conf)
		_, err = node.Create(t.Context(), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{Allocation: cgroupacct.Allocation{Memory: 64 * mib}}})
		assert.Equal(t, readOnly, errors.Is(err, errors.ErrUnsupported), "%v", err)
	}
}
