package supervisor_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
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

// endSuite holds wherever the keeper runs, on every kind of accounting.
var endSuite = map[string]func(*world){
	"SolverUnderAScriptGetsTheWholeGrace": func(w *world) {
		w.open()
		spec := w.script(`sh -c "trap 'echo asked; ` + untilGo + `echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done"; echo done`)
		spec.Grace = time.Hour
		step := w.start(spec)
		w.awaitFile("0.out", "ready")
		step.Cancel(syscall.SIGTERM, "preempted")
		w.awaitFile("0.out", "asked")
		w.eventually("the script's end", func() bool { return step.Status().Tasks[0].Ended })
		assert.ErrorContains(w, step.SetTime(w.Context(), time.Hour), "being ended")
		w.proceed()
		record := w.wait(step)
		assert.Contains(w, w.file("0.out"), "saved")
		assert.True(w, record.End.After(record.Tasks[0].End))
		assert.Zero(w, record.LeftoversKilled)
	},

	"StoppedTaskIsContinued": func(w *world) {
		w.open()
		spec := w.script("trap 'echo saved; exit 0' TERM; echo $$ >pid; kill -STOP $$; " + untilGo)
		spec.Grace = time.Hour
		step := w.start(spec)
		pid := w.pidIn("pid")
		w.eventually("its stop", func() bool {
			stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
			return bytes.Contains(stat, []byte(") T "))
		})
		step.Cancel(syscall.SIGTERM, "preempted")
		record := w.wait(step)
		assert.Contains(w, w.file("0.out"), "saved")
		assert.Equal(w, "[0] 1", fmt.Sprint(statuses(record), " ", record.Status()))
	},

	"CompressorMayFinish": func(w *world) {
		w.open()
		spec := w.script("(" + untilGo + "echo whole >result) &")
		spec.Linger = time.Hour
		step := w.start(spec)
		w.eventually("the task's end", func() bool { return step.Status().Phase == supervisor.Draining })
		w.proceed()
		record := w.wait(step)
		assert.Equal(w, "completed 0 whole\n", fmt.Sprint(record.State, " ", record.LeftoversKilled, " ", w.file("result")))
	},

	"FailedStartLeavesNothingBehind": func(w *world) {
		w.open()
		spec := w.script("")
		spec.Command = []string{"./missing"}
		for range 10 { // the child that could not run it may or may not have gone by the kill
			record, err := w.sup.Run(w.Context(), spec)
			require.ErrorIs(w, err, os.ErrNotExist)
			require.Zero(w, record.LeftoversKilled)
		}
	},

	"FirstFailureEndsTheStep": func(w *world) {
		w.open()
		spec := w.script("[ $JOBSTEP_TASK = 1 ] || exec sleep 600; " + untilGo + "exit 7")
		spec.Tasks, spec.KillOnBadExit = 3, true
		step := w.start(spec)
		w.proceed()
		record := w.wait(step)
		assert.Equal(w, "failed: task 1 exited with status 7 [143 7 143] 7", fmt.Sprint(record.State, ": ", record.Cause, " ", statuses(record), " ", record.Status()))
	},

	"WallTimeEndsAWaitForAFIFO": func(w *world) {
		require.NoError(w, syscall.Mkfifo(w.dir+"/fifo", 0o600))
		spec := w.script("cat")
		spec.Input, spec.Time = "fifo", 200*time.Millisecond
		record, err := w.open().Run(w.Context(), spec)
		require.NoError(w, err)
		assert.Equal(w, jobstep.StepTimeout, record.State)
		assert.Empty(w, record.Tasks)
	},

	"TasksShareAFIFO": func(w *world) {
		require.NoError(w, errors.Join(syscall.Mkfifo(w.dir+"/in", 0o600), syscall.Mkfifo(w.dir+"/out", 0o600)))
		spec := w.script("echo ran; exec cat")
		spec.Tasks, spec.Input, spec.Output, spec.Time = 16, "in", "out", patience/4
		printed := make(chan []byte, 1)
		go func() {
			text, _ := os.ReadFile(w.dir + "/out")
			printed <- text
		}()
		go func() { _ = os.WriteFile(w.dir+"/in", []byte("fed\n"), 0) }()
		w.open()
		require.Equal(w, jobstep.StepCompleted, w.run(spec).State)
		text := string(<-printed)
		assert.Equal(w, "16 1", fmt.Sprint(strings.Count(text, "ran\n"), strings.Count(text, "fed\n")))
	},

	"WaitForAFIFOErasesNoErrors": func(w *world) {
		require.NoError(w, errors.Join(syscall.Mkfifo(w.dir+"/0.out", 0o600), syscall.Mkfifo(w.dir+"/1.out", 0o600)))
		require.NoError(w, os.WriteFile(w.dir+"/errors", []byte("earlier\n"), 0o600))
		spec := w.script("echo $JOBSTEP_TASK >&2")
		spec.Tasks, spec.Error = 2, "errors"
		go func() {
			w.file("1.out")
			w.file("0.out")
		}()
		w.open()
		w.run(spec)
		assert.Equal(w, "1\n0\n", w.file("errors"))
	},

	"RequeuedIDHasAnotherStart": func(w *world) {
		w.open()
		assert.NotEqual(w, w.run(w.script("true")).Start, w.run(w.script("true")).Start)
	},
}

func TestEnd(t *testing.T) {
	t.Parallel()
	runEach(t, endSuite, onProc, withState)
	runEach(t, endSuite, onFake, inProcess)
}

func TestWallTimeBoundsOutputThatIsBlocked(t *testing.T) {
	w := newWorld(t, onProc, withState)
	blocked, stdout, err := os.Pipe()
	require.NoError(t, err)
	defer func() { assert.NoError(t, errors.Join(blocked.Close(), stdout.Close())) }()
	spec := w.script("head -c 100000 /dev/zero")
	spec.Output, spec.Stdout, spec.With, spec.Time = "", stdout, []jobstep.Attendant{new(witness)}, time.Second
	w.open()
	record := w.run(spec)
	assert.Equal(t, "timeout [output]", fmt.Sprint(record.State, " ", record.Incomplete))
}

func TestOOMKillInAPipelineThatExitsWithZero(t *testing.T) {
	w := newWorld(t, onFake, withState)
	w.open()
	step := w.start(w.script(untilGo))
	w.fake.Set(stepID, 0, cgroupacct.OOMKills, 1)
	w.proceed()
	record := w.wait(step)
	assert.Equal(t, "out_of_memory [0] 1", fmt.Sprint(record.State, " ", statuses(record), " ", record.Status()))
}

func TestKernelUserIsToldOfAnOOMKill(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	spec := w.script(`"$@" | cat`)
	spec.Command = append(append(spec.Command, "sh"), hog()...)
	spec.Limits.Memory = 32 * mib
	assert.Equal(t, jobstep.StepOutOfMemory, w.run(spec).State)
	assert.Contains(t, w.file("0.out"), "jobstep: step 7.0 ended as out_of_memory")
}

// A solver counts, and writes its count whenever its script is warned and when it is
// ended. Every change is followed by the manager's death.
func checkpointingJob(w *world) {
	const solver = `trap 'echo $i >>checkpoints' USR2; trap 'sleep 0.3; echo last $i >>checkpoints; exit' TERM; echo ready; while :; do i=$((i+1)); sleep 0.05; done`
	require.NoError(w, os.WriteFile(w.dir+"/solver", []byte(solver), 0o644))
	w.open()
	spec := w.script(`trap 'kill -USR2 $!' USR1; sh solver & while ! wait; do :; done`)
	spec.Time, spec.Warning, spec.WarnAt, spec.Grace = 3*time.Hour, syscall.SIGUSR1, time.Hour, time.Hour
	step := w.start(spec)
	w.awaitFile("0.out", "ready")
	leave := func(left time.Duration) {
		status := step.Status()
		require.NoError(w, step.SetTime(w.Context(), status.Time-status.TimeLeft+left))
	}
	awaitCheckpoints := func(count int) {
		w.eventually("a checkpoint", func() bool { return strings.Count(w.file("checkpoints"), "\n") == count })
	}

	leave(spec.WarnAt + 300*time.Millisecond)
	w.crash()
	awaitCheckpoints(1)

	step = w.takeOver()
	require.NoError(w, step.Suspend(w.Context()))
	leave(spec.WarnAt + 300*time.Millisecond)
	w.crash()
	time.Sleep(500 * time.Millisecond)
	step = w.takeOver()
	assert.Greater(w, step.Status().TimeLeft, spec.WarnAt, "the clock stands")
	require.NoError(w, step.Resume(w.Context()))
	w.crash()
	awaitCheckpoints(2)

	step = w.takeOver()
	require.NoError(w, step.Suspend(w.Context()))
	leave(2 * time.Second)
	limit := step.Status().Time
	require.NoError(w, step.Resume(w.Context()))
	w.crash()
	w.awaitFile("0.out", "ended as timeout")
	if len(w.stored()) == 0 { // unless the machine is so slow that the last manager saw it
		w.wait(w.takeOver())
	}
	record := w.stored()[0]
	assert.Regexp(w, `^\d+\n\d+\nlast \d+\n$`, w.file("checkpoints"))
	assert.Equal(w, jobstep.StepTimeout, record.State)
	assert.Equal(w, limit, record.TimeLimit)
	assert.GreaterOrEqual(w, record.Suspended, 500*time.Millisecond)
}

func TestCheckpointingJob(t *testing.T) { checkpointingJob(newWorld(t, onFake, withState)) }

func TestKernelCheckpointingJob(t *testing.T) { checkpointingJob(kernelWorld(t)) }

func TestKernelElapsedTimeIgnoresTheNodesClock(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	spec := w.script(untilGo)
	spec.Time = time.Hour
	w.start(spec)
	w.crash()
	later := syscall.NsecToTimeval(time.Now().Add(24 * time.Hour).UnixNano())
	require.NoError(t, syscall.Settimeofday(&later))
	step := w.takeOver()
	assert.Greater(t, step.Status().TimeLeft, time.Hour-patience)
	w.proceed()
	record := w.wait(step)
	assert.Equal(t, jobstep.StepCompleted, record.State)
	assert.Less(t, record.Elapsed(), patience)
}

func TestKernelPidsPeakOfOneProcess(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	spec := w.script("exec sleep 0.1")
	spec.Limits.Pids = 1
	assert.EqualValues(t, 1, value(t, w.run(spec).Usage, cgroupacct.PidsPeak))
	spec.Tasks = 2
	_, err := w.sup.Run(t.Context(), spec)
	assert.ErrorIs(t, err, syscall.EAGAIN)
}

func TestSamplesSurviveACrashOnce(t *testing.T) {
	w := newWorld(t, onFake, withState)
	w.cfg.SaveInterval = time.Hour
	var stop func()
	var sampler *jobstep.Sampler
	newSampler := func(supervisor.SavedStep) []jobstep.Attendant {
		sink, err := jobstep.OpenJSONL(jobstep.JSONLConfig{Path: w.dir + "/profile"})
		require.NoError(t, err)
		sampler, err = jobstep.NewSampler(jobstep.SamplerConfig{
			Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: w.node}}, Sink: sink, Interval: 10 * time.Millisecond,
		})
		require.NoError(t, err)
		stop = func() { assert.NoError(t, errors.Join(sampler.Close(), sink.Close())) }
		return []jobstep.Attendant{sampler}
	}
	w.cfg.WithRecovered = newSampler
	w.open()
	spec := w.script(untilGo)
	spec.With = newSampler(supervisor.SavedStep{})
	w.start(spec)
	w.eventually("the last save", func() bool { return strings.Contains(w.state(), `"task_states"`) })
	w.fake.SetMemory(stepID, 0, 200*mib)
	w.fake.Set(stepID, 0, cgroupacct.CPUUser, uint64(time.Second))
	w.awaitFile("profile", fmt.Sprintf(`"cpu_user_nanoseconds":%d`, time.Second))
	w.fake.SetMemory(stepID, 0, mib)
	w.crash()
	stop()

	w.fake.Set(stepID, 0, cgroupacct.CPUUser, uint64(3*time.Second))
	step := w.takeOver()
	w.proceed()
	record := w.wait(step)
	stop()
	assert.EqualValues(t, 200*mib, record.Stats[cgroupacct.MemoryRSS.Name].Max)
	assert.Empty(t, record.Incomplete)
	var sum uint64
	for line := range strings.Lines(w.file("profile")) {
		var sample jobstep.Sample
		require.NoError(t, json.Unmarshal([]byte(line), &sample))
		if delta, _ := sample.Delta.Get(cgroupacct.CPUUser); sample.Task == 0 {
			sum += delta
		}
	}
	assert.EqualValues(t, 3*time.Second, sum)
}

type noLicence struct{}

func (noLicence) Name() string { return "licences" }

func (noLicence) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	return nil, errors.New("none is free")
}

func TestUserIsToldOfAPrologThatFailed(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.cfg.With = []jobstep.Attendant{noLicence{}}
	require.NoError(t, os.WriteFile(w.dir+"/0.out", []byte("earlier\n"), 0o644))
	_, err := w.open().Start(t.Context(), w.script("echo ran"))
	require.Error(t, err)
	assert.Regexp(t, "^earlier\njobstep: step 7.0 ended as failed: .*licences: none is free\n$", w.file("0.out"))
}

func TestUserIsToldOfAWarningThatKilled(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.open()
	spec := w.script("exec sleep 600")
	spec.Time, spec.WarnAt, spec.Warning = time.Hour, time.Hour-time.Millisecond, syscall.SIGUSR1
	assert.Equal(t, jobstep.StepFailed, w.run(spec).State)
	assert.Contains(t, w.file("0.out"), "did not handle SIGUSR1, the warning")
}

func TestSampledPeakSurvivesACrash(t *testing.T) {
	w := newWorld(t, onProc, withState)
	w.cfg.SaveInterval = time.Hour
	var sampler *jobstep.Sampler
	newSampler := func(supervisor.SavedStep) []jobstep.Attendant {
		made, err := jobstep.NewSampler(jobstep.SamplerConfig{
			Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: w.node}}, Interval: 10 * time.Millisecond,
		})
		require.NoError(t, err)
		t.Cleanup(func() { _ = made.Close() })
		sampler = made
		return []jobstep.Attendant{made}
	}
	w.cfg.WithRecovered = newSampler
	w.open()
	spec := w.script("")
	spec.Command, spec.OpenStdin = workload.Command("input", "touch=32", "sleep").Args, true
	spec.Tasks, spec.With = 2, newSampler(supervisor.SavedStep{})
	step := w.start(spec)
	w.eventually("the last save", func() bool { return strings.Contains(w.state(), `"task_states"`) })
	for task := range 2 {
		require.NoError(t, step.CloseInput(w.Context(), task))
	}
	w.eventually("a sample of both", func() bool {
		summary, _ := sampler.Summary(stepID)
		peak, _ := summary.Usage.Get(cgroupacct.MemoryPeak)
		return peak >= 64*mib
	})
	tasks := step.Status().Tasks
	require.NoError(t, sampler.Close()) // which waits for the reading's checkpoint
	w.crash()
	for _, task := range tasks {
		require.NoError(t, syscall.Kill(task.PID, syscall.SIGKILL))
		w.eventually("the task's end", func() bool { return !isRunning(task.PID) })
	}

	peak, _ := w.wait(w.takeOver()).Usage.Get(cgroupacct.MemoryPeak)
	assert.GreaterOrEqual(t, peak, uint64(64*mib))
}
