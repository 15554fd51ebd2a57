package filemon

import (
	"context"
	"slices"

	"github.com/jobstep/jobstep"
)

// Attendant returns an attendant that keeps the watch req for each step that it
// attends, and stops the step as [jobstep.StepStalled] for the job's own fault.
// Each of the step's metrics that is given, such as cgroupacct.CPUUser, is one
// more sign of life. A step with a thread that waits for any storage is not blamed.
//
// The watch has the step's id as its Requester and the step's User, and repeats.
// It counts only while the step runs and is not suspended, and starts afresh
// after a takeover. req.Handler may be nil; if not, it gets every alert.
// Attendants of one step need different IDs.
func (e *engine) Attendant(req Request, metrics ...jobstep.Metric) jobstep.Attendant {
	req.Counters = slices.Clone(req.Counters)
	return &attendant{engine: e, request: req, metrics: slices.Clone(metrics)}
}

type attendant struct {
	engine  *engine
	request Request
	metrics []jobstep.Metric
}

func (a *attendant) Name() string {
	if a.request.ID == "" {
		return "filemon"
	}
	return "filemon/" + a.request.ID
}

// Attend starts the watch paused, so that a bad request fails the launch and a
// slow launch is no stall.
func (a *attendant) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	req := a.request
	req.Requester, req.User, req.Repeat = step.ID.String(), (*User)(&step.User), true
	req.Counters = slices.Clone(req.Counters)
	for _, metric := range a.metrics {
		if !measures(step.Accounting, metric) {
			return nil, req.refuse(invalid("the step's accounting has no metric %q", metric.Name))
		}
		req.Counters = append(req.Counters, StepCounter(step.Accounting, step.ID, metric))
	}
	req.Handler = func(alert Alert) {
		// First, so that a handler that blocks cannot keep the step running.
		if alert.Reason.BlamesJob() {
			step.Control.Stop(jobstep.StepStalled, alert.String())
		}
		if a.request.Handler != nil {
			a.request.Handler(alert)
		}
	}

	a.engine.mu.Lock()
	defer a.engine.mu.Unlock()
	w, err := a.engine.checker.accept(req)
	if err != nil {
		return nil, err
	}
	if step.Pids != nil && a.engine.kernelFiles != nil {
		w.needRare().threads = &blockedThreads{kernelFiles: a.engine.kernelFiles, pids: step.Pids}
	}
	a.engine.pause(w)
	return &attendance{engine: a.engine, watch: w, tasksLeft: len(step.Tasks)}, nil
}

func measures(accounting jobstep.Gatherer, metric jobstep.Metric) bool {
	if accounting == nil {
		return false
	}
	return slices.ContainsFunc(accounting.Metrics(), func(m jobstep.Metric) bool { return m.Name == metric.Name })
}

// An attendance is one step's watch. The engine's lock guards its fields.
type attendance struct {
	engine *engine
	watch  *watch

	running, suspended bool
	tasksLeft          int
}

func (a *attendance) Running()   { a.set(&a.running, true) }
func (a *attendance) Suspended() { a.set(&a.suspended, true) }
func (a *attendance) Resumed()   { a.set(&a.suspended, false) }

// set changes running or suspended, and pauses or resumes the watch to match.
func (a *attendance) set(field *bool, value bool) {
	a.engine.mu.Lock()
	defer a.engine.mu.Unlock()
	*field = value
	if a.running && !a.suspended {
		a.engine.resume(a.watch)
	} else {
		a.engine.pause(a.watch)
	}
}

func (*attendance) TaskStarted(jobstep.TaskStart) {}

// TaskExited ends the watch with the last task: a step that is being cleaned up
// shows no life, and has not stalled.
func (a *attendance) TaskExited(jobstep.TaskExit) {
	a.engine.mu.Lock()
	a.tasksLeft--
	wasLast := a.tasksLeft == 0
	a.engine.mu.Unlock()
	if wasLast {
		a.engine.endWatch(a.watch)
	}
}

func (a *attendance) Detach() { a.engine.endWatch(a.watch) }

func (a *attendance) End(context.Context) error {
	a.engine.endWatch(a.watch)
	return nil
}
