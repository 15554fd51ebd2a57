package supervisor_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// unruly does what it is told in each of its methods, and heeds no context.
type unruly map[string]func()

func (a unruly) in(method string) {
	if work := a[method]; work != nil {
		work()
	}
}

func (unruly) Name() string { return "unruly" }

func (a unruly) Attend(context.Context, jobstep.AttendedStep) (jobstep.Attendance, error) {
	a.in("Attend")
	return a, nil
}

func (a unruly) TaskStarted(jobstep.TaskStart)                                     { a.in("TaskStarted") }
func (a unruly) TaskExited(jobstep.TaskExit)                                       { a.in("TaskExited") }
func (a unruly) Output(context.Context, int, jobstep.OutputStream, uint64, []byte) { a.in("Output") }
func (a unruly) Running()                                                          { a.in("Running") }
func (a unruly) Suspended()                                                        { a.in("Suspended") }
func (a unruly) Resumed()                                                          { a.in("Resumed") }

func (a unruly) State() ([]byte, error) {
	a.in("State")
	return nil, nil
}

func (a unruly) Summarize(context.Context) (jobstep.Summary, error) {
	a.in("Summarize")
	return jobstep.Summary{}, nil
}

func (a unruly) End(context.Context) error {
	a.in("End")
	return nil
}

type hurried struct{ unruly }

func (hurried) Timeout() time.Duration { return time.Second }

func TestNoAttendantCanHoldAStep(t *testing.T) {
	t.Parallel()
	hung := make(chan struct{})
	t.Cleanup(func() { close(hung) })
	for how, misbehave := range map[string]func(){"hangs": func() { <-hung }, "panics": func() { panic("oops") }} {
		for _, method := range []string{"Attend", "State", "TaskStarted", "Running", "Suspended", "Resumed", "Output", "TaskExited", "Summarize", "End"} {
			t.Run(method+" "+how, func(t *testing.T) {
				w := newWorld(t, onFake, withState)
				var told atomic.Int32
				w.cfg.CleanUpFailed = func(jobstep.StepID, error) { told.Add(1) }
				other := new(witness)
				w.cfg.With = []jobstep.Attendant{other, hurried{unruly{method: misbehave}}}
				step, err := w.open().Start(t.Context(), w.script("echo hello; "+untilGo))
				var record supervisor.Record
				if err == nil {
					require.NoError(t, errors.Join(step.Suspend(t.Context()), step.Resume(t.Context())))
					w.proceed()
					record, err = step.Wait(t.Context())
					assert.Equal(t, jobstep.StepCompleted, record.State)
				}
				assert.Regexp(t, "end$", other.history())
				assert.Equal(t, method == "End", told.Load() == 1)

				switch method {
				case "Attend", "End":
					failure, isAttendants := errors.AsType[*supervisor.AttendantError](err)
					require.True(t, isAttendants, err)
					assert.Regexp(t, "^unruly: (no answer within 1s|panic: oops)", failure.Error())
				case "State": // which matters only to the next manager
					require.NoError(t, err)
				default:
					require.NoError(t, err)
					assert.Equal(t, []string{"unruly"}, record.Incomplete)
				}
			})
		}
	}
}

func TestPrologThatComesBackTooLateIsUndone(t *testing.T) {
	w := newWorld(t, onProc, withoutState)
	ctx, giveUp := context.WithCancel(t.Context())
	late, ended := make(chan struct{}), make(chan struct{})
	w.cfg.With = []jobstep.Attendant{unruly{"Attend": func() { giveUp(); <-late }, "End": func() { close(ended) }}}
	_, err := w.open().Start(ctx, w.script("echo ran"))
	require.ErrorIs(t, err, context.Canceled)
	close(late)
	<-ended
	assert.Empty(t, w.file("0.out"))
}

// pacer is an observer that the tasks wait for.
type pacer struct {
	hurried
	control *jobstep.StepControl
}

func (a pacer) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	*a.control = step.Control
	step.Control.PaceOutput(true)
	return a, nil
}

func TestTasksWaitForAnObserverOnlyWhileItShowsLife(t *testing.T) {
	w := newWorld(t, onFake, withoutState)
	var control jobstep.StepControl
	renewed, hung := make(chan struct{}), make(chan struct{})
	defer close(hung)
	w.cfg.With = []jobstep.Attendant{pacer{hurried{unruly{"Output": func() {
		for range 100 {
			time.Sleep(20 * time.Millisecond)
			control.PaceOutput(true)
		}
		assert.Empty(t, w.file("done"))
		close(renewed)
		<-hung
	}}}, &control}}
	spec := w.script("head -c 5000000 /dev/zero; echo yes >done")
	spec.BufferSize = 64 << 10
	w.open()
	record := w.run(spec)
	<-renewed
	assert.Equal(t, jobstep.StepCompleted, record.State)
	assert.Equal(t, []string{"unruly"}, record.Incomplete)
}

func TestManagerIsToldOfAnEpilogThatARecoveryMissed(t *testing.T) {
	w := newWorld(t, onFake, withState)
	w.cfg.With = []jobstep.Attendant{unruly{}}
	w.open()
	w.start(w.script(untilGo))
	w.crash()
	var told error
	w.cfg.CleanUpFailed = func(_ jobstep.StepID, err error) { told = err }
	w.cfg.With = []jobstep.Attendant{unruly{"Attend": func() { panic("oops") }}}
	step := w.takeOver()
	w.proceed()
	w.wait(step)
	require.ErrorContains(t, told, "unruly: its End was not called")
}
