package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// runSuite holds wherever the keeper runs, on every kind of accounting.
var runSuite = map[string]func(*world){
	"Record": func(w *world) {
		w.open()
		spec := w.script(`echo $JOBSTEP_ID $JOBSTEP_TASK/$JOBSTEP_TASKS $A $HOME; echo oops >&2; exit 137`)
		spec.Tasks, spec.FirstTask, spec.Output, spec.Note = 3, 10, "%j.%s.%t%%\xff", []byte("mine")
		require.NoError(w, os.Mkdir(w.dir+"/sub", 0o755))
		spec.Each = func(task int) supervisor.Task {
			return map[int]supervisor.Task{
				10: {Command: []string{"true"}},
				11: {Env: []string{"A=\xfe"}},
				12: {Command: []string{"sh", "-c", "pwd; kill -KILL $$"}, Dir: w.dir + "/sub"},
			}[task]
		}
		began := time.Now()
		record := w.run(spec)

		assert.Equal(w, "7.0 11/3 \xfe\noops\n", w.file("7.0.11%\xff"))
		assert.Equal(w, w.dir+"/sub\n", w.file("sub/7.0.12%\xff"))
		assert.Equal(w, []int{0, 137, 137}, statuses(record))
		assert.Equal(w, []int{0, 9}, []int{record.Tasks[1].Signal, record.Tasks[2].Signal})
		assert.Equal(w, "7.0 failed on n1: task 11 exited with status 137", fmt.Sprintf("%s %s on %s: %s", record.Step, record.State, record.Host, record.Cause))
		assert.EqualValues(w, os.Geteuid(), record.UID)
		assert.Equal(w, "mine", string(record.Note))
		assert.WithinRange(w, record.Start, began, record.End)
		assert.WithinRange(w, record.End, record.Tasks[2].End, time.Now())
		value(w.T, record.Tasks[2].Usage, cgroupacct.CPUUser)
		assert.Empty(w, record.Incomplete)
		assert.Equal(w, []supervisor.Record{record}, w.stored())
	},

	"SharedFiles": func(w *world) {
		w.open()
		require.NoError(w, os.WriteFile(w.dir+"/all", []byte("from an earlier run\n"), 0o644))
		require.NoError(w, os.WriteFile(w.dir+"/in", []byte("input\n"), 0o644))
		spec := w.script("cat; echo $JOBSTEP_TASK >&2")
		spec.Tasks, spec.Input, spec.Output, spec.Error = 2, "in", "all", "%t.err"
		assert.Equal(w, jobstep.StepCompleted, w.run(spec).State)
		assert.Equal(w, "input\ninput\n1\n", w.file("all")+w.file("1.err"))
	},

	"StandardStreamsByName": func(w *world) {
		w.open()
		holding := func(name, text string) *os.File {
			require.NoError(w, os.WriteFile(w.dir+"/"+name, []byte(text), 0o644))
			file, err := os.OpenFile(w.dir+"/"+name, os.O_RDWR|os.O_APPEND, 0)
			require.NoError(w, err)
			w.Cleanup(func() { _ = file.Close() })
			return file
		}
		spec := w.script("cat; echo oops >&2")
		spec.Stdin, spec.Stdout, spec.Stderr = holding("in", "input\n"), holding("out", "earlier\n"), holding("err", "")
		spec.Input, spec.Output, spec.Error = "/dev/stdin", "/dev/stderr", "/dev/fd/1"
		assert.Empty(w, w.run(spec).Incomplete)
		assert.Equal(w, "earlier\noops\n", w.file("out"))
		assert.Equal(w, "input\n", w.file("err"))
	},

	"StragglersAreKilled": func(w *world) {
		w.cfg.With = []jobstep.Attendant{new(witness)} // so that the daemon holds a pipe
		w.open()
		record := w.run(w.script("(setsid sleep 600 & echo $!)"))
		assert.Equal(w, jobstep.StepCompleted, record.State)
		assert.Empty(w, record.Incomplete)
		assert.Equal(w, 1, record.LeftoversKilled)
		assert.Contains(w, record.String(), "left running were killed: 1.")
		assert.False(w, isRunning(w.pidIn("0.out")))
	},

	"CancelIsSignalGraceKill": func(w *world) {
		w.open()
		spec := w.script("")
		spec.Command, spec.Grace = workload.Command("trap", "print=ready", "sleep").Args, 2*time.Second
		ctx, cancel := context.WithCancelCause(w.Context())
		go func() {
			// A task can print before its launch is over, and cancelling a launch is an error.
			isReady := func() bool { return w.file("0.out") != "" && w.sup.Steps()[0].Status().Phase == supervisor.Running }
			assert.Eventually(w, isReady, patience, 5*time.Millisecond)
			cancel(errors.New("the user asked"))
		}()
		record, err := w.sup.Run(ctx, spec)
		require.NoError(w, err)
		assert.Equal(w, "ready\n15\njobstep: step 7.0 ended as cancelled: the user asked\n", w.file("0.out"))
		assert.Equal(w, "cancelled: the user asked [137]", fmt.Sprint(record.State, ": ", record.Cause, " ", statuses(record)))
	},

	"WallTime": func(w *world) {
		w.open()
		spec := w.script("sleep 600; exit 3")
		spec.Time = 300 * time.Millisecond
		record := w.run(spec)
		assert.Equal(w, jobstep.StepTimeout, record.State)
		assert.EqualValues(w, syscall.SIGTERM, record.Tasks[0].Signal)
		assert.GreaterOrEqual(w, record.Elapsed(), spec.Time)
	},

	"SignalForOneTask": func(w *world) {
		w.open()
		spec := w.script("echo ready; " + untilGo)
		spec.Tasks = 2
		step := w.start(spec)
		w.awaitFile("1.out", "ready")
		require.NoError(w, step.Signal(w.Context(), 1, syscall.SIGUSR2))
		w.proceed()
		assert.Equal(w, []int{0, 128 + int(syscall.SIGUSR2)}, statuses(w.wait(step)))
		assert.NoError(w, step.Signal(w.Context(), 1, syscall.SIGUSR2), "after the end")
	},

	"Stdin": func(w *world) {
		w.open()
		theirs, ours, err := os.Pipe()
		require.NoError(w, err)
		spec := w.script("wc -c")
		spec.Tasks, spec.Stdin, spec.OpenStdin = 2, theirs, true
		step := w.start(spec)
		require.NoError(w, theirs.Close())
		_, err = ours.WriteString("five\n")
		require.NoError(w, errors.Join(err, ours.Close()))
		require.NoError(w, step.WriteInput(w.Context(), 1, make([]byte, 300_000)))
		require.ErrorIs(w, step.WriteInput(w.Context(), 2, []byte("x")), fs.ErrNotExist)
		require.NoError(w, step.CloseInput(w.Context(), 1))
		w.wait(step)
		assert.Equal(w, "5\n300000\n", w.file("0.out")+w.file("1.out"))
	},

	"Terminal": func(w *world) {
		w.open()
		spec := w.script("stty -echo; stty size; read line; stty size; echo $line >/dev/tty")
		spec.Terminal, spec.OpenStdin, spec.Rows, spec.Columns = true, true, 50, 132
		step := w.start(spec)
		w.awaitFile("0.out", "50 132")
		require.NoError(w, step.Resize(w.Context(), 0, 10, 20))
		require.NoError(w, step.WriteInput(w.Context(), 0, []byte("typed\n")))
		w.wait(step)
		assert.Equal(w, "50 132\r\n10 20\r\ntyped\r\n", w.file("0.out"))
	},

	"FailedLaunch": func(w *world) {
		seen := new(witness)
		w.cfg.With = []jobstep.Attendant{seen}
		w.open()
		spec := w.script("sleep 600")
		spec.Tasks = 3
		spec.Each = func(task int) supervisor.Task {
			return map[int]supervisor.Task{1: {Command: []string{"no-such-program"}}}[task]
		}
		record, err := w.sup.Run(w.Context(), spec)
		require.ErrorIs(w, err, exec.ErrNotFound)
		assert.Equal(w, jobstep.StepFailed, record.State)
		assert.Contains(w, record.Cause, "no-such-program")
		assert.Equal(w, "jobstep: step 7.0 ended as failed: "+record.Cause+"\n", w.file("0.out"))
		assert.Equal(w, []int{137}, statuses(record))
		assert.Contains(w, seen.history(), "exit 1 unknown, exit 2 unknown, summarize, end")

		spec = w.script("true")
		spec.Command = []string{w.dir}
		_, err = w.sup.Start(w.Context(), spec)
		_, cannotRun := errors.AsType[*exec.Error](err)
		assert.True(w, cannotRun && errors.Is(err, fs.ErrPermission), err)

		spec = w.script("true")
		spec.Dir = "/no/such/dir"
		_, err = w.sup.Start(w.Context(), spec)
		assert.ErrorContains(w, err, "working directory: stat /no/such/dir")
		assert.Len(w, w.stored(), 3)
	},

	"WallTimeEndsALaunchThatHangs": func(w *world) {
		// Nobody else can open a file under a write lease, as on storage that hangs.
		require.NoError(w, os.WriteFile(w.dir+"/slow", []byte("#!/bin/sh\n"), 0o755))
		program, err := os.Open(w.dir + "/slow")
		require.NoError(w, err)
		defer program.Close()
		w.eventually("the lease", func() bool {
			_, err := unix.FcntlInt(program.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
			return err == nil
		})
		spec := w.script("exec sleep 600")
		spec.Tasks, spec.Time, spec.Grace = 2, time.Second, -1
		spec.Each = func(task int) supervisor.Task {
			return map[int]supervisor.Task{1: {Command: []string{program.Name()}}}[task]
		}
		record, err := w.open().Run(w.Context(), spec)
		require.NoError(w, err)
		assert.Equal(w, jobstep.StepTimeout, record.State)
		assert.NotZero(w, record.Tasks[0].Signal)
	},

	"FailedProlog": func(w *world) {
		first, second := new(witness), &witness{attendErr: errors.New("no GPU")}
		w.cfg.With = []jobstep.Attendant{first, second}
		_, err := w.open().Start(w.Context(), w.script("echo ran"))
		require.ErrorIs(w, err, second.attendErr)
		assert.Equal(w, "attend, end; attend", first.history()+"; "+second.history())
		assert.Equal(w, "jobstep: step 7.0 ended as failed: witness: no GPU\n", w.file("0.out"))
		assert.Empty(w, w.stored())
	},

	"Attendants": func(w *world) {
		seen := new(witness)
		store := w.cfg.Store
		w.cfg.Store = func(ctx context.Context, record supervisor.Record) error {
			_, isThere := w.node.Step(stepID)
			seen.note("store %v", isThere)
			return store(ctx, record)
		}
		w.open()
		spec := w.script(untilGo + "head -c 200000 /dev/zero; echo oops >&2; exit 3")
		spec.With, spec.FirstTask, spec.Error = []jobstep.Attendant{seen}, 4, "/dev/null"
		step := w.start(spec)
		w.eventually("running", func() bool { return strings.Contains(seen.history(), "running") })
		w.proceed()
		record := w.wait(step)
		assert.Equal(w, "attend, start 4, running, exit 4 with 3 after 200000 bytes, summarize, store true, end", seen.history())
		assert.Equal(w, "oops\n", seen.heard(4, jobstep.Stderr))
		assert.Len(w, w.file("4.out"), 200000)
		assert.EqualValues(w, 5, value(w.T, record.Usage, witnessed))
		assert.Equal(w, w.accounting == onKernel, seen.step.CgroupDir != "")
	},

	"AttendantStops": func(w *world) {
		seen := new(witness)
		w.cfg.With = []jobstep.Attendant{seen}
		w.open()
		step := w.start(w.script("exec sleep 600"))
		seen.step.Control.Stop(jobstep.StepStalled, "no progress")
		record := w.wait(step)
		assert.Equal(w, "stalled: no progress [143]", fmt.Sprint(record.State, ": ", record.Cause, " ", statuses(record)))
	},

	"AttendantCannotMakeUpAState": func(w *world) {
		seen := new(witness)
		w.cfg.With = []jobstep.Attendant{seen}
		w.open()
		step := w.start(w.script("exec sleep 600"))
		seen.step.Control.Stop("bored", "enough")
		assert.Equal(w, jobstep.StepCancelled, w.wait(step).State)
	},

	"SlowObserverHoldsUpNothing": func(w *world) {
		slow := &witness{block: make(chan struct{})}
		w.cfg.With = []jobstep.Attendant{slow}
		w.open()
		spec := w.script("head -c 3000000 /dev/zero; echo done")
		spec.BufferSize = 1
		step := w.start(spec)
		w.awaitFile("0.out", "done")
		close(slow.block)
		w.wait(step)
		assert.True(w, slow.missed)
		assert.True(w, strings.HasSuffix(slow.heard(0, jobstep.Stdout), "done\n"))
	},

	"PacingObserverMissesNothing": func(w *world) {
		slow := &witness{block: make(chan struct{})}
		w.cfg.With = []jobstep.Attendant{pacing{slow}}
		w.open()
		spec := w.script("head -c 3000000 /dev/zero")
		spec.BufferSize = 1
		step := w.start(spec)
		w.awaitFile("0.out", "\x00")
		close(slow.block)
		w.wait(step)
		assert.False(w, slow.missed)
		assert.Len(w, slow.heard(0, jobstep.Stdout), 3000000)
	},

	"ClosedStdoutGivesSIGPIPE": func(w *world) {
		w.cfg.With = []jobstep.Attendant{new(witness)}
		w.open()
		reader, writer, err := os.Pipe()
		require.NoError(w, errors.Join(err, reader.Close()))
		defer writer.Close()
		spec := w.script("exec yes")
		spec.Output, spec.Stdout = "", writer
		assert.EqualValues(w, syscall.SIGPIPE, w.run(spec).Tasks[0].Signal)
	},

	"SlowStdoutGetsEveryByte": func(w *world) {
		seen := new(witness)
		w.cfg.With = []jobstep.Attendant{seen}
		w.open()
		reader, writer, err := os.Pipe()
		require.NoError(w, err)
		defer reader.Close()
		spec := w.script("echo $$ >pid; head -c 100000 /dev/zero")
		spec.Output, spec.Stdout = "", writer
		step := w.start(spec)
		require.NoError(w, writer.Close())
		pid := w.pidIn("pid")
		w.eventually("the task's end", func() bool { return !isRunning(pid) })
		output, err := io.ReadAll(reader)
		require.NoError(w, err)
		assert.Len(w, output, 100000)
		assert.Empty(w, w.wait(step).Incomplete)
	},

	"OutputThatIsLostFailsTheStep": func(w *world) {
		w.cfg.With = []jobstep.Attendant{new(witness)}
		w.open()
		spec := w.script("head -c 300000 /dev/zero")
		spec.Output = "/dev/full"
		record := w.run(spec)
		assert.Equal(w, jobstep.StepFailed, record.State)
		assert.Contains(w, record.Cause, "no space left")
		assert.Equal(w, []string{"output"}, record.Incomplete)
	},

	"StoreIsTriedAgain": func(w *world) {
		var works atomic.Bool
		store, outage := w.cfg.Store, errors.New("the database is down")
		w.cfg.Store = func(ctx context.Context, record supervisor.Record) error {
			if !works.Load() {
				return outage
			}
			return store(ctx, record)
		}
		record, err := w.open().Run(w.Context(), w.script("true"))
		require.ErrorIs(w, err, outage)
		assert.Equal(w, jobstep.StepCompleted, record.State)
		_, isKept := w.node.Step(stepID)
		assert.True(w, isKept)
		_, err = w.sup.Start(w.Context(), w.script("true"))
		require.ErrorIs(w, err, fs.ErrExist)

		works.Store(true)
		w.eventually("its removal", func() bool {
			_, isKept := w.sup.Step(stepID)
			return !isKept
		})
		assert.Equal(w, []supervisor.Record{record}, w.stored())
	},

	"Sampler": func(w *world) {
		profile := filepath.Join(w.dir, "profile")
		sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: profile})
		require.NoError(w, err)
		defer sink.Close()
		w.open()
		sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
			Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: w.node}}, Sink: sink, Interval: 20 * time.Millisecond,
		})
		require.NoError(w, err)
		defer sampler.Close()
		spec := w.script("")
		spec.Command, spec.OpenStdin = workload.Command("touch=32", "print=ready", "input").Args, true
		spec.FirstTask, spec.With = 5, []jobstep.Attendant{sampler}
		step := w.start(spec)
		if w.fake != nil {
			w.fake.SetMemory(stepID, 5, 32*mib)
		}
		w.eventually("samples", func() bool {
			summary, _ := sampler.Summary(stepID)
			stat := summary.Stats[cgroupacct.MemoryRSS.Name]
			return stat.MaxTask == 5 && stat.Max >= 30*mib && stat.OverTime.Average > 0
		})
		require.NoError(w, step.CloseInput(w.Context(), 5))
		stat := w.wait(step).Stats[cgroupacct.MemoryRSS.Name]
		assert.Equal(w, 5, stat.MaxTask)
		assert.NotZero(w, stat.OverTime.Average)
		w.awaitFile("profile", fmt.Sprintf(`"uid":%d`, os.Geteuid()))
		w.awaitFile("profile", `"host":"n1"`)
	},
}

type pacing struct{ *witness }

func (a pacing) Attend(ctx context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	step.Control.PaceOutput(true)
	return a.witness.Attend(ctx, step)
}

func runEach(t *testing.T, suite map[string]func(*world), on accounting, keeping keeping) {
	for name, test := range suite {
		t.Run(fmt.Sprint(name, "/", on, " ", keeping), func(t *testing.T) { test(newWorld(t, on, keeping)) })
	}
}

func TestRun(t *testing.T) {
	t.Parallel()
	for _, on := range []accounting{onProc, onFake} {
		runEach(t, runSuite, on, inProcess)
		runEach(t, runSuite, on, withState)
	}
	runEach(t, runSuite, onProc, withoutState)
	runEach(t, runSuite, onOwn, withoutState)
}

func TestRefusals(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	for want, change := range map[string]func(*supervisor.Spec){
		"Spec.User is nil":              func(s *supervisor.Spec) { s.User = nil },
		"Spec.ID is empty":              func(s *supervisor.Spec) { s.ID = jobstep.StepID{} },
		"task 0 has no command":         func(s *supervisor.Spec) { s.Command = nil },
		"1 to 65536 tasks":              func(s *supervisor.Spec) { s.Tasks = 65537 },
		"numbered from 0":               func(s *supervisor.Spec) { s.Tasks, s.FirstTask = 2, 1<<31-1 },
		"is none of %j":                 func(s *supervisor.Spec) { s.Output = "50%" },
		"NUL byte":                      func(s *supervisor.Spec) { s.Env = []string{"A=\x00"} },
		"the limit is 65536":            func(s *supervisor.Spec) { s.Note = make([]byte, 65537) },
		"cannot enforce a memory limit": func(s *supervisor.Spec) { s.Limits.Memory = 64 * mib },
	} {
		spec := w.script("echo ran")
		change(&spec)
		_, err := w.sup.Run(t.Context(), spec)
		assert.ErrorContains(t, err, want)
	}
	assert.Empty(t, w.stored())
}

func TestCloseCancelsStepsWithoutKeepers(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.open()
	step := w.start(w.script("exec sleep 600"))
	require.NoError(t, w.sup.Close())
	require.Len(t, w.stored(), 1)
	assert.Equal(t, jobstep.StepCancelled, w.wait(step).State)
	_, err := w.sup.Start(t.Context(), w.script("true"))
	assert.ErrorIs(t, err, fs.ErrClosed)
}

func TestProgramThatIsNoKeeper(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.cfg.Keeper = "true"
	_, err := w.open().Start(t.Context(), w.script("true"))
	assert.ErrorContains(t, err, "call supervisor.KeepIfAsked first in main")
}

func TestStateDirectoryIsPrivate(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	step := w.start(w.script(untilGo))
	info, err := os.Stat(w.cfg.StateDir + "/step_7.0")
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o700), info.Mode().Perm())
	w.proceed()
	w.wait(step)

	require.NoError(t, os.Chmod(w.cfg.StateDir, 0o777))
	_, err = supervisor.Open(t.Context(), w.cfg)
	assert.ErrorContains(t, err, "chmod go-w")
}

func TestShortTasksHaveTheirUsageUnderAKeeper(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	spec := w.script("")
	spec.Command, spec.Tasks = workload.Command("touch=200", "spin=100ms").Args, 2
	record := w.run(spec)
	assert.GreaterOrEqual(t, cpuOf(t, record.Tasks[1].Usage), 100*time.Millisecond)
	assert.Equal(t, cpuOf(t, record.Tasks[0].Usage)+cpuOf(t, record.Tasks[1].Usage), cpuOf(t, record.Usage))
	assert.InDelta(t, 240*mib, value(t, record.Tasks[1].Usage, cgroupacct.MemoryPeak), 40*mib)
}

func cpuOf(t *testing.T, usage jobstep.Usage) time.Duration {
	return time.Duration(value(t, usage, cgroupacct.CPUUser) + value(t, usage, cgroupacct.CPUSystem))
}

// No sample sees the task's own work, and its rusage lacks the daemon's.
func TestRusageAddsToWhatDaemonsUsed(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	spec := w.script(`"$0" "$@" daemon=spin=300ms+print=spun+sleep; ` + untilGo + `exec "$0" "$@" spin=300ms`)
	spec.Command = append(spec.Command, workload.Command().Args...)
	step := w.start(spec)
	w.awaitFile("0.out", "spun")
	w.proceed()
	assert.Greater(t, cpuOf(t, w.wait(step).Tasks[0].Usage), 550*time.Millisecond)
}

func TestTaskThatIsKilledAfterItsGraceHasItsLastUsage(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	spec := w.script("")
	spec.Command, spec.Grace = workload.Command("trap", "print=ready", "input", "spin=300ms", "print=spun", "sleep").Args, time.Hour
	spec.OpenStdin = true
	step := w.start(spec)
	w.awaitFile("0.out", "ready")
	step.Cancel(syscall.SIGTERM, "first")
	w.awaitFile("0.out", "15")
	require.NoError(t, step.CloseInput(t.Context(), 0))
	w.awaitFile("0.out", "spun")
	step.Cancel(syscall.SIGKILL, "second")
	assert.GreaterOrEqual(t, cpuOf(t, w.wait(step).Tasks[0].Usage), 300*time.Millisecond)
}

// The keeper has no child left, but knows nothing of these.
func TestChildOfAnAttachedProcessEndsWithTheStep(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	step := w.start(w.script(untilGo))
	outsider := exec.Command("sh", "-c", "sleep 600 & echo $! >child; wait")
	outsider.Dir = w.dir
	require.NoError(t, outsider.Start())
	child := w.pidIn("child")
	accounting, _ := step.Accounting()
	require.NoError(t, accounting.Attach(t.Context(), 0, outsider.Process.Pid))
	w.proceed()
	w.wait(step)
	assert.False(t, isRunning(child))
	assert.EqualError(t, outsider.Wait(), "signal: killed")
}

func TestCancelThatComesTooLateChangesNoState(t *testing.T) {
	w := newWorld(t, onProc, withState)
	seen := new(witness)
	w.open()
	blocked, stdout, err := os.Pipe()
	require.NoError(t, err)
	defer blocked.Close()
	spec := w.script("head -c 100000 /dev/zero")
	spec.Output, spec.Stdout, spec.With = "", stdout, []jobstep.Attendant{seen}
	step := w.start(spec)
	require.NoError(t, stdout.Close())
	// A call that would fail is dropped once the step has ended.
	w.eventually("the task's end", func() bool { return step.Resize(t.Context(), 0, 1, 1) == nil })

	keeper := w.keepers()[0]
	require.NoError(t, syscall.Kill(keeper, syscall.SIGSTOP))
	step.Cancel(syscall.SIGTERM, "too late") // returns once it has given up on an answer
	require.NoError(t, syscall.Kill(keeper, syscall.SIGCONT))
	_, err = io.Copy(io.Discard, blocked)
	require.NoError(t, err)
	assert.Equal(t, jobstep.StepCompleted, w.wait(step).State)
}

func TestDaemonThatNoSampleSawCountsForTheStep(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	spec := w.script(`("$0" "$@" touch=200 spin=200ms & echo $! >daemon); while kill -0 $(cat daemon); do sleep 0.1; done`)
	spec.Command = append(spec.Command, workload.Command().Args...)
	usage := w.run(spec).Usage
	assert.GreaterOrEqual(t, cpuOf(t, usage), 200*time.Millisecond)
	assert.GreaterOrEqual(t, value(t, usage, cgroupacct.MemoryPeak), uint64(199*mib))
}

func TestPeakOfRSSIsNotTakenUnderNoShared(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.conf.Set("JobAcctGatherParams", "NoShared")
	w.open()
	spec := w.script("")
	spec.Command = workload.Command("write=100:shared", "share=100:shared").Args
	peak, _ := w.run(spec).Usage.Get(cgroupacct.MemoryPeak)
	assert.Less(t, peak, uint64(80*mib))
}

func TestLookupUser(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]jobstep.User{
		"54321:77": {UID: 54321, GID: 77, Groups: []uint32{}},
	} {
		user, err := supervisor.LookupUser(text)
		require.NoError(t, err)
		assert.Equal(t, want, *user)
	}
	root, err := supervisor.LookupUser("root")
	require.NoError(t, err)
	assert.Contains(t, root.Groups, uint32(0))
	for _, text := range []string{"", ":", "54321", "no such user", "4294967296", "1:4294967296", "-1", "1:no such group"} {
		_, err := supervisor.LookupUser(text)
		assert.Error(t, err, text)
	}
}

func TestNoMemoryForTheNextTask(t *testing.T) {
	w := newWorld(t, onFake, withState)
	w.fake.Fail(cgrouptest.OpStart, "task_1", syscall.ENOMEM)
	spec := w.script("exec sleep 600")
	spec.Tasks = 2
	record, err := w.open().Run(t.Context(), spec)
	require.ErrorIs(t, err, syscall.ENOMEM)
	assert.Equal(t, jobstep.StepOutOfMemory, record.State)
}
