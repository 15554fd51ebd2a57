package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// recoverSuite needs a state directory, and holds on every kind of accounting.
var recoverSuite = map[string]func(*world){
	"TasksRunOn": func(w *world) {
		first, second := new(witness), new(witness)
		w.cfg.With = []jobstep.Attendant{first}
		w.open()
		spec := w.script("echo before; " + untilGo + "echo during; read line; echo $line; exit 5")
		spec.OpenStdin, spec.Note = true, []byte("mine")
		old := w.start(spec)
		w.awaitFile("0.out", "before")
		w.crash()
		_, err := old.Wait(w.Context())
		require.ErrorIs(w, err, fs.ErrClosed)
		assert.True(w, strings.HasSuffix(first.history(), "detach"))
		w.proceed()
		w.awaitFile("0.out", "during")

		w.cfg.With = []jobstep.Attendant{second}
		step := w.takeOver()
		assert.Equal(w, "mine", string(step.Note()))
		w.eventually("running", func() bool { return strings.Contains(second.history(), "running") })
		require.NoError(w, step.WriteInput(w.Context(), 0, []byte("after\n")))
		record := w.wait(step)
		assert.Equal(w, "before\nduring\nafter\n", w.file("0.out"))
		assert.Equal(w, "attend, start 0, running, exit 0 with 5 after 20 bytes, summarize, end", second.history())
		assert.Equal(w, "true kept \xff", fmt.Sprint(second.step.Recovered, " ", string(second.step.State)))
		assert.Equal(w, first.step.Start, second.step.Start)
		assert.Equal(w, []int{5}, statuses(record))
		assert.Empty(w, record.Incomplete)
	},

	"EndsWhileNoManagerIsThere": func(w *world) {
		w.open()
		w.start(w.script("echo $$; (setsid sleep 600 & echo $! >daemon); " + untilGo + "kill -USR2 $$"))
		pid, daemon := w.pidIn("0.out"), w.pidIn("daemon")
		w.crash()
		w.proceed()
		w.eventually("the task's end", func() bool { return !isRunning(pid) })
		record := w.wait(w.takeOver())
		assert.EqualValues(w, syscall.SIGUSR2, record.Tasks[0].Signal)
		value(w.T, record.Tasks[0].Usage, cgroupacct.CPUUser)
		assert.Empty(w, record.Incomplete)
		assert.False(w, isRunning(daemon))
	},

	"TaskThatEndedUnseenHasItsUsage": func(w *world) {
		if w.accounting == onFake {
			w.Skip("a fake tree measures no real process")
		}
		w.open()
		spec := w.script("echo $$; " + untilGo + `exec "$0" "$@"`)
		spec.Command = append(spec.Command, workload.Command("spin=200ms").Args...)
		w.start(spec)
		pid := w.pidIn("0.out")
		w.crash()
		w.proceed()
		w.eventually("the task's end", func() bool { return !isRunning(pid) })
		assert.GreaterOrEqual(w, cpuOf(w.T, w.wait(w.takeOver()).Usage), 190*time.Millisecond)
	},

	"UsageOfAnOrphanThatHasEndedIsKept": func(w *world) {
		if w.accounting == onFake {
			w.Skip("a fake tree measures no real process")
		}
		w.open()
		spec := w.script(`("$0" "$@" spin=300ms print=spun sleep & echo $! >orphan); ` + untilGo + `exec "$0" "$@" spin=300ms`)
		spec.Command = append(spec.Command, workload.Command().Args...)
		accounting, _ := w.start(spec).Accounting()
		w.awaitFile("0.out", "spun")
		orphan := w.pidIn("orphan")
		pids, err := accounting.Pids(0) // on /proc, this is also a sample
		require.NoError(w, err)
		require.Contains(w, pids, orphan)
		require.NoError(w, syscall.Kill(orphan, syscall.SIGKILL))
		require.NoError(w, errors.Join(w.sup.Close(), w.node.Close()))
		step := w.takeOver()
		w.proceed()
		assert.Greater(w, cpuOf(w.T, w.wait(step).Tasks[0].Usage), 550*time.Millisecond)
	},

	"BothKilledBeforeTheTasksWereSaved": func(w *world) {
		w.open()
		w.start(w.script("(setsid sleep 600 & echo $! >daemon); echo $$; exec sleep 600"))
		early := w.state() // the next save is a tenth of a second away
		pid, daemon := w.pidIn("0.out"), w.pidIn("daemon")
		w.crash()
		w.killKeeper()
		require.NoError(w, os.WriteFile(w.statePath(), []byte(early), 0o600))
		record := w.wait(w.takeOver())
		assert.Equal(w, jobstep.StepLost, record.State)
		assert.Contains(w, record.Incomplete, "status")
		assert.False(w, isRunning(pid) || isRunning(daemon))
	},

	"DaemonOfATaskThatHasEndedOutlivesNeitherManagerNorKeeper": func(w *world) {
		w.open()
		spec := w.script("[ $JOBSTEP_TASK = 0 ] || exec sleep 600; sleep 600 & echo $! >daemon; echo $$")
		spec.Tasks = 2
		w.start(spec)
		pid, daemon := w.pidIn("0.out"), w.pidIn("daemon")
		w.eventually("the first task's end", func() bool { return !isRunning(pid) })
		require.NoError(w, errors.Join(w.sup.Close(), w.node.Close()))
		step := w.takeOver()
		w.killKeeper()
		w.wait(step)
		assert.False(w, isRunning(daemon))
	},

	"WallTimeHoldsWithoutAManager": func(w *world) {
		w.open()
		spec := w.script("trap '' TERM; (setsid sleep 600 & echo $!); while :; do sleep 1; done")
		spec.Time, spec.Grace = 3*time.Second, 100*time.Millisecond
		w.start(spec)
		daemon := w.pidIn("0.out")
		w.sup.Abandon()
		w.eventually("the kill", func() bool { return !isRunning(daemon) })
		w.crash()
		if len(w.stored()) == 0 { // unless the machine is so slow that the first manager saw it
			w.wait(w.takeOver())
		}
		assert.Equal(w, "timeout [137]", fmt.Sprint(w.stored()[0].State, " ", statuses(w.stored()[0])))
	},

	"TerminalStaysOpen": func(w *world) {
		w.open()
		spec := w.script("stty -echo; echo ready; read line; echo got $line")
		spec.Terminal, spec.OpenStdin = true, true
		w.start(spec)
		w.awaitFile("0.out", "ready")
		w.crash()
		step := w.takeOver()
		require.NoError(w, step.WriteInput(w.Context(), 0, []byte("it\n")))
		assert.Equal(w, jobstep.StepCompleted, w.wait(step).State)
		assert.Equal(w, "ready\r\ngot it\r\n", w.file("0.out"))
	},

	"CancelOutlivesItsManager": func(w *world) {
		w.open()
		step := w.start(w.script("trap 'echo trapped' TERM; echo ready; " + untilGo))
		w.awaitFile("0.out", "ready")
		step.Cancel(syscall.SIGTERM, "by the user")
		w.awaitFile("0.out", "trapped")
		w.crash()
		w.proceed()
		record := w.wait(w.takeOver())
		assert.Equal(w, "cancelled: by the user", fmt.Sprint(record.State, ": ", record.Cause))
	},

	"CancelJustBeforeACrash": func(w *world) {
		w.open()
		spec := w.script("trap 'echo trapped' TERM; echo ready; " + untilGo)
		spec.Grace = time.Hour
		step := w.start(spec)
		w.awaitFile("0.out", "ready")
		step.Cancel(syscall.SIGTERM, "by the user")
		w.crash()
		w.awaitFile("0.out", "trapped")
		w.proceed()
		assert.Equal(w, jobstep.StepCancelled, w.wait(w.takeOver()).State)
	},

	"SignalAfterATakeover": func(w *world) {
		w.open()
		w.start(w.script("exec sleep 600"))
		require.NoError(w, errors.Join(w.sup.Close(), w.node.Close()))
		step := w.takeOver()
		require.NoError(w, step.Signal(w.Context(), jobstep.WholeStep, syscall.SIGUSR1))
		assert.EqualValues(w, syscall.SIGUSR1, w.wait(step).Tasks[0].Signal)
	},

	"LaunchGoesOn": func(w *world) {
		w.open()
		spec := w.script("echo $JOBSTEP_TASK")
		spec.Tasks, spec.Output = 40, "all"
		spec.With = []jobstep.Attendant{&closer{sup: w.sup}}
		if step, err := w.sup.Start(w.Context(), spec); err != nil {
			require.ErrorIs(w, err, fs.ErrClosed)
		} else {
			_, _ = step.Wait(w.Context())
		}
		w.crash()
		w.cfg.WithRecovered = func(supervisor.SavedStep) []jobstep.Attendant { return []jobstep.Attendant{new(closer)} }
		record := w.wait(w.takeOver())
		assert.Equal(w, make([]int, 40), statuses(record))
		assert.Len(w, strings.Fields(w.file("all")), 40)
		assert.Empty(w, record.Incomplete)
	},

	"ManagerDiedBeforeTheKeeperWasSetUp": func(w *world) {
		// The state is first saved before there is a keeper, and next after Attend.
		var first string
		_, err := w.open().Start(w.Context(), supervisor.Spec{
			ID: stepID, User: supervisor.CurrentUser(), Command: []string{"true"},
			With: []jobstep.Attendant{failing(func() { first = w.state() })},
		})
		require.Error(w, err)
		require.NoError(w, errors.Join(os.Mkdir(filepath.Dir(w.statePath()), 0o700), os.WriteFile(w.statePath(), []byte(first), 0o600)))
		w.crash()
		record := w.wait(w.takeOver())
		assert.Equal(w, "lost: the manager died before any task started", fmt.Sprint(record.State, ": ", record.Cause))
	},

	"KeeperKilled": func(w *world) {
		seen := new(witness)
		w.cfg.With = []jobstep.Attendant{seen}
		w.open()
		spec := w.script("[ $JOBSTEP_TASK = 1 ] || exit 4; echo $$; exec sleep 600")
		spec.Tasks = 2
		step := w.start(spec)
		pid := w.pidIn("1.out")
		w.eventually("the first exit", func() bool { return strings.Contains(seen.history(), "exit 0") })
		require.NoError(w, step.CloseInput(w.Context(), 1)) // by its reply the manager has heard of that too
		require.NoError(w, syscall.Kill(w.keepers()[0], syscall.SIGKILL))
		record := w.wait(step)
		assert.Equal(w, "lost: the step's keeper died (signal: killed)", fmt.Sprint(record.State, ": ", record.Cause))
		assert.Equal(w, []int{4, cgroupacct.UnknownStatus}, statuses(record))
		assert.Equal(w, []string{"output", "status"}, record.Incomplete)
		value(w.T, record.Tasks[1].Usage, cgroupacct.CPUUser)
		assert.Contains(w, seen.history(), "exit 1 unknown")
		assert.False(w, isRunning(pid))
	},

	"BothKilled": func(w *world) {
		w.open()
		w.start(w.script("echo $$; exec sleep 600"))
		pid := w.pidIn("0.out")
		w.eventually("a save", func() bool { return strings.Contains(w.state(), `"task_states"`) })
		w.crash()
		require.NoError(w, syscall.Kill(w.keepers()[0], syscall.SIGKILL))
		record := w.wait(w.takeOver())
		assert.Equal(w, jobstep.StepLost, record.State)
		value(w.T, record.Tasks[0].Usage, cgroupacct.CPUUser)
		assert.False(w, isRunning(pid))
	},

	"RecordIsStoredByTheNextManager": func(w *world) {
		store := w.cfg.Store
		w.cfg.Store = func(context.Context, supervisor.Record) error { return errors.New("down") }
		first, err := w.open().Run(w.Context(), w.script("exit 2"))
		require.ErrorContains(w, err, "down")
		w.crash()
		w.cfg.Store = store
		w.wait(w.takeOver())
		assert.JSONEq(w, asJSON(w.T, []supervisor.Record{first}), asJSON(w.T, w.stored()))
	},

	"AttendantsNeverHarmARecoveredStep": func(w *world) {
		w.cfg.With = []jobstep.Attendant{new(witness)}
		w.open()
		spec := w.script(untilGo)
		spec.With = []jobstep.Attendant{new(closer)}
		w.start(spec)
		w.crash()
		w.cfg.With = []jobstep.Attendant{&witness{attendErr: errors.New("broken")}}
		step := w.takeOver()
		w.proceed()
		record := w.wait(step)
		assert.Equal(w, jobstep.StepCompleted, record.State)
		assert.Equal(w, []string{"closer", "witness"}, record.Incomplete)
	},

	"LiveManagerKeepsItsSteps": func(w *world) {
		w.open()
		step := w.start(w.script(untilGo))
		rival, err := supervisor.Open(w.Context(), w.cfg)
		require.NoError(w, err)
		defer rival.Close()
		steps, err := rival.Recover(w.Context())
		require.NoError(w, err)
		assert.Empty(w, steps)
		_, err = rival.Start(w.Context(), w.script("true"))
		require.ErrorIs(w, err, fs.ErrExist)
		w.proceed()
		assert.Equal(w, jobstep.StepCompleted, w.wait(step).State)
	},
}

// cgroupSuite needs a state directory and cgroups.
var cgroupSuite = map[string]func(*world){
	"SuspensionPausesTheClocks": func(w *world) {
		first, second := new(witness), new(witness)
		w.cfg.With = []jobstep.Attendant{first}
		w.open()
		spec := w.script(untilGo)
		spec.Time = time.Hour
		step := w.start(spec)
		require.NoError(w, step.Suspend(w.Context()))
		frozen := time.Now()
		assert.Contains(w, first.history(), "suspended")
		w.crash()

		w.cfg.With = []jobstep.Attendant{second}
		step = w.takeOver()
		assert.True(w, strings.HasPrefix(second.history(), "attend, suspended"), second.history())
		atLeast := time.Since(frozen)
		require.NoError(w, step.Resume(w.Context()))
		w.proceed()
		record := w.wait(step)
		assert.Contains(w, second.history(), "resumed")
		assert.Equal(w, jobstep.StepCompleted, record.State)
		assert.GreaterOrEqual(w, record.Suspended, atLeast)
		assert.GreaterOrEqual(w, record.Tasks[0].Suspended, atLeast)
	},

	"SuspendedStepIsKilledWithoutRunning": func(w *world) {
		w.open()
		step := w.start(w.script("trap 'echo ran' TERM; echo ready; " + untilGo))
		w.awaitFile("0.out", "ready")
		require.NoError(w, step.Suspend(w.Context()))
		step.Cancel(syscall.SIGTERM, "preempted for good")
		assert.Equal(w, []int{137}, statuses(w.wait(step)))
		assert.NotContains(w, w.file("0.out"), "ran")
	},

	"OutOfMemoryAfterALowerLimit": func(w *world) {
		seen := new(witness)
		w.open()
		spec := w.script(untilGo + `exec "$@"`)
		spec.Command = append(append(spec.Command, "sh"), hog()...)
		spec.Limits.Memory = 512 * mib
		step := w.start(spec)
		require.NoError(w, step.SetLimits(w.Context(), cgroupacct.Limits{Memory: 32 * mib}))
		w.crash()
		w.cfg.With = []jobstep.Attendant{seen}
		step = w.takeOver()
		if w.fake != nil {
			w.fake.OOMKill(stepID, 0)
		} else {
			w.proceed()
		}
		record := w.wait(step)
		assert.Equal(w, jobstep.StepOutOfMemory, record.State)
		assert.EqualValues(w, 32*mib, record.Limits.Memory)
		assert.Contains(w, seen.history(), "exit 0 out of memory")
	},

	"StateDirectoriesShareAPrefix": func(w *world) {
		w.open()
		w.start(w.script(untilGo))
		otherCfg := w.cfg
		otherCfg.StateDir = w.TempDir()
		other, err := supervisor.Open(w.Context(), otherCfg)
		require.NoError(w, err)
		spec := w.script(untilGo)
		spec.ID = jobstep.MustStepID("8.0")
		_, err = other.Start(w.Context(), spec)
		require.NoError(w, err)
		other.Abandon()
		w.crash()

		step := w.takeOver()
		assert.Len(w, w.node.Steps(), 1)
		otherCfg.Node = w.node
		other, err = supervisor.Open(w.Context(), otherCfg)
		require.NoError(w, err)
		defer other.Close()
		steps, err := other.Recover(w.Context())
		require.NoError(w, err)
		w.proceed()
		assert.Equal(w, jobstep.StepCompleted, w.wait(step).State)
		assert.Equal(w, jobstep.StepCompleted, w.wait(steps[0]).State)
	},

	"ClosingTheNodeLeavesAStepThatIsNotStored": func(w *world) {
		store := w.cfg.Store
		w.cfg.Store = func(context.Context, supervisor.Record) error { return errors.New("down") }
		_, err := w.open().Run(w.Context(), w.script("true"))
		require.ErrorContains(w, err, "down")
		require.NoError(w, errors.Join(w.sup.Close(), w.node.Close()))
		w.cfg.Store = store
		step := w.takeOver()
		_, hasCgroups := step.Accounting()
		assert.True(w, hasCgroups)
		w.wait(step)
	},

	"ReleaseAgentLeavesItsUsage": func(w *world) {
		w.open()
		w.start(w.script("echo $$; " + untilGo))
		pid, dirs := w.pidIn("0.out"), w.node.Dirs()
		w.crash()
		w.proceed()
		w.eventually("the task's end", func() bool { return !isRunning(pid) })
		w.sweep(dirs)
		assert.Empty(w, w.wait(w.takeOver()).Incomplete)
	},
}

// failing is an attendant that does something and then fails the launch.
type failing func()

func (failing) Name() string { return "failing" }

func (f failing) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	f()
	return nil, errors.New("it fails")
}

// closer abandons its supervisor as soon as a task has started.
type closer struct{ sup *supervisor.Supervisor }

func (*closer) Name() string                { return "closer" }
func (*closer) End(context.Context) error   { return nil }
func (*closer) TaskExited(jobstep.TaskExit) {}

func (c *closer) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	return c, nil
}

func (c *closer) TaskStarted(jobstep.TaskStart) {
	if c.sup != nil {
		go c.sup.Abandon()
	}
}

func (w *world) killKeeper() {
	keeper := w.keepers()[0]
	require.NoError(w, syscall.Kill(keeper, syscall.SIGKILL))
	w.eventually("the keeper's end", func() bool { return !isRunning(keeper) })
}

func (w *world) statePath() string { return w.cfg.StateDir + "/step_7.0/state.json" }

func (w *world) state() string {
	data, _ := os.ReadFile(w.statePath())
	return string(data)
}

func TestRecover(t *testing.T) {
	t.Parallel()
	runEach(t, recoverSuite, onProc, withState)
	runEach(t, recoverSuite, onFake, withState)
	runEach(t, cgroupSuite, onFake, withState)
}

func TestWallTimeSkipsASuspension(t *testing.T) {
	w := newWorld(t, onFake, withState)
	w.open()
	spec := w.script("exec sleep 600")
	spec.Time = 3 * time.Second
	step := w.start(spec)
	require.NoError(t, step.Suspend(t.Context()))
	time.Sleep(time.Second)
	require.NoError(t, step.Resume(t.Context()))
	record := w.wait(step)
	assert.Equal(t, jobstep.StepTimeout, record.State)
	assert.GreaterOrEqual(t, record.Elapsed(), spec.Time)
}

func TestFakeCrashKillsTasksWithoutAKeeper(t *testing.T) {
	w := newWorld(t, onFake, inProcess)
	w.cfg.With = []jobstep.Attendant{new(witness)}
	w.open()
	w.start(w.script("echo $$; exec sleep 600"))
	pid := w.pidIn("0.out")
	w.fake.Crash()
	assert.False(t, isRunning(pid))
}
