// Package attend makes the calls to a step's attendants, so that none can hold the
// step or end the manager. Each call has a deadline that holds even if the attendant
// ignores its context, and a panic is an error.
package attend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
)

const (
	// DefaultTimeout is for each call, unless the attendant is a [jobstep.Timeouter].
	DefaultTimeout = 30 * time.Second
	// PrologTimeout is the same for the Attend of a new step.
	PrologTimeout = 10 * time.Minute
)

// Group is the attendants of one step in one manager. Its methods take turns, and
// mu guards what the attendants' own goroutines can change.
type Group struct {
	warn     func(error)
	notEnded func(*Error)
	members  []*member
	absent   []string // those that attended the step, and did not join it again

	dismissed  chan struct{} // closed when isDetached is known
	isDetached bool

	// checkpointing is read-held for each write, so that none follows the dismissal.
	checkpointing sync.RWMutex
	isClosed      bool

	mu         sync.Mutex
	incomplete []string
}

// NewGroup returns a group without members. warn is told why each is incomplete.
// notEnded is told of an End that was missed, or that failed outside [Group.Dismiss].
func NewGroup(warn func(error), notEnded func(*Error)) *Group {
	return &Group{warn: warn, notEnded: notEnded, dismissed: make(chan struct{})}
}

// member is one attendant's part in one step.
type member struct {
	group       *Group
	name, key   string // key tells apart attendants of one name
	timeout     time.Duration
	given       jobstep.Attendance
	isSuspended bool
	isSaving    sync.Mutex // held for as long as a call of State lasts
	feed        feed
}

// Error is the failure of one attendant.
type Error struct {
	Attendant string
	Err       error
}

func (e *Error) Error() string { return e.Attendant + ": " + e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// call runs work in a goroutine. If that takes too long, late is given its result.
func call[T any](ctx context.Context, timeout time.Duration, work func(context.Context) (T, error), late func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %s: %w", timeout, context.DeadlineExceeded))
	defer cancel()
	results, abandoned := make(chan result), make(chan struct{})
	go func() {
		r := result{err: errors.New("it ended its goroutine")}
		defer func() {
			if panicked := recover(); panicked != nil {
				r.err = fmt.Errorf("panic: %v", panicked)
			}
			select {
			case results <- r:
			case <-abandoned:
				if late != nil && r.err == nil {
					late(r.value)
				}
			}
		}()
		r.value, r.err = work(ctx)
	}()
	select {
	case r := <-results:
		return r.value, r.err
	case <-ctx.Done():
	}
	// One that heeds its context may have something to return beside its error.
	select {
	case r := <-results:
		return r.value, r.err
	case <-time.After(time.Second / 4):
		close(abandoned)
		return *new(T), context.Cause(ctx)
	}
}

// do is call for work without a result.
func (m *member) do(work func(context.Context) error) error {
	_, err := call(context.Background(), m.timeout, func(ctx context.Context) (struct{}, error) { return struct{}{}, work(ctx) }, nil)
	return err
}

func (g *Group) markIncomplete(name string, why error) {
	g.warn(&Error{name, why})
	g.mu.Lock()
	defer g.mu.Unlock()
	g.incomplete = append(g.incomplete, name)
}

// Incomplete names those that have failed so far.
func (g *Group) Incomplete() []string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.incomplete)
}

// Control is [jobstep.StepControl] less what is each attendant's own.
type Control interface {
	Stop(state jobstep.StepState, cause string)
	Signal(ctx context.Context, task int, signal syscall.Signal) error
	WriteInput(ctx context.Context, task int, data []byte) error
	CloseInput(ctx context.Context, task int) error
	Resize(ctx context.Context, task int, rows, columns uint16) error
}

type control struct {
	Control
	*feed
}

// Saved is where attendants' states are.
type Saved struct {
	States map[string][]byte // of the step's last save, by key
	// These two are nil without a state directory. Read may also return nil.
	ReadCheckpoint  func(key string) []byte
	WriteCheckpoint func(key string, state []byte) error
}

// Join calls each Attend in order. For a step
// that is recovered, it fails only if ctx ends.
func (g *Group) Join(ctx context.Context, attendants []jobstep.Attendant, step jobstep.AttendedStep, on Control, saved Saved) error {
	offered := map[string]bool{}
	for _, attendant := range attendants {
		if attendant == nil {
			continue
		}
		m, prologTimeout, err := g.describe(ctx, attendant)
		if err == nil {
			for n := 2; offered[m.key]; n++ {
				m.key = fmt.Sprintf("%s#%d", m.name, n)
			}
			offered[m.key] = true
			err = m.join(ctx, attendant, prologTimeout, step, on, saved)
		}
		switch {
		case err != nil && (!step.Recovered || ctx.Err() != nil):
			return &Error{m.name, err}
		case err != nil:
			g.markIncomplete(m.name, err)
			g.absent = append(g.absent, m.name)
		case m.given != nil:
			g.members = append(g.members, m)
		}
	}
	for key := range saved.States {
		if !offered[key] {
			g.markIncomplete(key, errors.New("it attended the step, and this manager lacks it; see Config.WithRecovered"))
			g.absent = append(g.absent, key)
		}
	}
	return nil
}

// describe returns a member even beside an error.
func (g *Group) describe(ctx context.Context, attendant jobstep.Attendant) (m *member, prologTimeout time.Duration, err error) {
	type description struct {
		name    string
		timeout time.Duration
	}
	d, err := call(ctx, DefaultTimeout, func(context.Context) (d description, _ error) {
		d.name = attendant.Name()
		if own, has := attendant.(jobstep.Timeouter); has {
			d.timeout = max(own.Timeout(), 0)
		}
		return d, nil
	}, nil)
	if err != nil {
		d.name = fmt.Sprintf("%T", attendant)
	}
	return &member{group: g, name: d.name, key: d.name, timeout: cmp.Or(d.timeout, DefaultTimeout)}, cmp.Or(d.timeout, PrologTimeout), err
}

func (m *member) join(ctx context.Context, attendant jobstep.Attendant, timeout time.Duration, step jobstep.AttendedStep, on Control, saved Saved) (err error) {
	step.Tasks, step.Control, step.State = slices.Clone(step.Tasks), control{on, &m.feed}, saved.States[m.key]
	if saved.ReadCheckpoint != nil {
		if newer := saved.ReadCheckpoint(m.key); newer != nil {
			step.State = newer
		}
	}
	if saved.WriteCheckpoint != nil {
		step.Checkpoint = func(state []byte) error {
			m.group.checkpointing.RLock()
			defer m.group.checkpointing.RUnlock()
			if m.group.isClosed {
				return fs.ErrClosed
			}
			return saved.WriteCheckpoint(m.key, state)
		}
	}
	if step.Recovered {
		timeout = m.timeout
	}
	// An attendant that joins too late takes no part, but what it did is undone with the rest.
	undo := func(given jobstep.Attendance) {
		if <-m.group.dismissed; given == nil {
			return
		}
		if err := m.dismiss(given); err != nil {
			m.group.notEnded(&Error{m.name, err})
		}
	}
	m.given, err = call(ctx, timeout, func(ctx context.Context) (jobstep.Attendance, error) { return attendant.Attend(ctx, step) }, undo)
	return err
}

// PrepareTasks gives add the variables that each attendant has for the task at index i.
func (g *Group) PrepareTasks(ctx context.Context, tasks []int, add func(i int, env []string) error) error {
	for _, m := range g.members {
		preparer, prepares := m.given.(jobstep.TaskPreparer)
		if !prepares {
			continue
		}
		envs, err := call(ctx, m.timeout, func(ctx context.Context) (envs [][]string, _ error) {
			for _, task := range tasks {
				env, err := preparer.PrepareTask(ctx, task)
				if err = cmp.Or(err, ctx.Err()); err != nil {
					return nil, fmt.Errorf("task %d: %w", task, err)
				}
				envs = append(envs, slices.Clone(env))
			}
			return envs, nil
		}, nil)
		for i := 0; i < len(envs) && err == nil; i++ {
			err = add(i, envs[i])
		}
		if err != nil {
			return &Error{m.name, err}
		}
	}
	return nil
}

// States returns what to save, from the earlier ones. It names every attendant, with
// or without a state, and one that fails keeps its earlier state.
func (g *Group) States(earlier map[string][]byte) map[string][]byte {
	states := map[string][]byte{}
	maps.Copy(states, earlier)
	for _, m := range g.members {
		states[m.key] = earlier[m.key]
		saver, saves := m.given.(jobstep.StateSaver)
		if !saves {
			continue
		}
		if isFree := m.isSaving.TryLock(); !isFree {
			continue
		}
		state, err := call(context.Background(), m.timeout, func(context.Context) ([]byte, error) {
			defer m.isSaving.Unlock()
			return saver.State()
		}, nil)
		if err != nil {
			g.warn(fmt.Errorf("save the state of %s: %w", m.name, err))
			continue
		}
		states[m.key] = state
	}
	return states
}

// SetSuspended tells those that do not know yet.
func (g *Group) SetSuspended(on bool) {
	for _, m := range g.members {
		observer, observes := m.given.(jobstep.SuspendObserver)
		if !observes || m.isSuspended == on {
			continue
		}
		m.isSuspended = on
		err := m.do(func(context.Context) error {
			if on {
				observer.Suspended()
			} else {
				observer.Resumed()
			}
			return nil
		})
		if err != nil {
			g.markIncomplete(m.name, err)
		}
	}
}

// Summarize returns what each adds to the record.
func (g *Group) Summarize() (summaries []jobstep.Summary) {
	for _, m := range g.members {
		summarizer, summarizes := m.given.(jobstep.Summarizer)
		if !summarizes {
			continue
		}
		summary, err := call(context.Background(), m.timeout, summarizer.Summarize, nil)
		if err != nil {
			g.warn(&Error{m.name, err})
		}
		if err != nil && len(summary.Incomplete) == 0 {
			summary.Incomplete = []string{m.name}
		}
		summaries = append(summaries, summary)
	}
	return summaries
}

// Dismiss calls End, or Detach if the step is left to another manager, in the
// reverse of the order of joining. Only the first call does anything.
func (g *Group) Dismiss(detach bool) (failures []*Error) {
	select {
	case <-g.dismissed:
		return nil
	default:
	}
	g.isDetached = detach
	close(g.dismissed)
	for _, m := range slices.Backward(g.members) {
		m.hangUp(0)
		if err := m.dismiss(m.given); err != nil {
			failures = append(failures, &Error{m.name, err})
		}
	}
	if !detach {
		for _, name := range g.absent {
			g.notEnded(&Error{name, errors.New("its End was not called, since it did not join the step again")})
		}
	}
	g.checkpointing.Lock()
	defer g.checkpointing.Unlock()
	g.isClosed = true
	return failures
}

func (m *member) dismiss(given jobstep.Attendance) error {
	return m.do(func(ctx context.Context) error {
		if !m.group.isDetached {
			return given.End(ctx)
		}
		if detacher, ok := given.(jobstep.Detacher); ok {
			detacher.Detach()
		}
		return nil
	})
}
