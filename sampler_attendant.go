package jobstep

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// Name implements [Attendant].
func (s *Sampler) Name() string { return "sampler" }

// Attend implements [Attendant]: the step is sampled until it ends, and its
// [Summary] goes into the supervisor's record.
//
// A step that is taken over carries on as after [Sampler.Restore]. If its state is
// missing or bad, sampling begins anew and every source is listed in
// [Summary.Incomplete].
func (s *Sampler) Attend(ctx context.Context, step AttendedStep) (Attendance, error) {
	if slices.ContainsFunc(step.Tasks, func(task int) bool { return task < 0 }) {
		return nil, fmt.Errorf("jobstep: sample step %s: a task number is negative", step.ID)
	}
	st, err := s.attendedStep(step)
	if err != nil {
		return nil, err
	}
	st.uid, st.host = new(step.User.UID), step.Host
	if step.Checkpoint != nil {
		st.checkpoint = func() error {
			_, err := st.saveTo(step.Checkpoint)
			return err
		}
	}
	for _, task := range step.Tasks {
		st.addTask(task)
	}
	if err := s.begin(ctx, st); err != nil {
		return nil, err
	}
	return &sampling{s, st, step.Checkpoint}, nil
}

// attendedStep restores the step if it can, and otherwise makes it anew.
func (s *Sampler) attendedStep(step AttendedStep) (*sampledStep, error) {
	if step.State != nil {
		st, err := s.decode(step.State)
		if err == nil && st.id != step.ID {
			err = fmt.Errorf("%w: it is that of step %s", ErrStateCorrupt, st.id)
		}
		if err == nil {
			return st, nil
		}
		s.logger.Warn("sampling begins anew", "step", step.ID, "error", err)
	}
	if step.Start.IsZero() {
		step.Start = time.Now()
	}
	st, err := s.newStep(step.ID, step.Start)
	if err != nil {
		return nil, err
	}
	// The highest readings and the node's baselines went with the earlier manager.
	for _, se := range st.series {
		se.lossy = step.Recovered
	}
	return st, nil
}

// sampling is the Sampler's part in one supervised step. It holds the step itself
// and not its id, which a later step may have.
type sampling struct {
	sampler    *Sampler
	step       *sampledStep
	checkpoint func([]byte) error // nil where the step has none
}

// State is a checkpoint too, since the next manager would prefer an older one of those.
func (a *sampling) State() ([]byte, error) {
	state, err := a.step.saveTo(a.checkpoint)
	if state != nil {
		err = nil
	}
	return state, err
}

// saveTo returns the state even if write, which may be nil, fails.
func (st *sampledStep) saveTo(write func([]byte) error) ([]byte, error) {
	st.saving.Lock()
	defer st.saving.Unlock()
	state, err := st.save()
	if err == nil && write != nil {
		err = write(state)
	}
	return state, err
}

func (a *sampling) Summarize(ctx context.Context) (Summary, error) {
	summary, err := a.sampler.finish(ctx, a.step)
	if summary.End.IsZero() {
		// There was no last reading, and the record is stored without one.
		for _, src := range a.sampler.sources {
			if !slices.Contains(summary.Incomplete, src.name) {
				summary.Incomplete = append(summary.Incomplete, src.name)
			}
		}
	}
	for _, src := range a.sampler.sources {
		if _, tellsWhatRuns := src.index[residentMemory]; !tellsWhatRuns {
			dropUnseenLevels(summary.Stats, src.metrics)
		}
	}
	return summary, err
}

// dropUnseenLevels takes out each gauge whose only reading was the last, after the step's end.
func dropUnseenLevels(stats map[string]Stat, metrics []Metric) {
	for _, m := range metrics {
		if stat := stats[m.Name]; m.Kind == Gauge && stat.Max == 0 && stat.OverTime.Seconds == 0 {
			delete(stats, m.Name)
		}
	}
}

func (a *sampling) Detach() { a.sampler.forget(a.step) }

func (a *sampling) End(context.Context) error {
	a.sampler.forget(a.step)
	return nil
}
