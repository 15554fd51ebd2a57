package supervisor_test

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	mib = 1 << 20
	// patience bounds every wait for something that should come at once.
	patience = 2 * time.Minute
)

var stepID = jobstep.MustStepID("7.0")

func TestMain(m *testing.M) {
	supervisor.KeepIfAsked()
	workload.Main()
	runManagerIfAsked()
	runStartRoleIfAsked()
	os.Exit(m.Run())
}

type accounting string

const (
	onProc   accounting = "proc"
	onFake   accounting = "fake"
	onKernel accounting = "kernel"
	onOwn    accounting = "a user's driver"
)

type keeping string

const (
	withState    keeping = "with a state directory"
	withoutState keeping = "without a state directory"
	inProcess    keeping = "without a keeper process"
)

// ownDriver stands for a user's. It has only what the exported interfaces need.
type ownDriver struct{ *cgroupacct.Node }

type ownGroup struct{ *cgroupacct.Step }

func ownNode() (*cgroupacct.Node, error) {
	inner, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	return cgroupacct.NewNode(ownDriver{inner}, cgroupacct.Config{}), err
}

func (ownDriver) Name() string { return "own" }
func (ownGroup) Close() error  { return nil }

func (d ownDriver) Create(ctx context.Context, id jobstep.StepID, cfg cgroupacct.StepConfig) (cgroupacct.Group, error) {
	step, err := d.Node.Create(ctx, id, cfg)
	return ownGroup{step}, err
}

// world is a node on which one manager after another runs.
type world struct {
	*testing.T
	accounting accounting
	fake       *cgrouptest.Tree
	dir        string       // for the tasks' files
	conf       jobstep.Conf // for the gatherer on /proc
	inProcess  bool         // as in a program that does not call KeepIfAsked
	cfg        supervisor.Config
	node       *cgroupacct.Node
	sup        *supervisor.Supervisor

	mu      sync.Mutex
	records []supervisor.Record
}

func inKernelLab() bool { return os.Getenv("KERNEL_LAB") != "" }

func newWorld(t *testing.T, on accounting, keeping keeping) *world {
	w := &world{T: t, accounting: on, inProcess: keeping == inProcess, dir: t.TempDir()}
	if on == onFake {
		w.fake = cgrouptest.New(t, cgrouptest.Config{Layout: cgrouptest.Hybrid})
	}
	if on != onKernel {
		t.Parallel()
	}
	if keeping == withState {
		w.cfg.StateDir = filepath.Join(t.TempDir(), "state")
	}
	w.cfg.Host = "n1"
	w.cfg.Store = func(_ context.Context, record supervisor.Record) error {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.records = append(w.records, record)
		return nil
	}
	t.Cleanup(w.checkClean)
	return w
}

// open starts a manager with the present configuration.
func (w *world) open() *supervisor.Supervisor {
	var err error
	switch w.accounting {
	case onProc:
		registry, _ := jobstep.NewRegistry(cgroupacct.LinuxPlugin(cgroupacct.Config{}))
		w.node, err = cgroupacct.PluginType.Open(w.Context(), registry, "linux", &w.conf)
	case onFake:
		w.node, err = cgroupacct.Open(w.fake.Config())
	case onOwn:
		w.node, err = ownNode()
	case onKernel:
		w.node, err = cgroupacct.Open(cgroupacct.Config{})
	}
	require.NoError(w, err)
	w.cfg.Node = w.node
	w.sup, err = supervisor.Open(w.Context(), w.cfg)
	require.NoError(w, err)
	if w.inProcess {
		w.sup.KeepInProcess()
	}
	return w.sup
}

// crash ends the manager as near to SIGKILL as one process can. The kernel tests
// also kill real ones.
func (w *world) crash() {
	if w.fake != nil {
		w.fake.Crash()
	}
	w.sup.Abandon()
	if w.fake == nil {
		require.NoError(w, w.node.Close())
	}
}

// takeOver returns the one step that a new manager finds.
func (w *world) takeOver() *supervisor.Step {
	w.Helper()
	steps, err := w.open().Recover(w.Context())
	require.NoError(w, err)
	require.Len(w, steps, 1)
	return steps[0]
}

func (w *world) checkClean() {
	if w.sup != nil {
		assert.NoError(w, w.sup.Close())
		assert.NoError(w, w.node.Close())
	}
	if w.cfg.StateDir != "" {
		left, _ := os.ReadDir(w.cfg.StateDir)
		assert.Empty(w, left)
		assert.Empty(w, w.keepers())
	}
	switch w.accounting {
	case onFake:
		assert.Empty(w, w.fake.Cgroups())
	case onKernel:
		assert.Empty(w, ourCgroups(w.T))
	}
}

// keepers finds them by the state directory that they hold open.
func (w *world) keepers() (pids []int) {
	links, _ := filepath.Glob("/proc/[0-9]*/fd/[3-9]")
	for _, link := range links {
		var pid int
		_, _ = fmt.Sscanf(link, "/proc/%d/", &pid)
		target, _ := os.Readlink(link)
		if !strings.HasPrefix(target, w.cfg.StateDir+"/") {
			continue
		}
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); string(name) == "step-keeper\n" && !slices.Contains(pids, pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func ourCgroups(t *testing.T) (dirs []string) {
	require.NoError(t, filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && strings.Contains(path, "jobstep") {
			dirs = append(dirs, path)
		}
		return err
	}))
	return dirs
}

func (w *world) stored() []supervisor.Record {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.records
}

// script returns a step whose tasks run a shell script in the world's directory.
func (w *world) script(text string) supervisor.Spec {
	return supervisor.Spec{
		ID: stepID, User: supervisor.CurrentUser(), Command: []string{"sh", "-c", text},
		Dir: w.dir, Output: "%t.out", Linger: 100 * time.Millisecond, Env: []string{"PATH=" + os.Getenv("PATH")},
	}
}

// untilGo is a piece of script that waits for the test to call proceed.
const untilGo = "until [ -e go ]; do sleep 0.05; done; "

func (w *world) proceed() { require.NoError(w, os.WriteFile(filepath.Join(w.dir, "go"), nil, 0o644)) }

func (w *world) start(spec supervisor.Spec) *supervisor.Step {
	w.Helper()
	step, err := w.sup.Start(w.Context(), spec)
	require.NoError(w, err)
	return step
}

func (w *world) wait(step *supervisor.Step) supervisor.Record {
	w.Helper()
	ctx, cancel := context.WithTimeout(w.Context(), patience)
	defer cancel()
	record, err := step.Wait(ctx)
	require.NoError(w, err)
	return record
}

func (w *world) run(spec supervisor.Spec) supervisor.Record {
	w.Helper()
	return w.wait(w.start(spec))
}

func (w *world) file(name string) string {
	data, _ := os.ReadFile(filepath.Join(w.dir, name))
	return string(data)
}

func (w *world) eventually(what string, holds func() bool) {
	w.Helper()
	require.Eventually(w, holds, patience, 5*time.Millisecond, what)
}

func (w *world) awaitFile(name, want string) {
	w.Helper()
	w.eventually(name+" should have "+want, func() bool { return strings.Contains(w.file(name), want) })
}

func (w *world) pidIn(name string) (pid int) {
	w.Helper()
	w.awaitFile(name, "\n")
	_, err := fmt.Sscan(w.file(name), &pid)
	require.NoError(w, err)
	return pid
}

func isRunning(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func statuses(record supervisor.Record) (all []int) {
	for _, task := range record.Tasks {
		all = append(all, task.Status)
	}
	return all
}

func value(t *testing.T, usage jobstep.Usage, m jobstep.Metric) uint64 {
	t.Helper()
	value, ok := usage.Get(m)
	require.True(t, ok, "%s is missing from %s", m.Name, usage)
	return value
}

// witness is an attendant with every optional interface, which notes all that it is told.
type witness struct {
	attendErr error

	mu     sync.Mutex
	step   jobstep.AttendedStep
	events []string
	output map[string][]byte
	missed bool
	block  chan struct{} // unless nil, Output waits for it
}

var witnessed = jobstep.Metric{Name: "witnessed", Unit: jobstep.Count, Kind: jobstep.Counter, Scope: jobstep.StepScope}

func (a *witness) note(format string, args ...any) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.events = append(a.events, fmt.Sprintf(format, args...))
}

func (a *witness) history() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return strings.Join(a.events, ", ")
}

func (a *witness) heard(task int, stream jobstep.OutputStream) string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return string(a.output[fmt.Sprint(task, stream)])
}

func (a *witness) Name() string { return "witness" }

func (a *witness) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	a.step, a.output = step, map[string][]byte{}
	a.note("attend")
	return a, a.attendErr
}

func (a *witness) Output(ctx context.Context, task int, stream jobstep.OutputStream, offset uint64, data []byte) {
	if a.block != nil {
		select {
		case <-a.block:
		case <-ctx.Done():
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	key := fmt.Sprint(task, stream)
	a.missed = a.missed || offset != uint64(len(a.output[key]))
	a.output[key] = append(a.output[key], data...)
}

func (a *witness) TaskStarted(task jobstep.TaskStart) { a.note("start %d", task.Task) }

func (a *witness) TaskExited(exit jobstep.TaskExit) {
	switch {
	case !exit.Known:
		a.note("exit %d unknown", exit.Task)
	case exit.OutOfMemory:
		a.note("exit %d out of memory", exit.Task)
	default:
		a.note("exit %d with %d after %d bytes", exit.Task, exit.Status.ExitStatus(), len(a.heard(exit.Task, jobstep.Stdout)))
	}
}

func (a *witness) Running()               { a.note("running") }
func (a *witness) Suspended()             { a.note("suspended") }
func (a *witness) Resumed()               { a.note("resumed") }
func (a *witness) Detach()                { a.note("detach") }
func (a *witness) State() ([]byte, error) { return []byte("kept \xff"), nil }

func (a *witness) Summarize(context.Context) (summary jobstep.Summary, _ error) {
	a.note("summarize")
	summary.Usage.Set(witnessed, 5)
	return summary, nil
}

func (a *witness) End(context.Context) error {
	a.note("end")
	return nil
}
