package supervisor_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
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

func jobSpec(mainStep string) supervisor.JobSpec {
	return supervisor.JobSpec{ID: "7", User: supervisor.CurrentUser(), MainStep: mainStep}
}

func (w *world) startJob(spec supervisor.JobSpec) *supervisor.Job {
	w.Helper()
	job, err := w.sup.StartJob(w.Context(), spec)
	require.NoError(w, err)
	return job
}

// scriptNamed is a step of job 7 that prints to NAME.out.
func (w *world) scriptNamed(name, text string) supervisor.Spec {
	spec := w.script(text)
	spec.ID, spec.User, spec.Output = jobstep.MustStepID("7."+name), nil, "%s.out"
	return spec
}

func (w *world) startIn(job *supervisor.Job, name, text string) *supervisor.Step {
	w.Helper()
	step, err := job.Start(w.Context(), w.scriptNamed(name, text))
	require.NoError(w, err)
	return step
}

// waitForJob also checks that the job's record was stored once, and last.
func (w *world) waitForJob(job *supervisor.Job) supervisor.Record {
	w.Helper()
	ctx, cancel := context.WithTimeout(w.Context(), patience)
	defer cancel()
	record, err := job.Wait(ctx)
	require.NoError(w, err)
	return w.checkStoredLast(record)
}

func (w *world) checkStoredLast(record supervisor.Record) supervisor.Record {
	stored := w.stored()
	for i, other := range stored {
		assert.Equal(w, i == len(stored)-1, other.Job != nil, "record %d is of %s", i, other.Step)
	}
	assert.Equal(w, "7.whole-job", record.Step.String())
	return record
}

func (w *world) takeOverJob() *supervisor.Job {
	w.Helper()
	_, err := w.open().Recover(w.Context())
	require.NoError(w, err)
	require.Len(w, w.sup.Jobs(), 1)
	return w.sup.Jobs()[0]
}

// takeOverEndedJob is for one that may be removed before Recover has returned.
func (w *world) takeOverEndedJob() supervisor.Record {
	w.Helper()
	_, err := w.open().Recover(w.Context())
	require.NoError(w, err)
	w.eventually("the job should be removed", func() bool { return len(w.sup.Jobs()) == 0 })
	stored := w.stored()
	return w.checkStoredLast(stored[len(stored)-1])
}

func outcomes(record supervisor.Record) string {
	return fmt.Sprint(record.State, " ", record.Status(), " ", record.Job.Steps)
}

// jobSuite runs with any accounting, and with or without a state directory.
var jobSuite = map[string]func(*world){
	"EndsWithItsMainStep": func(w *world) {
		ofJob, ofSteps := new(witness), new(witness)
		w.cfg.WithJobs, w.cfg.With = []jobstep.Attendant{ofJob}, []jobstep.Attendant{ofSteps}
		w.open()
		job := w.startJob(jobSpec("batch"))
		assert.Empty(w, ofSteps.history())
		w.startIn(job, "batch", untilGo+"exit 3")
		w.wait(w.startIn(job, "0", "true"))
		left := w.startIn(job, "1", "sleep 1000")
		assert.Len(w, w.sup.Steps(), 2)
		w.proceed()

		record := w.waitForJob(job)
		assert.Equal(w, "failed 3 [{7.batch failed 3} {7.0 completed 0} {7.1 cancelled 143}]", outcomes(record))
		assert.Equal(w, "step batch: task 0 exited with status 3", record.Cause)
		assert.Equal(w, "its job ended: its main step is over", w.wait(left).Cause)
		assert.Equal(w, "attend, running, summarize, end", ofJob.history())
		assert.EqualValues(w, 4*5, value(w.T, record.Usage, witnessed), "of three steps and the job")
		assert.Empty(w, record.Incomplete)
		assert.Contains(w, record.String(), "Steps completed: 1 of 3; not batch (failed), 1 (cancelled).")

		_, err := job.Start(w.Context(), w.scriptNamed("2", "true"))
		assert.ErrorIs(w, err, supervisor.ErrJobEnded)
	},

	"WithoutAMainStepLastsUntilEnd": func(w *world) {
		w.open()
		job := w.startJob(jobSpec(""))
		w.wait(w.startIn(job, "0", "exit 2"))
		w.run(w.scriptNamed("0", "true")) // by its id alone
		assert.Equal(w, supervisor.Running, job.Status().Phase)
		require.NoError(w, job.End(w.Context()))
		assert.Equal(w, "failed 2 [{7.0 failed 2} {7.0 completed 0}]", outcomes(w.waitForJob(job)))
	},

	"SignalAndCancelReachEveryStep": func(w *world) {
		w.open()
		job := w.startJob(jobSpec("batch"))
		for _, name := range []string{"batch", "0"} {
			w.startIn(job, name, "trap 'echo warned' USR1; trap 'exit 5' TERM; echo ready; "+untilGo)
			w.awaitFile(name+".out", "ready")
		}
		require.NoError(w, job.Signal(w.Context(), syscall.SIGUSR1))
		w.awaitFile("batch.out", "warned")
		w.awaitFile("0.out", "warned")
		job.Cancel(syscall.SIGTERM, "by its user")
		record := w.waitForJob(job)
		assert.Equal(w, "cancelled 5 [{7.batch cancelled 5} {7.0 cancelled 5}]", outcomes(record))
		assert.Equal(w, "by its user", record.Cause)
	},

	"MainStepThatCannotStartFailsIt": func(w *world) {
		w.open()
		for _, spoil := range []func(*supervisor.Spec){
			func(spec *supervisor.Spec) { spec.Command = []string{"no-such-program"} },
			func(spec *supervisor.Spec) { spec.Tasks = -1 },
			func(spec *supervisor.Spec) {
				spec.With = []jobstep.Attendant{&witness{attendErr: errors.New("no GPU")}}
			},
		} {
			job, spec := w.startJob(jobSpec("batch")), w.scriptNamed("batch", "true")
			spoil(&spec)
			_, err := job.Start(w.Context(), spec)
			require.Error(w, err)
			record, err := job.Wait(w.Context())
			require.NoError(w, err)
			assert.Equal(w, jobstep.StepFailed, record.State)
			assert.Equal(w, cgroupacct.UnknownStatus, record.Status())
			assert.Regexp(w, "no-such-program|not -1|no GPU", record.Cause)
		}
	},

	"RefusesWhatIsNotItsOwn": func(w *world) {
		w.open()
		failing := jobSpec("")
		failing.With = []jobstep.Attendant{&witness{attendErr: errors.New("bad node")}}
		_, err := w.sup.StartJob(w.Context(), failing)
		assert.EqualError(w, err, "supervisor: start job 7: witness: bad node")

		job := w.startJob(jobSpec(""))
		_, err = w.sup.StartJob(w.Context(), jobSpec(""))
		assert.ErrorIs(w, err, fs.ErrExist)
		for want, spoil := range map[string]func(*supervisor.Spec){
			`begin with "7."`:  func(spec *supervisor.Spec) { spec.ID = jobstep.MustStepID("8.0") },
			"is for jobs":      func(spec *supervisor.Spec) { spec.ID = jobstep.MustStepID("7.whole-job") },
			"its user is 4242": func(spec *supervisor.Spec) { spec.User = &jobstep.User{UID: 4242} },
			"LeaderJob":        func(spec *supervisor.Spec) { spec.LeaderJob = "6" },
		} {
			spec := w.scriptNamed("0", "true")
			spoil(&spec)
			_, err := job.Start(w.Context(), spec)
			assert.ErrorContains(w, err, want)
		}
		require.NoError(w, job.End(w.Context()))
		assert.Equal(w, "completed 0 []", outcomes(w.waitForJob(job)))
	},
}

var jobRecoverSuite = map[string]func(*world){
	"IsFoundWithAndWithoutAStep": func(w *world) {
		last := new(witness)
		w.cfg.With = []jobstep.Attendant{new(witness)}
		w.open()
		spec := jobSpec("")
		spec.Note = []byte("ours")
		job := w.startJob(spec)
		w.wait(w.startIn(job, "0", "true"))
		w.crash()

		job = w.takeOverJob()
		assert.Equal(w, "ours", string(job.Note()))
		w.startIn(job, "1", untilGo)
		require.NoError(w, w.sup.Close())
		require.NoError(w, w.node.Close())

		w.cfg.WithJobs = []jobstep.Attendant{last}
		job = w.takeOverJob()
		assert.True(w, last.step.Recovered)
		step := job.Steps()[0]
		w.proceed()
		w.wait(step)
		require.NoError(w, job.End(w.Context()))
		record := w.waitForJob(job)
		assert.Equal(w, "completed 0 [{7.0 completed 0} {7.1 completed 0}]", outcomes(record))
		assert.EqualValues(w, 3*5, value(w.T, record.Usage, witnessed))
		assert.Empty(w, record.Incomplete)
	},

	"EndsWithoutAManager": func(w *world) {
		w.open()
		job := w.startJob(jobSpec("batch"))
		w.startIn(job, "batch", untilGo)
		w.startIn(job, "0", "echo $$; exec sleep 1000")
		pid := w.pidIn("0.out")
		w.crash()
		w.proceed()
		w.eventually("the other step should end", func() bool { return !isRunning(pid) })
		assert.Equal(w, "completed 0 [{7.batch completed 0} {7.0 cancelled 143}]", outcomes(w.takeOverEndedJob()))
	},

	"WarnsItsStepsByItsOwnTime": func(w *world) {
		w.open()
		spec := jobSpec("0")
		spec.Time = 10 * time.Hour
		job := w.startJob(spec)
		start := func(name string) *supervisor.Step {
			step := w.scriptNamed(name, "trap 'echo warned' USR1; echo ready; "+untilGo)
			step.Warning, step.WarnAt = syscall.SIGUSR1, 2*time.Hour
			defer w.awaitFile(name+".out", "ready")
			return w.start(step)
		}
		start("0")
		require.NoError(w, job.SetTime(w.Context(), time.Hour))
		w.awaitFile("0.out", "ready\nwarned\n")
		start("late")
		w.proceed()
		assert.Equal(w, jobstep.StepCompleted, w.waitForJob(job).State)
		assert.Equal(w, "ready\nwarned\n", w.file("0.out"))
		assert.NotContains(w, w.file("late.out"), "warned", "it could not have handled the signal yet")
	},

	"WarnsItsStepsOfAFirstLimitThatIsNear": func(w *world) {
		w.open()
		job := w.startJob(jobSpec("0"))
		step := w.scriptNamed("0", "trap 'echo warned' USR1; echo ready; "+untilGo)
		step.Warning, step.WarnAt = syscall.SIGUSR1, 2*time.Hour
		w.start(step)
		w.awaitFile("0.out", "ready")
		require.NoError(w, job.SetTime(w.Context(), time.Hour))
		w.awaitFile("0.out", "ready\nwarned\n")
		w.proceed()
		assert.Equal(w, jobstep.StepCompleted, w.waitForJob(job).State)
	},

	"RunsOutOfTimeWithoutAManager": func(w *world) {
		// On a loaded machine the time may be over before the step has started.
		for limit := time.Second; ; limit *= 3 {
			w.open()
			spec := jobSpec("")
			spec.Time, spec.Grace = limit, -1
			job := w.startJob(spec)
			step, err := job.Start(w.Context(), w.scriptNamed("0", "exec sleep 1000"))
			var tasks []supervisor.TaskStatus
			if err == nil {
				tasks = step.Status().Tasks
			}
			if len(tasks) == 0 || job.Status().TimeLeft < limit/3 {
				w.waitForJob(job)
				w.crash()
				w.records = nil
				continue
			}
			w.crash()
			w.eventually("the step should end", func() bool { return !isRunning(tasks[0].PID) })
			record := w.takeOverEndedJob()
			assert.Equal(w, "timeout 137 [{7.0 timeout 137}]", outcomes(record))
			assert.Equal(w, limit, record.TimeLimit)
			return
		}
	},

	"TimeCanBeChanged": func(w *world) {
		w.open()
		spec := jobSpec("batch")
		spec.Time = time.Hour
		job := w.startJob(spec)
		w.startIn(job, "batch", "exec sleep 1000")
		require.Error(w, job.SetTime(w.Context(), -time.Second))
		require.NoError(w, job.SetTime(w.Context(), 2*time.Hour))
		w.crash()

		job = w.takeOverJob()
		assert.Equal(w, 2*time.Hour, job.Status().Time)
		require.NoError(w, job.SetTime(w.Context(), time.Millisecond))
		record := w.waitForJob(job)
		assert.Equal(w, "timeout 143 [{7.batch timeout 143}]", outcomes(record))
		assert.Equal(w, time.Millisecond, record.TimeLimit)
		assert.Equal(w, "jobstep: step 7.batch ended as timeout: its job ended: the wall time of 1ms ran out\n", w.file("batch.out"))
		assert.Error(w, job.SetTime(w.Context(), time.Hour))
	},

	"IsLostIfItsMainStepNeverComes": func(w *world) {
		w.open()
		w.startJob(jobSpec("batch"))
		w.crash()
		record := w.takeOverEndedJob()
		assert.Equal(w, "lost -1 []", outcomes(record))
		assert.Contains(w, record.Cause, "before the job's main step")
	},

	"StepsEndWithItsKeeper": func(w *world) {
		w.open()
		job := w.startJob(jobSpec(""))
		keepers := w.keepers()
		require.Len(w, keepers, 1)
		w.startIn(job, "0", "exec sleep 1000")
		require.NoError(w, syscall.Kill(keepers[0], syscall.SIGKILL))
		assert.Equal(w, "lost 143 [{7.0 lost 143}]", outcomes(w.waitForJob(job)))
	},

	"SaysThatItsListOfStepsWasLost": func(w *world) {
		w.open()
		w.wait(w.startIn(w.startJob(jobSpec("")), "0", "exit 1"))
		w.crash()
		for _, name := range []string{"steps.jsonl", "state.json"} {
			require.NoError(w, os.Remove(filepath.Join(w.cfg.StateDir, "step_7.whole-job", name)))
		}
		job := w.takeOverJob()
		require.NoError(w, job.End(w.Context()))
		record := w.waitForJob(job)
		assert.Equal(w, "lost -1 []", outcomes(record))
		assert.Equal(w, []string{"steps"}, record.Incomplete)
	},
}

// login is a process that is no part of any job.
func (w *world) login() (pid int) {
	cmd := exec.Command("sleep", "1000")
	require.NoError(w, cmd.Start())
	w.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return cmd.Process.Pid
}

// slowProlog sends on turn when it begins, and again before it ends.
type slowProlog struct{ turn chan struct{} }

func (slowProlog) Name() string { return "slow" }

func (p slowProlog) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	p.turn <- struct{}{}
	p.turn <- struct{}{}
	return nil, nil
}

var jobCgroupSuite = map[string]func(*world){
	"SuspendsAsOne": func(w *world) {
		w.open()
		spec := jobSpec("batch")
		spec.Time = time.Hour
		job := w.startJob(spec)
		w.startIn(job, "batch", untilGo)
		w.startIn(job, "0", "sleep 1000")
		areFrozen := func(want bool) {
			for _, step := range job.Steps() {
				cgroup, _ := step.Accounting()
				isFrozen, err := cgroup.Suspended()
				require.NoError(w, err)
				assert.Equal(w, []bool{want, want}, []bool{isFrozen, step.Status().Suspended}, step.ID())
			}
		}
		require.NoError(w, job.Suspend(w.Context()))
		areFrozen(true)
		left := job.Status().TimeLeft
		w.crash()

		job = w.takeOverJob()
		_, err := job.Start(w.Context(), w.scriptNamed("1", "true"))
		assert.ErrorIs(w, err, cgroupacct.ErrSuspended)
		assert.ErrorIs(w, job.Steps()[0].Resume(w.Context()), cgroupacct.ErrSuspended)
		assert.ErrorIs(w, job.Adopt(w.Context(), w.login()), cgroupacct.ErrSuspended)
		areFrozen(true)
		assert.Equal(w, left, job.Status().TimeLeft)
		require.NoError(w, job.Resume(w.Context()))
		areFrozen(false)
		w.proceed()
		record := w.waitForJob(job)
		assert.Equal(w, jobstep.StepCompleted, record.State)
		assert.Positive(w, record.Suspended)
	},

	"StepThatIsBeingPreparedMissesNothing": func(w *world) {
		w.open()
		job, slow := w.startJob(jobSpec("")), w.scriptNamed("1", "exec sleep 1000")
		running := w.startIn(job, "0", "sleep 1000")
		prolog := slowProlog{make(chan struct{})}
		slow.With = []jobstep.Attendant{prolog}
		go func() { _, _ = w.sup.Run(w.Context(), slow) }() // its record tells
		<-prolog.turn

		brief, cancel := context.WithTimeout(w.Context(), 200*time.Millisecond)
		defer cancel()
		require.Error(w, job.Suspend(brief))
		w.eventually("the job should run on", func() bool { return !running.Status().Suspended && !job.Status().Suspended })

		job.Cancel(syscall.SIGTERM, "enough")
		w.wait(running)
		<-prolog.turn
		w.waitForJob(job)
		for _, record := range w.stored() {
			assert.Equal(w, jobstep.StepCancelled, record.State, record.Step)
		}
		assert.Len(w, w.stored(), 3)
	},

	"AdoptedProcessEndsWithIt": func(w *world) {
		w.open()
		job, pid := w.startJob(jobSpec("")), w.login()
		require.NoError(w, job.Adopt(w.Context(), pid))
		w.crash()
		job = w.takeOverJob()
		assert.True(w, isRunning(pid))
		require.NoError(w, job.End(w.Context()))
		record := w.waitForJob(job)
		assert.False(w, isRunning(pid))
		assert.Equal(w, "completed 0 []", outcomes(record))
		assert.Empty(w, record.Incomplete)
		value(w.T, record.Job.Adopted, cgroupacct.MemoryPeak)
		assert.ErrorIs(w, job.Adopt(w.Context(), w.login()), supervisor.ErrJobEnded)
	},

	"ProcessAttachedToALoneStepSpoilsNoStatus": func(w *world) {
		w.open()
		step := w.start(w.script(untilGo))
		cgroup, _ := step.Accounting()
		require.NoError(w, cgroup.Attach(w.Context(), 9, w.login()))
		w.proceed()
		record := w.wait(step)
		assert.Empty(w, record.Incomplete)
		assert.Zero(w, record.Status())
		assert.Equal(w, []bool{false, true}, []bool{record.Tasks[0].Adopted, record.Tasks[1].Adopted})
	},

	"SamplerMayAttendIt": func(w *world) {
		w.open()
		sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: w.node}}})
		require.NoError(w, err)
		defer sampler.Close()
		spec := jobSpec("batch")
		spec.With = []jobstep.Attendant{sampler}
		job := w.startJob(spec)
		w.startIn(job, "batch", "true")
		record := w.waitForJob(job)
		assert.Equal(w, "completed 0 [{7.batch completed 0}]", outcomes(record))
		assert.Empty(w, record.Incomplete)
	},

	"LimitAndUsageOutlastStepsAndManagers": func(w *world) {
		w.open()
		spec := jobSpec("")
		spec.Limits = cgroupacct.Limits{Memory: 64 * mib, Pids: 200}
		w.startJob(spec)
		dirs := w.node.Dirs()
		w.crash()
		w.sweep(dirs)

		job, greedy := w.takeOverJob(), w.scriptNamed("0", untilGo+`exec "$@"`)
		greedy.Command = append(append(greedy.Command, "sh"), hog()...)
		step, err := job.Start(w.Context(), greedy)
		require.NoError(w, err)
		if os.Getenv("KERNEL_LAB") != "v2" {
			cgroup, _ := step.Accounting()
			_, err = cgroup.ReadControl("pids.max")
			assert.NoError(w, err, "the step must follow its job into that hierarchy")
		}
		if w.fake != nil {
			w.fake.SetMemory(greedy.ID, 0, 64*mib)
			w.fake.OOMKill(greedy.ID, 0)
		} else {
			w.proceed()
		}
		w.wait(step)
		require.NoError(w, job.End(w.Context()))
		record := w.waitForJob(job)
		assert.Equal(w, "out_of_memory 137 [{7.0 out_of_memory 137}]", outcomes(record))
		assert.InDelta(w, 64*mib, value(w.T, record.Usage, cgroupacct.MemoryPeak), 2*mib)
		assert.EqualValues(w, 1, value(w.T, record.Usage, cgroupacct.OOMKills))
		assert.Contains(w, record.String(), "Memory efficiency: ")
	},
}

func TestJobs(t *testing.T) {
	t.Parallel()
	runEach(t, jobSuite, onProc, withoutState)
	runEach(t, jobSuite, onFake, withState)
	runEach(t, jobRecoverSuite, onProc, withState)
	runEach(t, jobRecoverSuite, onFake, withState)
	runEach(t, jobCgroupSuite, onFake, withState)
}

func TestKernelJobs(t *testing.T) {
	needKernelLab(t)
	for _, suite := range []map[string]func(*world){jobSuite, jobRecoverSuite, jobCgroupSuite} {
		runEach(t, suite, onKernel, withState)
	}
}

func TestKernelJobOutlivesALoginThatRunsOutOfMemory(t *testing.T) {
	needKernelLab(t)
	w := newWorld(t, onKernel, withState)
	w.open()
	spec := jobSpec("")
	spec.Limits.Memory = 64 * mib
	job := w.startJob(spec)
	login := exec.Command("sh", append([]string{"-c", untilGo + `exec "$@"`, "sh"}, hog()...)...)
	login.Dir = w.dir
	require.NoError(t, login.Start())
	defer func() { _ = login.Process.Kill() }()
	require.NoError(t, job.Adopt(t.Context(), login.Process.Pid))
	w.proceed()
	require.EqualError(t, login.Wait(), "signal: killed")
	require.NoError(t, job.End(t.Context()))
	record := w.waitForJob(job)
	assert.Equal(t, jobstep.StepOutOfMemory, record.State, record.Cause)
	assert.Empty(t, record.Incomplete)
}

func TestJobNeedsAKeeperProcess(t *testing.T) {
	w := newWorld(t, onProc, inProcess)
	_, err := w.open().StartJob(t.Context(), jobSpec(""))
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

// As root it runs itself again without that.
func TestJobOfAnotherUserOnTheFake(t *testing.T) {
	if os.Geteuid() == 0 {
		if inKernelLab() {
			t.Skip("the guest's /lab is root's alone")
		}
		cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run", "^"+t.Name()+"$", "-test.v")
		cmd.Dir, cmd.Env = "/", []string{"PATH=" + os.Getenv("PATH")}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Contains(t, string(out), "--- PASS")
		return
	}
	w := newWorld(t, onFake, withState)
	w.open()
	spec := jobSpec("batch")
	spec.User, spec.PrivateTmp = &jobstep.User{UID: 4242, GID: 4243, Groups: []uint32{4244}}, true
	job := w.startJob(spec)
	w.startIn(job, "batch", untilGo+"echo ran")
	assert.Contains(t, strings.Join(w.fake.Cgroups(), " "), "uid_4242/job_7/step_batch")
	w.proceed()
	record := w.waitForJob(job)
	assert.Equal(t, "completed 0 [{7.batch completed 0}]", outcomes(record))
	assert.Equal(t, []uint32{4242, 4243}, []uint32{record.UID, record.GID})
	assert.Equal(t, "ran\n", w.file("batch.out"))
}

func goldenJobRecord(t *testing.T) (record supervisor.Record) {
	data, err := os.ReadFile("testdata/golden/job-record-v1.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &record))
	again, err := json.Marshal(record)
	require.NoError(t, err)
	assert.JSONEq(t, string(data), string(again))
	return record
}

func TestJobRecordShowsEfficiency(t *testing.T) {
	const want = "Steps completed: 1 of 2; not 0 (failed).\nCPU efficiency: 25.0%% (%d.000 of %d.000 core-seconds)\nMemory efficiency: 12.5%% (a peak of %s in %s)"
	record := goldenJobRecord(t)
	assert.Contains(t, record.String(), fmt.Sprintf(want, 20, 80, jobstep.Size(128*mib), jobstep.Size(1024*mib)))

	other := goldenJobRecord(t)
	other.Host, other.Job.Status = "n2", 4
	merged, err := supervisor.Merge(record, other)
	require.NoError(t, err)
	assert.Equal(t, 4, merged.Status())
	assert.Contains(t, merged.String(), fmt.Sprintf(want, 40, 160, jobstep.Size(256*mib), jobstep.Size(2048*mib)))

	record.Limits = cgroupacct.Limits{CPUs: []int{0, 1}, CPUQuota: 1.25}
	assert.Contains(t, record.String(), "CPU efficiency: 80.0%")
	assert.NotContains(t, record.String(), "Memory efficiency")
	record.Usage = jobstep.Usage{}
	assert.NotContains(t, record.String(), "efficiency", "what was not measured is not 0%")
}

// The node has restarted since, so the steps' own figures are all that is left.
func TestGoldenJobState(t *testing.T) {
	w := newWorld(t, onFake, withState)
	require.NoError(t, os.CopyFS(filepath.Join(w.cfg.StateDir, "step_7.whole-job"), os.DirFS("testdata/golden/job-state-v2")))
	require.NoError(t, os.Chmod(w.cfg.StateDir, 0o700))
	record := w.takeOverEndedJob()
	assert.Equal(t, "lost 3 [{7.batch failed 3} {7.0 completed 0}]", outcomes(record))
	assert.EqualValues(t, 30, value(t, record.Usage, cgroupacct.CPUUser))
	assert.EqualValues(t, 4096, value(t, record.Usage, cgroupacct.MemoryPeak))
	assert.Equal(t, []string{"accounting", "nfs"}, record.Incomplete)
}
