package supervisor_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// serve returns an attach server that listens, and its address.
func (w *world) serve() (*native.Server, string) {
	server, err := native.NewServer(native.ServerConfig{Timeout: patience, Linger: time.Millisecond})
	require.NoError(w, err)
	w.Cleanup(func() { assert.NoError(w, server.Close()) })
	dir, err := os.MkdirTemp("", "viewers") // a socket's path must be short
	require.NoError(w, err)
	w.Cleanup(func() { assert.NoError(w, os.RemoveAll(dir)) })
	_, err = server.Listen("unix:" + dir + "/s")
	require.NoError(w, err)
	return server, "unix:" + dir + "/s"
}

// view copies the step's stdout until the step ends or leave is called.
func (w *world) view(address string) (seen *testbuf.Buffer, leave func()) {
	backend, err := native.NewBackend(native.Config{Addresses: []string{address}, Timeout: patience})
	require.NoError(w, err)
	session, err := attach.Open(w.Context(), backend, stepID, attach.Config{})
	require.NoError(w, err)
	seen, done := new(testbuf.Buffer), make(chan struct{})
	go func() {
		defer close(done)
		_, _ = session.Copy(w.Context(), attach.CopyConfig{Stdout: seen})
	}()
	return seen, func() {
		_ = session.Close()
		<-done
	}
}

// An unruly job must fare the same whether or not it is served to viewers.
type unrulyJob struct {
	script string
	change func(*supervisor.Spec)
	// meanwhile runs beside the job, which waits for it to return.
	meanwhile func(*world, *supervisor.Step)
	want      jobstep.StepState
	// check replaces the comparison of files, statuses and usage, where the kernel chooses those.
	check func(w *world, record supervisor.Record)
}

var unrulyJobs = map[string]unrulyJob{
	"Fails":              {script: "echo out; echo err >&2; exit 3", want: jobstep.StepFailed},
	"PrintsWithoutLines": {script: "head -c 8000000 /dev/zero; exec >&-; echo closed >&2", want: jobstep.StepCompleted},
	"SharesOneFile": {
		script: `i=0; while [ $i -lt 200 ]; do echo "task $JOBSTEP_TASK line $i"; i=$((i+1)); done`,
		change: func(s *supervisor.Spec) { s.Tasks, s.Output = 4, "all.out" }, want: jobstep.StepCompleted,
	},
	"LeavesAChildThatPrints": {
		script: "(sleep 0.2; echo late) & echo early",
		change: func(s *supervisor.Spec) { s.Linger = patience }, want: jobstep.StepCompleted,
	},
	"LeavesADaemon": {script: "sleep 600 & head -c 300000 /dev/zero", want: jobstep.StepCompleted},
	"KillsItsGroup": {script: "head -c 300000 /dev/zero; kill -9 0", want: jobstep.StepFailed},
	"IsKilledJustAfterPrinting": {
		script: "head -c 3000000 /dev/zero; echo >printed; exec sleep 600", want: jobstep.StepCancelled,
		meanwhile: func(w *world, step *supervisor.Step) {
			w.awaitFile("printed", "\n")
			step.Cancel(syscall.SIGKILL, "enough")
		},
	},
	"IsStoppedAndOnlyItContinued": {
		script: "echo before; " + untilGo + "echo after", want: jobstep.StepCompleted,
		meanwhile: func(w *world, step *supervisor.Step) {
			w.awaitFile("0.out", "before")
			require.NoError(w, step.Signal(w.Context(), 0, syscall.SIGSTOP))
			w.proceed()
			w.eventually("its group should run on", func() bool {
				return syscall.Kill(-step.Status().Tasks[0].PID, syscall.SIGCONT) != nil || strings.Contains(w.file("0.out"), "after")
			})
		},
	},
	"MayOpenFewFiles": {
		script: "echo out", want: jobstep.StepCompleted,
		change: func(s *supervisor.Spec) { s.Rlimits = []supervisor.Rlimit{{Name: "nofile", Soft: 12, Hard: 12}} },
	},
	"PassesItsLimitOnFiles": {
		script: "exec head -c 300000 /dev/zero", want: jobstep.StepFailed,
		change: func(s *supervisor.Spec) {
			s.Rlimits = []supervisor.Rlimit{{Name: "fsize", Soft: 100000, Hard: 100000}, {Name: "core"}}
		},
		check: func(w *world, _ supervisor.Record) { assert.Equal(w, 100000, len(w.file("0.out"))) },
	},
}

// These run as another user, with their files on a tmpfs.
var unrulyJobsInCgroups = map[string]unrulyJob{
	"FillsItsMemory": {
		script: "exec dd if=/dev/zero bs=256k count=400", want: jobstep.StepOutOfMemory,
		change: func(s *supervisor.Spec) { s.Limits.Memory = 16 * mib },
		check:  func(w *world, _ supervisor.Record) { assert.InDelta(w, 14*mib, len(w.file("0.out")), 2*mib) },
	},
	"KillsAllThatItCan": {script: "head -c 300000 /dev/zero; kill -9 -1; echo after", want: jobstep.StepCompleted},
	"ForksToItsLimit": {
		script: "echo first; until [ -s 0.out ]; do :; done; for i in 1 2 3 4 5 6 7 8; do sleep 600 & echo $i; done", want: jobstep.StepFailed,
		change: func(s *supervisor.Spec) { s.Limits.Pids = 5 },
	},
	"IsMovedOffItsCPUs": {
		script: untilGo + "echo moved", want: jobstep.StepCompleted,
		change: func(s *supervisor.Spec) { s.CPUs, s.Limits.CPUs = []int{0}, []int{0} },
		meanwhile: func(w *world, step *supervisor.Step) {
			require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{CPUs: []int{runtime.NumCPU() - 1}}))
			w.proceed()
		},
	},
	"UsesControllersBelowItsCgroup": {
		script: `echo first; until [ -s 0.out ]; do :; done; [ -e /sys/fs/cgroup/cgroup.controllers ] || exit 0
			cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup) && mkdir own && echo $$ >own/cgroup.procs && echo +memory >cgroup.subtree_control`,
		want: jobstep.StepCompleted,
	},
}

// fate is what must not depend on viewers.
type fate struct {
	Cause      string
	Statuses   []int
	Leftovers  int
	Incomplete []string
	Files      map[string][]string
}

func (job unrulyJob) run(w *world, isServed bool) (fate, supervisor.Record) {
	w.dir = w.TempDir()
	spec := w.script("until [ -e begin ]; do sleep 0.05; done; " + job.script)
	spec.Error = "%t.err"
	if w.accounting == onKernel {
		require.NoError(w, errors.Join(os.Chmod(filepath.Dir(w.dir), 0o755), unix.Mount("", w.dir, "tmpfs", 0, "")))
		defer unix.Unmount(w.dir, unix.MNT_DETACH) //nolint:errcheck // removing the directory would fail
		spec.User = &jobstep.User{UID: otherUser, GID: otherUser}
	}
	if job.change != nil {
		job.change(&spec)
	}
	server, address := w.serve()
	if isServed {
		spec.With = []jobstep.Attendant{server}
	}
	step := w.start(spec)
	if isServed {
		_, leave := w.view(address)
		defer leave()
	}
	require.NoError(w, os.WriteFile(w.dir+"/begin", nil, 0o644))
	if job.meanwhile != nil {
		job.meanwhile(w, step)
	}
	record := w.wait(step)
	assert.Equal(w, job.want, record.State, "served: %t, cause: %s", isServed, record.Cause)
	if job.check != nil {
		job.check(w, record)
	}
	files := map[string][]string{}
	entries, err := os.ReadDir(w.dir)
	require.NoError(w, err)
	for _, entry := range entries {
		lines := slices.Sorted(strings.Lines(w.file(entry.Name())))
		for i, line := range lines {
			lines[i] = fmt.Sprintf("%.60q of %d", line, len(line))
		}
		files[entry.Name()] = lines
	}
	return fate{record.Cause, statuses(record), record.LeftoversKilled, record.Incomplete, files}, record
}

func (job unrulyJob) compare(w *world) {
	w.open()
	alone, aloneRecord := job.run(w, false)
	served, servedRecord := job.run(w, true)
	if job.check != nil {
		return
	}
	assert.Equal(w, alone, served)
	if w.accounting == onKernel { // which charges a few pages at once to each CPU
		peakOf := func(r supervisor.Record) uint64 { return value(w.T, r.Tasks[0].Usage, cgroupacct.MemoryPeak) }
		assert.InDelta(w, peakOf(aloneRecord), peakOf(servedRecord), 2*mib)
	}
}

func suiteOf(jobs map[string]unrulyJob) map[string]func(*world) {
	suite := map[string]func(*world){}
	for name, job := range jobs {
		suite[name] = job.compare
	}
	return suite
}

func TestViewersChangeNothing(t *testing.T) {
	t.Parallel()
	runEach(t, suiteOf(unrulyJobs), onProc, withState)
	runEach(t, suiteOf(unrulyJobs), onProc, inProcess)
}

func TestKernelViewersChangeNothing(t *testing.T) {
	needKernelLab(t)
	for _, keeping := range []keeping{withState, inProcess} {
		runEach(t, suiteOf(unrulyJobs), onKernel, keeping)
		runEach(t, suiteOf(unrulyJobsInCgroups), onKernel, keeping)
	}
}

// The guests' kernels have no format for quotas. The blocks that are reserved for root
// are guarded by the same capability.
func TestKernelRelayedOutputHasNoPrivilege(t *testing.T) {
	w := kernelWorld(t)
	output, err := exec.Command("sh", "-c", "modprobe brd; mke2fs -m 50 /dev/ram0 4096").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, errors.Join(unix.Mount("/dev/ram0", w.dir, "ext4", 0, ""), os.Chmod(filepath.Dir(w.dir), 0o755), os.Chmod(w.dir, 0o777)))
	defer unix.Unmount(w.dir, unix.MNT_DETACH) //nolint:errcheck // removing the directory would fail
	w.open()
	spec := w.script("head -c 3000000 /dev/zero")
	spec.User, spec.Terminal = &jobstep.User{UID: otherUser, GID: otherUser}, true
	record := w.run(spec)
	assert.Equal(t, jobstep.StepFailed, record.State)
	assert.Contains(t, record.Cause, "no space left")
	assert.InDelta(t, 2*mib, len(w.file("0.out")), mib/4)
}

// It is not parallel, since it measures the process's heap.
func TestManagerHoldsOutputOnlyForViewers(t *testing.T) {
	node, err := cgroupacct.OpenLinux(cgroupacct.Config{})
	require.NoError(t, err)
	w := &world{T: t, dir: t.TempDir(), node: node}
	w.sup, err = supervisor.Open(t.Context(), supervisor.Config{Node: node})
	require.NoError(t, err)
	defer w.checkClean()
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	server, address := w.serve()
	spec := w.script(`for round in 1 2; do head -c 20000000 /dev/zero; printf "\nround $round\n"; echo >$round; until [ -e go$round ]; do sleep 0.05; done; done; echo last`)
	spec.With, spec.Output = []jobstep.Attendant{server}, os.DevNull
	before := heap()
	step := w.start(spec)
	for _, round := range []string{"1", "2"} {
		w.awaitFile(round, "\n")
		w.eventually("the manager should hold no output", func() bool { return heap() < before+3*mib })
		seen, leave := w.view(address)
		seen.Await(t, "round "+round)
		if round == "1" {
			leave()
		}
		require.NoError(t, os.WriteFile(w.dir+"/go"+round, nil, 0o644))
		if round == "2" {
			seen.Await(t, "round 2\nlast\n")
			leave()
		}
	}
	assert.Equal(t, jobstep.StepCompleted, w.wait(step).State)
}

func TestLateViewerGetsWhatWasOnItsWayWhenATaskExited(t *testing.T) {
	w := newWorld(t, onProc, withState)
	slow, stdout, err := os.Pipe()
	require.NoError(t, err)
	defer slow.Close()
	server, address := w.serve()
	// The first part makes the server turn the output off, and the second blocks the relay.
	const first, second = 1000000, 80000
	spec := w.script(fmt.Sprintf("head -c %d /dev/zero; %s head -c %d /dev/zero; sleep 0.2; echo last", first, untilGo, second))
	spec.Output, spec.Stdout, spec.With = "", stdout, []jobstep.Attendant{server}
	w.open()
	step := w.start(spec)
	require.NoError(t, stdout.Close())
	_, err = io.CopyN(io.Discard, slow, first)
	require.NoError(t, err)
	w.proceed()
	w.eventually("the task's end", func() bool { return step.Status().Tasks[0].Ended })

	seen, leave := w.view(address)
	defer leave()
	_, err = io.Copy(io.Discard, slow)
	require.NoError(t, err)
	assert.Equal(t, jobstep.StepCompleted, w.wait(step).State)
	seen.Await(t, "last\n")
}

func TestOutputThatIsWantedAgainIsRepeated(t *testing.T) {
	w := newWorld(t, onFake, withState)
	observer := new(witness)
	w.cfg.With = []jobstep.Attendant{observer}
	w.open()
	step := w.start(w.script("echo first; " + untilGo + "echo second; until [ -e end ]; do sleep 0.05; done"))
	w.eventually("the first line should come", func() bool { return observer.heard(0, jobstep.Stdout) == "first\n" })
	output := observer.step.Control.(jobstep.OutputSwitch)
	<-output.WantOutput(false)
	w.proceed()
	w.awaitFile("0.out", "second")
	assert.Equal(t, "first\n", observer.heard(0, jobstep.Stdout))

	<-output.WantOutput(true)
	assert.Contains(t, observer.heard(0, jobstep.Stdout), "first\nfirst\n")
	require.NoError(t, os.WriteFile(w.dir+"/end", nil, 0o644))
	w.wait(step)
	assert.Equal(t, "first\nfirst\nsecond\n", observer.heard(0, jobstep.Stdout))
	assert.Equal(t, 1, strings.Count(observer.history(), "start 0"))
	<-output.WantOutput(false)
}
