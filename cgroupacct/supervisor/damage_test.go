package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// damageSuite needs a state directory, and holds on every kind of accounting.
var damageSuite = map[string]func(*world){
	"StateIsDeleted": func(w *world) { stateIsDamaged(w, os.Remove) },
	"StateIsEmptied": func(w *world) { stateIsDamaged(w, empty) },

	"StateIsTornAndTheKeeperDead": func(w *world) {
		w.open()
		w.start(w.script("echo $$; exec sleep 600"))
		pid := w.pidIn("0.out")
		w.crash()
		require.NoError(w, os.Truncate(w.statePath(), 40))
		w.killKeeper()
		record := w.wait(w.takeOver())
		assert.Equal(w, jobstep.StepLost, record.State)
		assert.Contains(w, record.Incomplete, "state")
		if w.accounting == onProc { // where only the state knew the step's processes
			require.NoError(w, syscall.Kill(pid, syscall.SIGKILL))
		} else {
			assert.False(w, isRunning(pid))
		}
	},

	"RecordThatCannotBeReadIsNotMadeAgain": func(w *world) {
		w.leaveRecordUnstored()
		require.NoError(w, errors.Join(os.Truncate(w.besideState("record.json"), 0), os.Truncate(w.statePath(), 0)))
		_, err := w.takeOver().Wait(w.Context())
		require.ErrorContains(w, err, "its record cannot be read")
		assert.Empty(w, w.stored())
	},

	"RecordOutlivesItsState": func(w *world) { recordOutlives(w, empty, "state.json") },
	"RecordFileIsEmptied":    func(w *world) { recordOutlives(w, empty, "record.json") },
	"RecordFileIsDeleted":    func(w *world) { recordOutlives(w, os.Remove, "record.json") },

	"DirectoryIsDeletedUnderItsManager": func(w *world) {
		w.open()
		step := w.start(w.script(untilGo + "exit 3"))
		log, err := os.Readlink(w.besideState("keeper.log"))
		require.NoError(w, err)
		w.eventually("the removal, between two saves", func() bool { return os.RemoveAll(w.besideState("")) == nil })
		w.proceed()
		assert.Equal(w, []int{3}, statuses(w.wait(step)))
		assert.NoFileExists(w, log)
	},

	"SocketIsDeleted": func(w *world) {
		w.open()
		w.start(w.script(untilGo + "exit 3"))
		w.crash()
		require.NoError(w, os.Remove(w.besideState("keeper.sock")))
		w.proceed()
		w.eventually("the keeper's end", func() bool { return len(w.keepers()) == 0 })
		record := w.wait(w.takeOver())
		assert.Equal(w, "failed [3] []", fmt.Sprint(record.State, " ", statuses(record), " ", record.Incomplete))
	},

	"KeeperIsAskedToEndWhileNoManagerIsThere": func(w *world) {
		w.open()
		w.start(w.script("trap 'exit 4' TERM; echo ready; " + untilGo))
		w.awaitFile("0.out", "ready")
		w.crash()
		require.NoError(w, syscall.Kill(w.keepers()[0], syscall.SIGTERM))
		w.eventually("the keeper's end", func() bool { return len(w.keepers()) == 0 })
		record := w.wait(w.takeOver())
		assert.Equal(w, "cancelled [4] []", fmt.Sprint(record.State, " ", statuses(record), " ", record.Incomplete))
		assert.Equal(w, "its keeper got a signal: terminated", record.Cause)
	},

	"KeeperLeavesItsLastWords": func(w *world) {
		w.open()
		step := w.start(w.script("exec sleep 600"))
		require.NoError(w, syscall.Kill(w.keepers()[0], syscall.SIGABRT))
		assert.Equal(w, "the step's keeper died (exit status 2): SIGABRT: abort", w.wait(step).Cause)
	},

	"LastWordsWaitForTheNextManager": func(w *world) {
		w.open()
		w.start(w.script("exec sleep 600"))
		w.crash()
		keeper := w.keepers()[0]
		require.NoError(w, syscall.Kill(keeper, syscall.SIGABRT))
		w.eventually("the keeper's end", func() bool { return !isRunning(keeper) })
		assert.Equal(w, "the step's keeper died: SIGABRT: abort", w.wait(w.takeOver()).Cause)
	},

	"KeeperThatIsAskedToEndGivesTheGrace": func(w *world) {
		w.open()
		step := w.start(w.script("trap 'echo saved; exit 0' TERM; echo ready; " + untilGo))
		w.awaitFile("0.out", "ready")
		require.NoError(w, syscall.Kill(w.keepers()[0], syscall.SIGTERM))
		record := w.wait(step)
		assert.Equal(w, "cancelled: its keeper got a signal: terminated", fmt.Sprint(record.State, ": ", record.Cause))
		assert.Contains(w, w.file("0.out"), "saved")
	},

	"EndsInTimeThoughItsManagerDiedAtOnce": func(w *world) {
		w.open()
		spec := w.script("echo $$; " + untilGo)
		spec.Time = time.Hour
		w.start(spec)
		w.crash()
		pid := w.pidIn("0.out")
		w.proceed()
		w.eventually("the keeper to reap it", func() bool { return syscall.Kill(pid, 0) != nil })
		reaped := time.Now()
		record := w.wait(w.takeOver())
		assert.Equal(w, jobstep.StepCompleted, record.State)
		assert.WithinDuration(w, record.Tasks[0].End, record.End, time.Second)
		assert.True(w, record.End.Before(reaped.Add(time.Second)))
	},

	"WallTimeCatchesAProcessThatKeepsReplacingItself": func(w *world) {
		require.NoError(w, os.WriteFile(w.dir+"/again", []byte(`trap "" TERM; echo >>turns; sh again & exit`), 0o644))
		w.open()
		spec := w.script("sh again; exec sleep 600")
		spec.Time, spec.Grace = time.Second, 100*time.Millisecond
		record := w.run(spec)
		assert.Equal(w, jobstep.StepTimeout, record.State)
		assert.Empty(w, record.Incomplete)
		turns := w.file("turns")
		time.Sleep(200 * time.Millisecond)
		assert.Len(w, w.file("turns"), len(turns))
	},

	"StepIsTakenOverWholeOrNotAtAll": func(w *world) {
		w.cfg.With = []jobstep.Attendant{new(witness)}
		w.open()
		for _, id := range []string{"1.0", "2.0"} {
			spec := w.script(untilGo)
			spec.ID, spec.Output = jobstep.MustStepID(id), ""
			w.start(spec)
		}
		w.crash()

		// One step's prolog hangs until the other's has run, and then the caller gives up.
		ctx, giveUp := context.WithCancel(w.Context())
		hung, second := make(chan struct{}), new(witness)
		defer close(hung)
		w.cfg.With = nil
		w.cfg.WithRecovered = func(step supervisor.SavedStep) []jobstep.Attendant {
			switch {
			case step.ID.Job() == "2":
				return []jobstep.Attendant{second}
			case ctx.Err() == nil:
				return []jobstep.Attendant{failing(func() { <-hung })}
			}
			return []jobstep.Attendant{new(witness)}
		}
		w.open()
		go func() {
			assert.Eventually(w, func() bool { return len(w.sup.Steps()) == 1 }, patience, time.Millisecond)
			giveUp()
		}()
		steps, err := w.sup.Recover(ctx)
		require.ErrorIs(w, err, context.Canceled)
		require.Len(w, steps, 1)
		rest, err := w.sup.Recover(w.Context())
		require.NoError(w, err)
		require.Len(w, rest, 1)
		w.proceed()
		for _, step := range append(steps, rest...) {
			assert.Empty(w, w.wait(step).Incomplete)
		}
	},
}

func empty(path string) error { return os.Truncate(path, 0) }

func (w *world) besideState(name string) string {
	return filepath.Join(filepath.Dir(w.statePath()), name)
}

func recordOutlives(w *world, damage func(path string) error, name string) {
	first := w.leaveRecordUnstored()
	require.NoError(w, damage(w.besideState(name)))
	w.wait(w.takeOver())
	assert.JSONEq(w, asJSON(w.T, []supervisor.Record{first}), asJSON(w.T, w.stored()))
}

func stateIsDamaged(w *world, damage func(path string) error) {
	w.open()
	spec := w.script(untilGo + "exit 3")
	spec.Tasks, spec.FirstTask, spec.Note, spec.Time = 2, 4, []byte("mine"), time.Hour
	began := w.start(spec).Status().Start
	w.crash()
	require.NoError(w, damage(w.statePath()))
	step := w.takeOver()
	w.proceed()
	record := w.wait(step)
	assert.Equal(w, "failed [3 3] 4 mine 1h0m0s []", fmt.Sprint(record.State, " ", statuses(record), " ", record.Tasks[0].Task, " ", string(record.Note), " ", record.TimeLimit, " ", record.Incomplete))
	assert.Equal(w, began, record.Start)
	assert.EqualValues(w, os.Geteuid(), record.UID)
	value(w.T, record.Usage, cgroupacct.CPUUser)
}

// leaveRecordUnstored runs a step while the store is down, and crashes.
func (w *world) leaveRecordUnstored() supervisor.Record {
	store := w.cfg.Store
	w.cfg.Store = func(context.Context, supervisor.Record) error {
		assert.Empty(w, w.keepers(), "no process waits for the store")
		return errors.New("down")
	}
	record, err := w.open().Run(w.Context(), w.script("exit 2"))
	require.ErrorContains(w, err, "down")
	w.crash()
	w.cfg.Store = store
	return record
}

func TestDamage(t *testing.T) {
	t.Parallel()
	runEach(t, damageSuite, onProc, withState)
	runEach(t, damageSuite, onFake, withState)
}

func TestStepWithoutAStateEndsWithItsManager(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.open()
	w.start(w.script("trap 'echo saved; exit' TERM; echo $PPID >keeper; echo ready; " + untilGo))
	keeper := w.pidIn("keeper")
	w.awaitFile("0.out", "ready")
	w.sup.Abandon()
	w.awaitFile("0.out", "saved")
	w.eventually("the keeper's end", func() bool { return !isRunning(keeper) })
}

func TestTaskThatAsksToBeTracedRunsOn(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	w.open()
	// It stops for its tracer twice: at the signal, and after the exec.
	for _, then := range []string{`$SIG{USR1} = sub { exit 5 }; kill "USR1", $$; sleep 600`, `exec "/bin/sh", "-c", "exit 5"`} {
		spec := w.script(fmt.Sprintf("exec perl -e 'syscall(%d, 0, 0, 0, 0) == 0 or die; %s'", syscall.SYS_PTRACE, then))
		spec.Time = patience / 2
		record, err := w.sup.Run(t.Context(), spec)
		require.NoError(t, err)
		assert.Equal(t, []int{5}, statuses(record), then)
	}
}

func TestKeeperHoldsNothingOfItsManager(t *testing.T) {
	w := newWorld(t, onProc, withState)
	fd, err := syscall.Open(w.dir+"/lock", syscall.O_CREAT|syscall.O_RDWR, 0o600)
	require.NoError(t, err)
	defer syscall.Close(fd)
	w.open()
	step := w.start(w.script(untilGo))
	keeper := fmt.Sprint("/proc/", w.keepers()[0])
	links, _ := filepath.Glob(keeper + "/fd/*")
	for _, link := range links {
		target, _ := os.Readlink(link)
		assert.False(t, strings.HasSuffix(target, "/lock"), link)
	}
	dir, _ := os.Readlink(keeper + "/cwd")
	assert.Equal(t, "/", dir)
	w.proceed()
	w.wait(step)
}

func TestSteps(t *testing.T) {
	w := newWorld(t, onFake, withState)
	var inProlog []supervisor.Status
	w.open()
	spec := w.script("[ $JOBSTEP_TASK = 3 ] || exit 4; echo $$; exec sleep 600")
	spec.Tasks, spec.FirstTask, spec.Time = 2, 2, time.Hour
	spec.With = []jobstep.Attendant{unruly{"Attend": func() { inProlog = append(inProlog, w.sup.Steps()[0].Status()) }}}
	step := w.start(spec)
	pid := w.pidIn("3.out")
	assert.Equal(t, []supervisor.Status{{
		ID: stepID, Phase: supervisor.Preparing, User: *spec.User, Start: step.Status().Start, Time: time.Hour, TimeLeft: time.Hour,
	}}, inProlog)
	w.eventually("the first exit", func() bool { return step.Status().Tasks[0].Ended })
	require.NoError(t, step.Suspend(t.Context()))
	before := step.Status()
	w.crash()

	w.cfg.WithRecovered = func(supervisor.SavedStep) []jobstep.Attendant { return []jobstep.Attendant{unruly{}} }
	step = w.takeOver()
	require.Equal(t, []*supervisor.Step{step}, w.sup.Steps())
	status := step.Status()
	assert.Equal(t, before, status, "no time passes for a step that is suspended")
	assert.Equal(t, "running true", fmt.Sprint(status.Phase, " ", status.Suspended))
	assert.InDelta(t, time.Hour-patience/2, status.TimeLeft, float64(patience/2-1))
	assert.Equal(t, 4, status.Tasks[0].Status)
	assert.Equal(t, supervisor.TaskStatus{Task: 3, PID: pid, Status: cgroupacct.UnknownStatus}, status.Tasks[1])
	step.Cancel(syscall.SIGKILL, "seen")
	w.wait(step)
	assert.Empty(t, w.sup.Steps())
	assert.Equal(t, supervisor.Removed, step.Status().Phase)
}
