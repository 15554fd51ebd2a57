package taskio_test

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio"
	"github.com/jobstep/jobstep/internal/syncx"
)

func minus(a, b fsacct.Counters) fsacct.Counters {
	return fsacct.Counters{Reads: a.Reads - b.Reads, ReadBytes: a.ReadBytes - b.ReadBytes, Writes: a.Writes - b.Writes, WriteBytes: a.WriteBytes - b.WriteBytes}
}

// Two jobs under two managers, and an outsider, use one mount at the same time.
func TestKernelIsExactOnASharedMount(t *testing.T) {
	needLab(t)
	type job struct {
		jobstep.AttendedStep
		manager    *taskio.Gatherer
		attendance jobstep.Attendance
		task, size int
		worker     *worker
	}
	jobs := []*job{
		{AttendedStep: newStep(t, "1"), manager: open(t), task: 0, size: 4096},
		{AttendedStep: newStep(t, "2"), manager: open(t), task: 12, size: 3 * 4096},
	}
	for _, j := range jobs {
		j.attendance = attend(t, j.manager, j.AttendedStep)
	}
	jobs[0].worker = startWorker(t, jobs[0].CgroupDir, "task_0")
	jobs[1].worker = startWorker(t, jobs[1].CgroupDir, "task_12", "task_0", "deeper")
	outsider := startWorker(t, memoryHierarchy(), "lab", "other", "step_0", "task_0")

	// Readings must not make the probes lose calls, even if they are preempted.
	ctx, stopReading := context.WithCancel(t.Context())
	var reader sync.WaitGroup
	reader.Go(func() {
		for syncx.Sleep(ctx, 100*time.Millisecond) == nil {
			assert.NoError(t, jobs[0].manager.Gather(t.Context(), jobstep.Target{Step: jobs[0].ID, Task: jobstep.WholeStep}, &jobstep.Usage{}))
		}
	})
	defer reader.Wait()
	defer stopReading()

	check := func(name, kind, dir string, threads int) {
		t.Run(name, func(t *testing.T) {
			var before [2]fsacct.Counters
			outsider.begin(t, kind, dir, 2, 8192)
			for i, j := range jobs {
				before[i] = gatherNFS(t, j.manager, j.ID, j.task)
				j.worker.begin(t, kind, dir, threads, j.size)
			}
			for i, j := range jobs {
				j.worker.await(t)
				got, want := minus(gatherNFS(t, j.manager, j.ID, j.task), before[i]), trafficOf(threads, j.size)
				if workloads[kind].splits {
					want.Reads, want.Writes = max(want.Reads, got.Reads), max(want.Writes, got.Writes)
				}
				assert.Equal(t, want, got, "job %s", j.ID)
			}
			outsider.await(t)
		})
	}
	for _, kind := range slices.Sorted(maps.Keys(workloads)) {
		check(kind+"-v3", kind, "/mnt/v3", 2)
		check(kind+"-v4", kind, "/mnt/v4", 2)
	}
	check("sleepers", "direct", "/mnt/v3", 64)
	stopReading()
	reader.Wait()

	first, second := jobs[0], jobs[1]
	total := gatherNFS(t, first.manager, first.ID, 0)
	first.worker.do(t, "aio", "/tmp", 1, 4096)
	first.worker.stop()
	require.NoError(t, os.Remove(filepath.Join(first.CgroupDir, "task_0")))
	summary := summarize(t, first.attendance)
	assert.Empty(t, summary.Incomplete)
	assert.Equal(t, total, countersIn(t, summary.Usage, "nfs"), "other file systems add nothing")
	assert.Equal(t, total, countersIn(t, summary.Tasks[0].Usage, "nfs"), "a task's figures outlive its cgroup")
	assert.Zero(t, countersIn(t, summary.Tasks[1].Usage, "nfs"))
	_, hasLustre := summary.Usage.Get(taskio.MetricsOf("lustre").Reads)
	assert.False(t, hasLustre)

	target := jobstep.Target{Step: first.ID, Task: 0}
	assert.NoError(t, jobstep.CheckGatherer(t.Context(), first.manager, jobstep.CheckConfig{Target: target, Want: summary.Usage}))
	split, err := first.manager.FileSystems(target)
	require.NoError(t, err)
	written := map[string]uint64{}
	for _, f := range split {
		written[f.Type+" "+f.Source] = f.Total.WriteBytes
	}
	assert.Equal(t, map[string]uint64{
		"nfs 127.0.0.1:/export": trafficOf(2*len(workloads)+64, first.size).WriteBytes,
		"nfs 127.0.0.1:/":       trafficOf(2*len(workloads), first.size).WriteBytes,
	}, written)

	// One manager's end does not disturb the other.
	require.NoError(t, first.attendance.End(t.Context()))
	require.NoError(t, first.manager.Close())
	before := gatherNFS(t, second.manager, second.ID, jobstep.WholeStep)
	startWorker(t, second.CgroupDir).do(t, "buffered", "/mnt/v3", 1, 100)
	summary = summarize(t, second.attendance)
	assert.Empty(t, summary.Incomplete)
	assert.Equal(t, trafficOf(1, 100), minus(countersIn(t, summary.Usage, "nfs"), before), "a process outside the tasks counts for the step")
	assert.Equal(t, before, countersIn(t, summary.Tasks[1].Usage, "nfs"))
	require.NoError(t, second.attendance.End(t.Context()))
	require.NoError(t, second.manager.Close())
	requireNothingLeft(t)
}

func TestKernelCountsWithoutAManager(t *testing.T) {
	needLab(t)
	step := newStep(t, "3")
	manager := startCommand(t, exec.Command(os.Args[0], managerArgument, step.CgroupDir))
	manager.await(t)
	w := startWorker(t, step.CgroupDir, "task_0")
	w.do(t, "buffered", "/mnt/v3", 1, 4096)
	require.NoError(t, manager.cmd.Process.Kill())
	manager.stop()
	w.do(t, "aio-direct", "/mnt/v4", 2, 4096)
	w.stop()
	require.NoError(t, taskio.Sweep(t.Context()))

	step.Recovered = true
	g := open(t)
	summary := summarize(t, attend(t, g, step))
	assert.Equal(t, trafficOf(3, 4096), countersIn(t, summary.Tasks[0].Usage, "nfs"))
	assert.Empty(t, summary.Incomplete)

	step.Recovered = false
	assert.Zero(t, countersIn(t, summarize(t, attend(t, g, step)).Usage, "nfs"), "a new step in an old cgroup")

	uncounted := newStep(t, "4")
	uncounted.Recovered = true
	late := attend(t, g, uncounted)
	assert.Equal(t, []string{"taskio"}, summarize(t, late).Incomplete)
	require.NoError(t, late.End(t.Context()))

	require.NoError(t, g.Close())
	require.NoError(t, errors.Join(os.Remove(step.CgroupDir+"/task_0"), os.Remove(step.CgroupDir)))
	require.NoError(t, taskio.Sweep(t.Context()))
	requireNothingLeft(t)
}

func TestKernelFollowsTheModule(t *testing.T) {
	needLab(t)
	shell(t, "lab-nfs down")
	step, g := newStep(t, "5"), open(t)
	a := attend(t, g, step)
	w := startWorker(t, step.CgroupDir, "task_0")
	assert.Zero(t, summarize(t, a).Usage.Len(), "there is no client to measure")

	shell(t, "lab-nfs up")
	w.do(t, "sendfile", "/mnt/v3", 1, 4096)
	summary := summarize(t, a)
	assert.Equal(t, trafficOf(1, 4096), countersIn(t, summary.Usage, "nfs"))
	assert.Empty(t, summary.Incomplete)

	shell(t, "lab-nfs down; lab-nfs up")
	w.do(t, "buffered", "/mnt/v3", 1, 4096)
	summary = summarize(t, a)
	assert.Equal(t, trafficOf(2, 4096), countersIn(t, summary.Usage, "nfs"))
	assert.Equal(t, []string{"taskio"}, summary.Incomplete)

	require.NoError(t, a.End(t.Context()))
	require.NoError(t, g.Close())
	requireNothingLeft(t)
}

func TestKernelReportsTooDeepACgroup(t *testing.T) {
	needLab(t)
	step, g := newStep(t, "6"), open(t)
	a := attend(t, g, step)
	startWorker(t, step.CgroupDir, "task_0", strings.Repeat("d/", 255)).do(t, "buffered", "/mnt/v3", 1, 10)
	assert.Equal(t, trafficOf(1, 10), gatherNFS(t, g, step.ID, jobstep.WholeStep))
	startWorker(t, step.CgroupDir, "task_0", strings.Repeat("d/", 256)).do(t, "buffered", "/mnt/v3", 1, 10)
	assert.Equal(t, []string{"taskio"}, summarize(t, a).Incomplete)
	require.NoError(t, a.End(t.Context()))
}

// This comes last, because a lockdown cannot be undone.
func TestKernelDeclines(t *testing.T) {
	needLab(t)
	registry, err := jobstep.NewRegistry(taskio.EBPFPlugin(taskio.Config{}))
	require.NoError(t, err)
	try := func() error {
		_, err := taskio.PluginType.Open(t.Context(), registry, "ebpf", nil)
		assert.ErrorIs(t, err, jobstep.ErrDeclined)
		return err
	}
	t.Run("unprivileged", func(t *testing.T) {
		runtime.LockOSThread() // for good, so that the thread ends with the test
		require.NoError(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
		assert.ErrorIs(t, try(), fs.ErrPermission)
	})
	t.Run("lockdown", func(t *testing.T) {
		shell(t, "mount -t securityfs none /sys/kernel/security; echo integrity >/sys/kernel/security/lockdown")
		step, g := newStep(t, "7"), open(t)
		a := attend(t, g, step)
		startWorker(t, step.CgroupDir, "task_0").do(t, "buffered", "/mnt/v3", 1, 10)
		assert.Equal(t, trafficOf(1, 10), gatherNFS(t, g, step.ID, jobstep.WholeStep), "Secure Boot's mode allows the probes")
		require.NoError(t, errors.Join(a.End(t.Context()), g.Close()))

		shell(t, "echo confidentiality >/sys/kernel/security/lockdown")
		err := try()
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "lockdown")
	})
}
