package cgroupacct_test

import (
	"errors"
	"os"
	"os/exec"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The mount option is the one that systemd sets from 259 on.
func TestHostWhereHugePagesCountAsMemory(t *testing.T) {
	w := kernelWorld(t)
	if w.layout != cgrouptest.V2 || !w.linuxIsAtLeast(6, 7) {
		t.Skip("needs cgroup v2 on Linux 6.7 or later")
	}
	remount := func(options string) {
		require.NoError(t, unix.Mount("", w.memoryTree().Mount, "", unix.MS_REMOUNT, options))
	}
	setPool := func(pages string) { require.NoError(t, os.WriteFile("/proc/sys/vm/nr_hugepages", []byte(pages), 0)) }
	remount("nsdelegate,memory_hugetlb_accounting")
	defer remount("nsdelegate")
	setPool("32")
	defer setPool("0")
	assert.Contains(t, w.check().String(), "memory_hugetlb_accounting")

	node := w.open()
	beyondMemory := demand{HugePages: sizes{2 * mib: 64 * mib}}
	limited := create(t, node, stepID, cgroupacct.StepConfig{MemoryLimit: 32 * mib})
	p := w.probe(limited, 0)
	p.isRefused(beyondMemory)
	require.NoError(t, limited.SetLimits(t.Context(), cgroupacct.Limits{Lift: cgroupacct.Lift{HugePages: true}}))
	p.isRefused(beyondMemory)
	err := limited.SetLimits(t.Context(), cgroupacct.Limits{HugePages: beyondMemory.HugePages})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "memory_hugetlb_accounting")

	free := create(t, node, jobstep.MustStepID("8.0"), cgroupacct.StepConfig{})
	p = w.probe(free, 0)
	p.isGranted(beyondMemory)
	require.NoError(t, free.SetLimits(t.Context(), cgroupacct.Limits{Memory: 32 * mib}))
	p.isRefused(beyondMemory)
}

func TestHostWithTwoMemoryNodes(t *testing.T) {
	w := kernelWorld(t)
	if os.Getenv("KERNEL_LAB_NUMA") == "" {
		t.Skip("needs kernel-test --numa")
	}
	step := create(t, w.open(), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{MemoryNodes: []int{1}, CPUs: []int{0}}}) // a CPU of node 0
	tasks := 0
	nodesOfANewTask := func() string {
		tasks++
		return start(t, step, tasks, exec.Command("sh", "-c", `grep ' stack ' /proc/self/numa_maps | grep -o 'N[0-9]*=' | xargs`)).line()
	}
	assert.Equal(t, "N1=", nodesOfANewTask())
	require.NoError(t, step.SetLimits(t.Context(), cgroupacct.Limits{CPUs: []int{0}}))
	assert.Equal(t, "N1=", nodesOfANewTask(), "a change of CPUs keeps the memory nodes")
	require.NoError(t, step.SetLimits(t.Context(), cgroupacct.Limits{Lift: cgroupacct.Lift{MemoryNodes: true}}))
	assert.Equal(t, "N0=", nodesOfANewTask())
}
