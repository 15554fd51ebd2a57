package taskio_test

import (
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

// A countedJob is a step with a worker as its first task.
type countedJob struct {
	*worker
	step       jobstep.AttendedStep
	gatherer   *taskio.Gatherer
	attendance jobstep.Attendance
}

func startJob(t *testing.T, g *taskio.Gatherer, id string) *countedJob {
	j := &countedJob{step: newStep(t, id), gatherer: g}
	j.attendance = attend(t, g, j.step)
	j.worker = startWorker(t, j.step.CgroupDir, "task_0")
	t.Cleanup(func() { assert.NoError(t, j.attendance.End(t.Context())) })
	return j
}

func (j *countedJob) usage(t *testing.T) (usage jobstep.Usage) {
	require.NoError(t, j.gatherer.Gather(t.Context(), jobstep.Target{Step: j.step.ID, Task: 0}, &usage))
	return usage
}

func (j *countedJob) waited(t *testing.T) time.Duration {
	return time.Duration(valueIn(t, j.usage(t), taskio.WaitOf("nfs")))
}

// The parts share one gatherer, since placing the probes takes long in a guest.
func TestKernelMetadataMappingsAndWaits(t *testing.T) {
	needLab(t)
	g := open(t)
	t.Run("metadata", func(t *testing.T) { testMetadata(t, g) })
	t.Run("mmap", func(t *testing.T) { testMmap(t, g) })
	t.Run("waits", func(t *testing.T) { testWaits(t, g) })
}

func testMetadata(t *testing.T, g *taskio.Gatherer) {
	first, second := startJob(t, g, "11"), startJob(t, g, "12")
	outsider := startWorker(t, memoryHierarchy(), "outsider")
	for i, dir := range []string{"/mnt/v3", "/mnt/v4"} {
		outsider.begin(t, "metadata", dir, 1, 2)
		first.begin(t, "metadata", dir, 2, 2)
		second.begin(t, "metadata", dir, 1, 3)
		outsider.await(t)
		first.await(t)
		second.await(t)
		first.do(t, "metadata", "/tmp", 1, 1)
		assert.Equal(t, metadataOf(2, 2*(i+1)), metadataIn(t, first.usage(t), "nfs"), dir)
		assert.Equal(t, metadataOf(1, 3*(i+1)), metadataIn(t, second.usage(t), "nfs"), dir)
	}
	split, err := g.FileSystems(jobstep.Target{Step: second.step.ID, Task: 0})
	require.NoError(t, err)
	require.Len(t, split, 2)
	for _, f := range split {
		assert.Equal(t, metadataOf(1, 3), f.Metadata, f.Source)
	}
	assert.Empty(t, summarize(t, first.attendance).Incomplete)
}

func testMmap(t *testing.T, g *taskio.Gatherer) {
	for id, dir := range map[string]string{"13": "/mnt/v3", "14": "/mnt/v4"} {
		job := startJob(t, g, id)
		job.do(t, "map-data", "/tmp", 1, 4096)
		job.do(t, "map-library", dir, 1, 4096)
		shell(t, "cp /bin/busybox /export/true; echo $$ >"+job.step.CgroupDir+"/task_0/cgroup.procs; "+dir+"/true")
		assert.Empty(t, summarize(t, job.attendance).Incomplete, "loading code is no gap")

		job.do(t, "map-data", dir, 1, 4096)
		summary, gaps := summarize(t, job.attendance), taskio.MetricsOf("nfs").Gaps
		assert.Equal(t, []string{"taskio"}, summary.Incomplete)
		assert.EqualValues(t, 1, valueIn(t, summary.Tasks[0].Usage, gaps))
		assert.Zero(t, valueIn(t, summary.Tasks[1].Usage, gaps), "the other task has mapped nothing")
	}
}

// testWaits holds the server up under jobs that each make one call, beside an
// idle job and an outsider.
func testWaits(t *testing.T, g *taskio.Gatherer) {
	// On a slow host the kernel would write a held page back first, and leave fsync nothing to wait for.
	shell(t, "echo 0 >/proc/sys/vm/dirty_writeback_centisecs")
	type waiter struct {
		*countedJob
		name, call, dir string
		before          time.Duration
	}
	var waiters []waiter
	for version, dir := range map[string]string{"3": "/mnt/v3", "4": "/mnt/v4"} {
		for _, c := range [][2]string{
			{"hold-direct", "aio-read"}, {"hold-direct", "read"}, {"hold", "fsync"}, {"hold", "close"},
			{"hold-sync", "write"}, // which calls fsync within
			{"hold-sync", "stat"}, {"hold-sync", "create"},
		} {
			job := startJob(t, g, c[1]+version)
			job.do(t, c[0], dir, 1, 1)
			waiters = append(waiters, waiter{job, job.step.ID.Job(), c[1], dir, job.waited(t)})
		}
	}
	idle, outsider := startJob(t, g, "idle"), startWorker(t, memoryHierarchy(), "outsider")
	outsider.do(t, "hold", "/mnt/v3", 1, 1)

	// The loopback is what the server answers through, and TCP sends again what it drops.
	began := time.Now()
	shell(t, "ip link set lo down")
	outsider.begin(t, "fsync", "-", 1, 1)
	for _, w := range waiters {
		w.begin(t, w.call, w.dir, 1, 1)
	}
	const delay = 2 * time.Second
	for _, w := range waiters {
		if w.call == "aio-read" {
			continue // a request shows only when it completes
		}
		assert.Eventually(t, func() bool { return w.waited(t)-w.before >= delay }, 30*time.Second, 100*time.Millisecond,
			"%s: the wait shows while it lasts", w.name)
	}
	shell(t, "ip link set lo up")
	outsider.await(t)
	for _, w := range waiters {
		w.await(t)
	}
	elapsed := time.Since(began)
	for _, w := range waiters {
		// A new manager has only what the kernel has added up.
		w.step.Recovered = true
		w.attendance = attend(t, g, w.step)
		waited := w.waited(t) - w.before
		t.Logf("%s waited %v of %v", w.name, waited, elapsed)
		assert.GreaterOrEqual(t, waited, delay, w.name)
		assert.LessOrEqual(t, waited, elapsed, w.name)
	}
	assert.Zero(t, idle.waited(t))
}

func TestKernelTakesOverFromAnEarlierRelease(t *testing.T) {
	needLab(t)
	earlier, err := exec.LookPath("taskio-ff27c3f.test")
	if err != nil {
		t.Skip("needs kernel-lab --add with that release's tests")
	}
	step := newStep(t, "15")
	manager := startCommand(t, exec.Command(earlier, managerArgument, step.CgroupDir))
	manager.await(t)
	w := startWorker(t, step.CgroupDir, "task_0")
	w.do(t, "buffered", "/mnt/v3", 1, 4096)
	require.NoError(t, manager.cmd.Process.Kill())
	manager.stop()

	step.Recovered = true
	g := open(t)
	a := attend(t, g, step)
	w.do(t, "aio-direct", "/mnt/v4", 2, 4096)
	summary := summarize(t, a)
	assert.Equal(t, trafficOf(3, 4096), countersIn(t, summary.Tasks[0].Usage, "nfs"))
	assert.Empty(t, summary.Incomplete)
	assert.NotRegexp(t, "opens|wait", summary.Usage.String(), "what was not counted is not zero")

	w.stop()
	require.NoError(t, errors.Join(a.End(t.Context()), g.Close(), os.Remove(step.CgroupDir+"/task_0")))
	requireNothingLeft(t)
}
