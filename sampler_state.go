package jobstep

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jobstep/jobstep/internal/statefile"
)

// Errors of the calls that restore a state saved before a restart.
var (
	// ErrStateCorrupt means that the state is torn, altered or of another kind.
	ErrStateCorrupt = statefile.ErrCorrupt
	// ErrStateTooNew means that a later release of the library wrote the state.
	ErrStateTooNew = statefile.ErrTooNew
)

const (
	samplerStateKind    = "jobstep.sampler"
	samplerStateVersion = 1
)

type savedSampledStep struct {
	Step    StepID        `json:"step"`
	Start   time.Time     `json:"start"`
	Tasks   []int         `json:"tasks"`
	Sources []savedSeries `json:"sources"`
	UID     *uint32       `json:"uid,omitempty"`
	Host    string        `json:"host,omitempty"`
}

type savedSeries struct {
	Source   string       `json:"kind"`
	Scope    Scope        `json:"scope"`
	Metrics  []string     `json:"metrics"`
	Lossy    bool         `json:"lossy,omitempty"`
	Baseline []byte       `json:"baseline,omitempty"`
	Tracks   []savedTrack `json:"tracks"`
}

type savedTrack struct {
	Task    int       `json:"task"`
	Sampled time.Time `json:"sampled"`
	Last    Usage     `json:"last"`
	High    Usage     `json:"high"` // only where it is above Last

	Integrals map[string]savedIntegral `json:"integrals,omitempty"` // by the gauge's name
}

type savedIntegral struct {
	Area    float64 `json:"area"`
	Seconds float64 `json:"seconds"`
}

// State returns what [Sampler.Restore] needs to carry on with a step after the
// manager restarts: its baselines, and each task's readings and averages.
// It is one line of JSON, and taking it reads nothing.
//
// Save it after AddStep, and again from time to time: the highest gauge readings
// and the traffic of mounts that went away survive only up to the last save.
func (s *Sampler) State(id StepID) ([]byte, error) {
	st, err := s.step(id)
	if err != nil {
		return nil, err
	}
	return st.save()
}

func (st *sampledStep) save() ([]byte, error) {
	saved := savedSampledStep{Step: st.id, Start: st.start.UTC(), UID: st.uid, Host: st.host}
	for _, se := range st.series {
		series, err := se.save()
		if err != nil {
			return nil, fmt.Errorf("jobstep: save step %s: source %s: %w", st.id, se.name, err)
		}
		saved.Sources = append(saved.Sources, series)
	}
	saved.Tasks = st.taskNumbers()
	return statefile.Encode(samplerStateKind, samplerStateVersion, saved)
}

func (se *series) save() (savedSeries, error) {
	saved := savedSeries{Source: se.name, Scope: se.scope, Baseline: se.savedBaseline}
	for _, m := range se.metrics {
		saved.Metrics = append(saved.Metrics, m.Name)
	}
	se.mu.Lock()
	saved.Lossy = se.lossy
	for _, t := range se.tracks {
		if !t.started() {
			continue
		}
		track := savedTrack{Task: t.task, Sampled: t.sampled.UTC(), Last: t.usage(se.metrics, func(c cell) uint64 { return c.last })}
		track.Integrals = map[string]savedIntegral{}
		for i, c := range t.cells {
			if c.seconds > 0 {
				track.Integrals[se.metrics[i].Name] = savedIntegral{c.area, c.seconds}
			}
			if c.high > c.last {
				track.High.Set(se.metrics[i], c.high)
			}
		}
		saved.Tracks = append(saved.Tracks, track)
	}
	se.mu.Unlock()
	if se.baseline == nil {
		return saved, nil
	}
	// Taken after the tracks, so that it is never behind them.
	err := catchPanic(func() (err error) {
		saved.Baseline, err = se.baseline.State()
		return err
	})
	return saved, err
}

// Restore carries on sampling the step whose [Sampler.State] is given, and takes
// a reading. A bad state gives [ErrStateCorrupt] or [ErrStateTooNew].
//
// What happened while the manager was down is counted, except by a node-scope
// gatherer that is no [Baseliner]. Such a source, and one that the Sampler no
// longer has, keeps its saved values and is listed in [Summary.Incomplete].
func (s *Sampler) Restore(ctx context.Context, state []byte) (StepID, error) {
	st, err := s.decode(state)
	if err != nil {
		return StepID{}, err
	}
	return st.id, s.begin(ctx, st)
}

func (s *Sampler) decode(state []byte) (*sampledStep, error) {
	saved, err := statefile.Decode[savedSampledStep](state, samplerStateKind, samplerStateVersion)
	if err == nil {
		err = saved.check()
	}
	if err != nil {
		return nil, fmt.Errorf("jobstep: restore a sampled step: %w", err)
	}
	st, err := s.rebuild(saved)
	if err != nil {
		return nil, fmt.Errorf("jobstep: restore step %s: %w", saved.Step, err)
	}
	return st, nil
}

func (saved savedSampledStep) check() error {
	switch {
	case saved.Step.IsZero():
		return fmt.Errorf("%w: it names no step", ErrStateCorrupt)
	case slices.ContainsFunc(saved.Tasks, func(task int) bool { return task < 0 }):
		return fmt.Errorf("%w: a task number is negative", ErrStateCorrupt)
	case slices.ContainsFunc(saved.Sources, func(se savedSeries) bool { return len(se.Metrics) == 0 }):
		return fmt.Errorf("%w: a source has no metrics", ErrStateCorrupt)
	}
	return nil
}

func (s *Sampler) rebuild(saved savedSampledStep) (*sampledStep, error) {
	st := newSampledStep(saved.Step, saved.Start)
	st.uid, st.host = saved.UID, saved.Host
	unclaimed := slices.Clone(saved.Sources)
	var claimed []savedSeries // in step with st.series
	for _, src := range s.sources {
		var series savedSeries
		if i := slices.IndexFunc(unclaimed, src.continues); i >= 0 {
			series = unclaimed[i]
			unclaimed = slices.Delete(unclaimed, i, i+1)
		}
		se, err := src.newSeries(st.stepInfo, series.Baseline)
		if err != nil {
			return nil, err
		}
		se.resumed = se.baseline != nil && series.Baseline != nil
		se.opened = se.resumed
		missedDowntime := src.scope == NodeScope && !se.resumed
		se.lossy = series.Lossy || missedDowntime
		if se.baseline != nil && !se.resumed {
			series.Tracks = nil // a new Baseline counts from zero
		}
		st.series, claimed = append(st.series, se), append(claimed, series)
	}
	for _, series := range unclaimed {
		st.series, claimed = append(st.series, retiredSeries(series, st.stepInfo)), append(claimed, series)
	}
	for _, task := range saved.Tasks {
		st.addTask(task)
	}
	for i, se := range st.series {
		se.load(claimed[i].Tracks)
	}
	return st, nil
}

// continues reports whether saved came from this source, which may have gained
// or lost metrics in an upgrade.
func (src *source) continues(saved savedSeries) bool {
	return saved.Scope == src.scope && slices.ContainsFunc(saved.Metrics, func(name string) bool {
		_, ok := src.index[name]
		return ok
	})
}

// retiredSeries makes a series that is never read, for a source that is gone.
func retiredSeries(saved savedSeries, step *stepInfo) *series {
	metrics := make([]Metric, len(saved.Metrics))
	for i, name := range saved.Metrics {
		metrics[i] = Metric{Name: name, Scope: saved.Scope}
	}
	se := &series{
		schema: newSchema(saved.Source, metrics), step: step,
		savedBaseline: saved.Baseline, lossy: saved.Lossy, stale: true,
	}
	se.addTrack(WholeStep)
	return se
}

func (se *series) load(saved []savedTrack) {
	byTask := make(map[int]savedTrack, len(saved))
	for _, t := range saved {
		byTask[t.Task] = t
	}
	for _, t := range se.tracks {
		savedTrack, ok := byTask[t.task]
		if !ok {
			continue
		}
		t.sampled = savedTrack.Sampled
		for i, m := range se.metrics {
			last, measured := savedTrack.Last.Get(m)
			high, _ := savedTrack.High.Get(m)
			integral := savedTrack.Integrals[m.Name]
			t.cells[i] = cell{last, max(last, high), measured, integral.Area, integral.Seconds}
		}
	}
	if se.scope == NodeScope {
		se.subtraction.totals = byTask[WholeStep].Last
	}
}
