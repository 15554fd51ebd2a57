package taskio_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

func valueIn(t testing.TB, usage jobstep.Usage, m jobstep.Metric) uint64 {
	t.Helper()
	value, ok := usage.Get(m)
	require.True(t, ok, "%s is not in {%v}", m.Name, usage)
	return value
}

func countersIn(t testing.TB, usage jobstep.Usage, fsType string) fsacct.Counters {
	t.Helper()
	m := taskio.MetricsOf(fsType)
	return fsacct.Counters{
		Reads: valueIn(t, usage, m.Reads), ReadBytes: valueIn(t, usage, m.ReadBytes),
		Writes: valueIn(t, usage, m.Writes), WriteBytes: valueIn(t, usage, m.WriteBytes),
	}
}

func metadataIn(t testing.TB, usage jobstep.Usage, fsType string) fsacct.Metadata {
	t.Helper()
	m := taskio.MetricsOf(fsType)
	return fsacct.Metadata{
		Opens: valueIn(t, usage, m.Opens), Stats: valueIn(t, usage, m.Stats),
		Removes: valueIn(t, usage, m.Removes), NameChanges: valueIn(t, usage, m.NameChanges),
	}
}

func attend(t testing.TB, g *taskio.Gatherer, step jobstep.AttendedStep) jobstep.Attendance {
	t.Helper()
	a, err := g.Attend(t.Context(), step)
	require.NoError(t, err)
	return a
}

func summarize(t testing.TB, a jobstep.Attendance) jobstep.Summary {
	t.Helper()
	summary, err := a.(jobstep.Summarizer).Summarize(t.Context())
	require.NoError(t, err)
	return summary
}

func gatherNFS(t testing.TB, g *taskio.Gatherer, step jobstep.StepID, task int) fsacct.Counters {
	t.Helper()
	var usage jobstep.Usage
	require.NoError(t, g.Gather(t.Context(), jobstep.Target{Step: step, Task: task}, &usage))
	return countersIn(t, usage, "nfs")
}

func needLab(t testing.TB) {
	if os.Getenv("KERNEL_LAB_NFS") == "" {
		t.Skip("needs kernel-lab --nfs")
	}
}

func open(t testing.TB) *taskio.Gatherer {
	t.Helper()
	g, err := taskio.Open(t.Context(), taskio.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g
}

func memoryHierarchy() string {
	if os.Getenv("KERNEL_LAB") == "v2" {
		return "/sys/fs/cgroup"
	}
	return "/sys/fs/cgroup/memory"
}

// newStep makes the cgroup of a step with two tasks, but not theirs.
func newStep(t testing.TB, job string) jobstep.AttendedStep {
	dir := filepath.Join(memoryHierarchy(), "lab", "job_"+job, "step_0")
	require.NoError(t, os.MkdirAll(dir, 0o755))
	return jobstep.AttendedStep{ID: jobstep.MustStepID(job + ".0"), Tasks: []int{0, 12}, CgroupDir: dir}
}

// worker is a process that does I/O when it is told to.
type worker struct {
	cmd     *exec.Cmd
	orders  io.WriteCloser
	answers *bufio.Scanner
}

func startCommand(t testing.TB, cmd *exec.Cmd) *worker {
	cmd.Stderr = os.Stderr
	orders, err := cmd.StdinPipe()
	require.NoError(t, err)
	answers, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	w := &worker{cmd, orders, bufio.NewScanner(answers)}
	t.Cleanup(w.stop)
	return w
}

func startWorker(t testing.TB, cgroup ...string) *worker {
	w := startCommand(t, exec.Command(os.Args[0], workerArgument))
	dir := filepath.Join(cgroup...)
	require.NoError(t, os.MkdirAll(dir, 0o755))
	require.NoError(t, moveToCgroup(dir, w.cmd.Process.Pid))
	return w
}

func (w *worker) begin(t testing.TB, kind, dir string, threads, size int) {
	_, err := fmt.Fprintln(w.orders, kind, dir, threads, size)
	require.NoError(t, err)
}

func (w *worker) await(t testing.TB) { require.True(t, w.answers.Scan(), "the worker has failed") }

func (w *worker) do(t testing.TB, kind, dir string, threads, size int) {
	w.begin(t, kind, dir, threads, size)
	w.await(t)
}

func (w *worker) stop() {
	_ = w.orders.Close()
	_ = w.cmd.Wait() // a failure has shown as a missing answer
}

func requireNothingLeft(t testing.TB) {
	t.Helper()
	require.NoDirExists(t, "/sys/fs/bpf/jobstep_taskio")
	events, err := os.ReadFile("/sys/kernel/tracing/kprobe_events")
	require.NoError(t, err)
	require.Empty(t, string(events))
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		_, err := ebpf.ProgramGetNextID(0)
		assert.ErrorIs(t, err, os.ErrNotExist, "a program is loaded")
		_, err = ebpf.MapGetNextID(0)
		assert.ErrorIs(t, err, os.ErrNotExist, "a map is loaded")
	}, time.Minute, 20*time.Millisecond)
}

func shell(t testing.TB, script string) {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s: %s", script, out)
}
