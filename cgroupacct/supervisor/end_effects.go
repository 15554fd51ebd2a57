package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
)

func (e *effects) read(state life.Saved) (d life.Done) {
	if state.Step.Trouble != "" {
		e.warn(errors.New(state.Step.Trouble))
	}
	if e.cgroup == nil {
		e.report, _, _ = cgroupacct.ParseState(state.Accounting) // the record says that it is incomplete
		return d
	}
	ctx := context.Background()
	if state.Step.Stuck { // the keeper has waited already
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Second)
		defer cancel()
	}
	var err error
	if e.report, err = e.cgroup.Finish(ctx); err != nil {
		e.warn(err)
		d.Incomplete = []string{life.IncompleteAccounting}
	}
	d.OOMKills, _ = e.report.Usage.Get(cgroupacct.OOMKills)
	return d
}

func (e *effects) conclude(state life.Saved) error {
	tasks := make([]wire.TaskState, state.Tasks)
	for i, number := range state.Numbers() {
		tasks[i].Task = number
	}
	for _, task := range state.TaskStates {
		if i := task.Task - state.FirstTask; 0 <= i && i < len(tasks) {
			tasks[i] = task
		}
	}
	e.attendants.Conclude(tasks, state.Step.Drained, e.source())
	if state.Record == nil {
		return nil
	}
	return e.warned("read the saved record", json.Unmarshal(state.Record, &e.record))
}

func (e *effects) summarize(state life.Saved, verdict life.Verdict) (d life.Done) {
	e.record = makeRecord(state, verdict, e.sup.cfg.Host, e.report, e.attendants.Summarize())
	e.completeRecord(state)
	if e.dir != nil {
		d.Record, d.Err = json.Marshal(e.record)
		d.Accounting = e.accounting(state)
	}
	return d
}

func (e *effects) saveRecord(state life.Saved) (d life.Done) {
	isMarked, err := e.dir.WriteRecord(state)
	return life.Done{IsMarked: isMarked, Err: e.warned("save the record", err)}
}

func (e *effects) store(ctx context.Context) error {
	if e.sup.cfg.Store == nil {
		return nil
	}
	return e.warned("store the record", e.sup.cfg.Store(ctx, e.record))
}

func (e *effects) dismissAttendants(detach bool) error {
	var errs []error
	for _, failure := range e.attendants.Dismiss(detach) {
		if detach {
			e.warn(failure)
		} else {
			errs = append(errs, e.cleanUpFailed((*AttendantError)(failure)))
		}
	}
	return errors.Join(errs...)
}

func (e *effects) cleanUpFailed(err error) error {
	e.warn(err)
	if report := e.sup.cfg.CleanUpFailed; err != nil && report != nil {
		report(e.step.id, err)
	}
	return err
}

// remove undoes whatever there is of the step, and its state last.
func (e *effects) remove() error {
	if e.kept != nil {
		e.kept.Launched()
	}
	if e.cgroup != nil {
		if err := e.cgroup.Remove(context.Background()); err != nil {
			return e.cleanUpFailed(err)
		}
	}
	if e.dir == nil {
		return nil
	}
	return e.cleanUpFailed(e.dir.Remove())
}

// release frees what the manager's process holds of the step.
func (e *effects) release() {
	if e.kept != nil {
		e.kept.Launched()
	}
	e.peers.close()
	e.keeper.close()
	if e.dir != nil {
		e.dir.Close()
	}
	e.sup.forget(e.step.id)
}
