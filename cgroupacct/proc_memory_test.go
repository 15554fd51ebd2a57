package cgroupacct_test

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Only during init is a goroutine sure to be on the main thread.
func init() {
	if childRole() != "without main thread" {
		return
	}
	runtime.LockOSThread()
	_, err := unix.Mmap(-1, 0, 64*mib, unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
	check(err)
	_, _, _ = syscall.Syscall(syscall.SYS_EXIT, 0, 0, 0) // The runtime's other threads live on.
}

func TestLinuxMemoryOutlivesTheMainThread(t *testing.T) {
	t.Parallel()
	for _, params := range []string{"", "UsePss", "NoShared"} {
		step := create(t, linuxNodeWith(t, params), stepID, cgroupacct.StepConfig{})
		task := start(t, step, 0, child(t, "without main thread"))
		require.Eventually(t, func() bool {
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", task.Process.Pid))
			return strings.Contains(string(status), "State:\tZ")
		}, patient, 10*time.Millisecond)
		between(t, sample(t, step, 0), cgroupacct.MemoryRSS, 64*mib, 128*mib)
	}
}

func linuxNodeWith(t *testing.T, params string) *cgroupacct.Node {
	node, _ := choose(t, cgroupacct.Config{}, confOf(t, "JobAcctGatherType=linux\nJobAcctGatherParams="+params))
	return node
}

func TestLinuxSharedPages(t *testing.T) {
	t.Parallel()
	const size = 128 * mib
	for params, copies := range map[string]uint64{"": 3, "usepss": 1, "OverMemoryKill,NoShared": 0} {
		path := t.TempDir() + "/shared"
		require.NoError(t, os.WriteFile(path, nil, 0o600))
		require.NoError(t, os.Truncate(path, size))
		step := create(t, linuxNodeWith(t, params), stepID, cgroupacct.StepConfig{})
		for range 3 {
			run(t, step, 0, "share=128:"+path)
		}
		between(t, sample(t, step, 0), cgroupacct.MemoryCurrent, copies*size+1, (copies+1)*size)
		between(t, finish(t, step).Usage, cgroupacct.MemoryPeak, copies*size+1, (copies+1)*size)
	}
}

// A child's rusage starts from the peak of the process that forked it.
func TestLinuxPeakIsNotTheManagers(t *testing.T) {
	if childRole() == "" {
		t.Parallel()
		passes(t, child(t, "large manager"))
		return
	}
	_, err := unix.Mmap(-1, 0, 128*mib, unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
	require.NoError(t, err)
	step := create(t, linuxNode(t), stepID, cgroupacct.StepConfig{})
	wait(t, step, 0, start(t, step, 0, exec.Command("dd", "if=/dev/zero", "of=/dev/null", "bs=32M", "count=1")))
	wait(t, step, 1, start(t, step, 1, workload.Command("touch=300")))
	report := finish(t, step)
	peak, known := report.Tasks[0].Usage.Get(cgroupacct.MemoryPeak)
	assert.False(t, known, "no sample saw the task, yet its peak is %d", peak)
	between(t, report.Tasks[1].Usage, cgroupacct.MemoryPeak, 300*mib, 400*mib)
}
