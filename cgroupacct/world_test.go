package cgroupacct_test

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

const (
	mib     = 1 << 20
	patient = 2 * time.Minute // for what must happen, on a slow machine
)

var stepID = jobstep.MustStepID("7.0")

func TestMain(m *testing.M) {
	workload.Main()
	probeMain()
	goleak.VerifyTestMain(m)
}

// world is where a test runs: on a fake tree, or on the kernel lab's own.
type world struct {
	*testing.T
	layout cgrouptest.Layout
	fake   *cgrouptest.Tree // nil on the kernel
	cfg    cgroupacct.Config
	sys    cgroupfs.System
	before []string
}

var layouts = []cgrouptest.Layout{cgrouptest.V1, cgrouptest.V2, cgrouptest.Hybrid}

func onFakes(t *testing.T, test func(*world)) {
	t.Parallel()
	for _, layout := range layouts {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			test(fakeWorld(t, cgrouptest.Config{Layout: layout}))
		})
	}
}

func fakeWorld(t *testing.T, cfg cgrouptest.Config) *world {
	tree := cgrouptest.New(t, cfg)
	return newWorld(t, cfg.Layout, tree, tree.Config())
}

func kernelWorld(t *testing.T) *world {
	layout := os.Getenv("KERNEL_LAB")
	if layout == "" {
		t.Skip("needs internal/lab/kernel-test")
	}
	return newWorld(t, cgrouptest.Layout(layout), nil, cgroupacct.Config{})
}

// newWorld has every test check, as its last act, that no cgroup is left.
func newWorld(t *testing.T, layout cgrouptest.Layout, fake *cgrouptest.Tree, cfg cgroupacct.Config) *world {
	sys, err := cgroupfs.SystemOf(cfg.FS)
	require.NoError(t, err)
	w := &world{T: t, layout: layout, fake: fake, cfg: cfg, sys: sys}
	w.before = w.cgroups()
	t.Cleanup(func() { assert.Empty(t, w.newCgroups(), "cgroups left behind") })
	return w
}

func (w *world) mounts() cgroupfs.Mounts {
	mounts, err := cgroupfs.ReadMounts(w.sys)
	require.NoError(w, err)
	return mounts
}

func (w *world) memoryTree() *cgroupfs.Hierarchy {
	if w.layout == cgrouptest.V2 {
		return w.mounts().V2(w.sys)
	}
	return w.mounts().V1(w.sys, "memory")
}

func (w *world) cgroups() []string { return testbed.AllCgroups(w, w.sys, w.mounts()) }

func (w *world) newCgroups() []string {
	return slices.DeleteFunc(w.cgroups(), func(dir string) bool { return slices.Contains(w.before, dir) })
}

// find returns the new cgroups whose paths end in suffix, the memory one first.
func (w *world) find(suffix string) []string {
	dirs := slices.DeleteFunc(w.newCgroups(), func(dir string) bool { return !strings.HasSuffix(dir, "/"+suffix) })
	if i := slices.IndexFunc(dirs, func(dir string) bool { return strings.HasPrefix(dir, w.memoryTree().Mount+"/") }); i > 0 {
		dirs[0], dirs[i] = dirs[i], dirs[0]
	}
	return dirs
}

func (w *world) read(path ...string) string {
	data, err := w.sys.ReadFile(filepath.Join(path...))
	require.NoError(w, err)
	return strings.TrimSpace(string(data))
}

// pretend tells a fake tree what the kernel sees for itself.
func (w *world) pretend(set func(*cgrouptest.Tree)) {
	if w.fake != nil {
		set(w.fake)
	}
}

func (w *world) open() *cgroupacct.Node {
	node, err := cgroupacct.Open(w.cfg)
	require.NoError(w, err)
	return closing(w.T, node)
}

// closing removes a node's steps and closes it when the test ends.
func closing(t *testing.T, node *cgroupacct.Node) *cgroupacct.Node {
	t.Cleanup(func() {
		// The deadline wins over a KillTimeout that a test has made tiny.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 5*time.Minute)
		defer cancel()
		for _, step := range node.Steps() {
			assert.NoError(t, step.Remove(ctx))
		}
		assert.NoError(t, node.Close())
	})
	return node
}

func create(t *testing.T, node *cgroupacct.Node, id jobstep.StepID, cfg cgroupacct.StepConfig) *cgroupacct.Step {
	t.Helper()
	step, err := node.Create(t.Context(), id, cfg)
	require.NoError(t, err)
	return step
}

// task is a started command, with its stdin and the lines of its stdout.
type task struct {
	*exec.Cmd
	t     *testing.T
	stdin io.WriteCloser
	lines *bufio.Scanner
}

// launchTask starts cmd through start, and reaps it when the test ends.
func launchTask(t *testing.T, cmd *exec.Cmd, start func(*exec.Cmd) error) *task {
	t.Helper()
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, stdout, err := os.Pipe()
	require.NoError(t, err)
	defer stdout.Close()
	cmd.Stdout, cmd.Stderr = stdout, stdout
	require.NoError(t, start(cmd))
	require.NoError(t, output.SetReadDeadline(time.Now().Add(patient)))
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		_ = output.Close()
	})
	return &task{cmd, t, stdin, bufio.NewScanner(output)}
}

func start(t *testing.T, step *cgroupacct.Step, number int, cmd *exec.Cmd) *task {
	t.Helper()
	return launchTask(t, cmd, func(cmd *exec.Cmd) error { return step.Start(t.Context(), number, cmd) })
}

// run starts a task that does the actions and then waits for its stdin to end.
func run(t *testing.T, step *cgroupacct.Step, number int, actions ...string) *task {
	t.Helper()
	task := start(t, step, number, workload.Command(append(actions, "print=ready", "input")...))
	require.Equal(t, "ready", task.line())
	return task
}

func (k *task) line() string {
	k.t.Helper()
	require.True(k.t, k.lines.Scan(), "no more output: %v", k.lines.Err())
	return k.lines.Text()
}

// outputEnds proves that no descendant is alive: each would hold the pipe.
func (k *task) outputEnds() {
	k.t.Helper()
	for k.lines.Scan() {
		k.t.Log(k.lines.Text())
	}
	require.NoError(k.t, k.lines.Err())
}

func wait(t *testing.T, step *cgroupacct.Step, number int, task *task) int {
	t.Helper()
	_ = task.stdin.Close()
	status, err := step.Wait(number, task.Cmd)
	require.NoError(t, err)
	return status
}

func sample(t *testing.T, step *cgroupacct.Step, task int) jobstep.Usage {
	t.Helper()
	var usage jobstep.Usage
	require.NoError(t, step.Sample(task, &usage))
	return usage
}

func finish(t *testing.T, step *cgroupacct.Step) cgroupacct.Report {
	t.Helper()
	report, err := step.Finish(t.Context())
	require.NoError(t, err)
	return report
}

func value(t *testing.T, usage jobstep.Usage, m jobstep.Metric) uint64 {
	t.Helper()
	value, ok := usage.Get(m)
	require.True(t, ok, "%s is missing from %s", m.Name, usage)
	return value
}

func between(t *testing.T, usage jobstep.Usage, m jobstep.Metric, least, most uint64) {
	t.Helper()
	got := value(t, usage, m)
	assert.True(t, least <= got && got <= most, "%s is %d, not from %d to %d", m.Name, got, least, most)
}
