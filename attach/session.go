package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/jobstep/jobstep"
)

// Config says which of a step's streams to attach to. The zero value takes all.
type Config struct {
	// Stdout and Stderr select the tasks whose output is shown. Exit statuses
	// come for every task regardless.
	Stdout, Stderr TaskSet
	// Stdin selects the tasks that get input, window sizes and signals.
	Stdin TaskSet
	// ReadOnly makes sure that nothing is sent to any task.
	ReadOnly bool
	Logger   *slog.Logger // nil is silent
}

// A Session is one viewer's attachment to a step. Its methods may be called
// concurrently, but only one call to Events or Copy is allowed.
type Session struct {
	cfg       Config
	link      Link
	layout    Layout
	receivers []Task
	streamed  atomic.Bool
	closed    atomic.Bool
}

var errClosed = fmt.Errorf("attach: detached: %w", fs.ErrClosed)

// Open attaches to a running step. It fails only if no node could be attached
// to; each of the others is reported as lost. ctx bounds only this call.
func Open(ctx context.Context, backend Backend, step jobstep.StepID, cfg Config) (*Session, error) {
	if step.IsZero() {
		return nil, errors.New("attach: no step id given")
	}
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	link, err := backend.Attach(ctx, Request{Step: step, ReadOnly: cfg.ReadOnly, Wants: cfg.shows})
	if err != nil {
		return nil, err
	}
	s := &Session{cfg: cfg, link: link, layout: link.Layout()}
	tasks := s.layout.Tasks()
	cfg.Logger.InfoContext(ctx, "attached", "step", step, "nodes", s.layout.Hostlist, "tasks", len(tasks))
	s.receivers = slices.DeleteFunc(tasks, func(t Task) bool { return !cfg.Stdin.Contains(t.ID) })
	return s, nil
}

// shows reports whether the filters pass a stream; zero stands for either.
func (c Config) shows(id int, stream Stream) bool {
	switch stream {
	case Stdout:
		return c.Stdout.Contains(id)
	case Stderr:
		return c.Stderr.Contains(id)
	}
	return c.Stdout.Contains(id) || c.Stderr.Contains(id)
}

// Layout returns the step's nodes and tasks. The caller must not change it.
func (s *Session) Layout() Layout { return s.layout }

// Processes returns the process table in the order of [Layout.Tasks]. It lacks
// the tasks of nodes that were not reached, and those not yet started.
func (s *Session) Processes() []Process {
	table := slices.Clone(s.link.Processes())
	slices.SortFunc(table, func(a, b Process) int { return compareTasks(a.Task, b.Task) })
	return table
}

// Events calls handle, unless it is nil, for one event at a time until every
// node has finished or is lost. Each exit and each lost node comes once.
//
// The error is nil if that end was reached; see [Result.Err] for what was lost
// on the way. If ctx ends or the session is closed first, the Result holds what
// was known by then, and the session is good only for closing.
func (s *Session) Events(ctx context.Context, handle func(Event)) (Result, error) {
	if s.closed.Load() {
		return Result{}, errClosed
	}
	alreadyRead := s.streamed.Swap(true)
	if alreadyRead {
		return Result{}, errors.New("attach: a session's output can be read only once")
	}
	var mu sync.Mutex
	tally := newTally(s.layout)
	err := s.link.Stream(ctx, func(e Event) {
		if e.Task.Node < 0 || e.Task.Node >= len(s.layout.Nodes) || s.filtersOut(&e) {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		isNews := tally.add(&e)
		if isNews && handle != nil {
			handle(e)
		}
	})
	if err != nil && s.closed.Load() {
		err = errClosed
	}
	return tally.Result, err
}

func (s *Session) filtersOut(e *Event) bool {
	concernsOutput := e.Kind == Output || e.Kind == Gap
	return concernsOutput && e.Task.ID != Unknown && !s.cfg.shows(e.Task.ID, e.Stream)
}

// WriteInput sends data to the stdin of the tasks in Config.Stdin. It waits
// while one of them is not ready for more, so send large input while Events or
// Copy runs. Tasks that have ended are skipped.
func (s *Session) WriteInput(ctx context.Context, data []byte) error {
	if err := s.checkControl("send input"); err != nil || len(data) == 0 {
		return err
	}
	return s.link.WriteInput(ctx, s.receivers, data)
}

// CloseInput ends the stdin of the tasks in Config.Stdin, for every viewer and
// for good. Nothing else in this package does that.
func (s *Session) CloseInput(ctx context.Context) error {
	if err := s.checkControl("end input"); err != nil {
		return err
	}
	return s.link.CloseInput(ctx, s.receivers)
}

// Resize sets the terminal size of the tasks in Config.Stdin. The error matches
// [errors.ErrUnsupported] if the backend cannot do that.
func (s *Session) Resize(ctx context.Context, size WindowSize) error {
	if err := s.checkControl("resize"); err != nil {
		return err
	}
	resizer, ok := s.link.(Resizer)
	if !ok {
		return fmt.Errorf("attach: this backend carries no window sizes: %w", errors.ErrUnsupported)
	}
	return resizer.Resize(ctx, s.receivers, size)
}

// Signal sends sig to the tasks in Config.Stdin. The error matches
// [errors.ErrUnsupported] if the backend cannot do that.
func (s *Session) Signal(ctx context.Context, sig syscall.Signal) error {
	if err := s.checkControl("signal"); err != nil {
		return err
	}
	signaler, ok := s.link.(Signaler)
	if !ok {
		return fmt.Errorf("attach: this backend carries no signals: %w", errors.ErrUnsupported)
	}
	return signaler.Signal(ctx, s.receivers, sig)
}

func (s *Session) checkControl(action string) error {
	switch {
	case s.closed.Load():
		return errClosed
	case s.cfg.ReadOnly:
		return fmt.Errorf("attach: cannot %s: %w", action, ErrReadOnly)
	}
	return nil
}

// Close detaches. The tasks run on, and their stdin stays open.
func (s *Session) Close() error {
	s.closed.Store(true)
	return s.link.Close()
}
