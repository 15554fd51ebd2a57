// Package supervisor takes a job step from nothing to a stored record and a clean
// node, in one call, and carries it through a crash of the manager.
//
// A [Supervisor] creates the step's cgroups, lets its [jobstep.Attendant]s join,
// starts the tasks, waits for them, stores a [Record] and removes everything.
//
// With a state directory, each step gets a keeper: a small process that is the
// tasks' parent, owns their pipes and terminals, and enforces the wall time. The
// manager may then die at any instant, and the next one calls [Supervisor.Recover].
package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
)

// Config configures a [Supervisor]. Only Node is required.
type Config struct {
	// Node contains and measures the tasks. Close it after the Supervisor.
	Node *cgroupacct.Node

	// StateDir is where steps are kept for the next manager, and is made if need
	// be. Put it on a local disk, where only the manager's user can write. Without
	// it there are no keepers, and no step outlives the manager.
	StateDir string
	// Keeper is the path of the step-keeper command. By default the keeper is the
	// manager's own program, which must call [KeepIfAsked].
	Keeper string

	// With attends every step, in this order, and before those of [Spec.With].
	With []jobstep.Attendant
	// WithRecovered returns the [Spec.With] of a step that [Supervisor.Recover]
	// has found, since attendants cannot be saved.
	WithRecovered func(SavedStep) []jobstep.Attendant

	// Store is given each step's record before anything is removed. It is called
	// again after an error, and by the next manager after a crash, so key the
	// record by its step's id. It may be called concurrently.
	Store func(ctx context.Context, record Record) error

	// Host is the node's name in records and profiles; "" means the host's name.
	Host string
	// SaveInterval is how often the attendants' states and the sampled figures are
	// saved, and so how much of them a crash can lose. The default is 30 seconds.
	SaveInterval time.Duration
	// Logger is told of trouble that does not end a step; nil means silent.
	Logger *slog.Logger
}

// Supervisor runs the steps of one manager. It is safe for concurrent use.
type Supervisor struct {
	cfg    Config
	states *stateRoot // nil without keepers

	open    context.Context // ends with Close, or with the cause errAbandoned
	closing context.CancelCauseFunc
	busy    sync.WaitGroup // counts the steps

	mu    sync.Mutex
	steps map[jobstep.StepID]*Step // nil while one is being started or recovered
}

var (
	errClosed    = fmt.Errorf("the supervisor has let go of it: %w", fs.ErrClosed)
	errAbandoned = fmt.Errorf("%w", errClosed)
)

// KeepIfAsked returns at once, unless this process was started as a step's keeper.
// Then it is one, and never returns. Call it first in main, and in TestMain.
func KeepIfAsked() {
	if keeper.IsAsked() {
		keeper.Main()
	}
}

// Open checks cfg and makes the state directory. Call [Supervisor.Recover] next.
func Open(ctx context.Context, cfg Config) (*Supervisor, error) {
	s, err := open(ctx, cfg)
	if err != nil {
		return nil, fmt.Errorf("supervisor: %w", err)
	}
	return s, nil
}

func open(ctx context.Context, cfg Config) (s *Supervisor, err error) {
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case keeper.IsAsked():
		return nil, errors.New("this process was started as a keeper; call supervisor.KeepIfAsked first in main")
	case cfg.Node == nil:
		return nil, errors.New("Config.Node is nil")
	case cfg.Keeper != "" && cfg.StateDir == "":
		return nil, errors.New("a keeper needs a Config.StateDir")
	case cfg.SaveInterval < 0:
		return nil, errors.New("Config.SaveInterval is negative")
	}
	if cfg.Host == "" {
		if cfg.Host, err = os.Hostname(); err != nil {
			return nil, err
		}
	}
	cfg.SaveInterval = cmp.Or(cfg.SaveInterval, 30*time.Second)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	s = &Supervisor{cfg: cfg, steps: map[jobstep.StepID]*Step{}}
	if cfg.StateDir != "" {
		if s.cfg.Keeper, err = findKeeper(cfg.Keeper); err != nil {
			return nil, err
		}
		if err := os.MkdirAll(cfg.StateDir, 0o700); err != nil {
			return nil, err
		}
		if s.states, err = openStateRoot(cfg.StateDir); err != nil {
			return nil, err
		}
	}
	s.open, s.closing = context.WithCancelCause(context.Background())
	return s, nil
}

// Run is [Supervisor.Start] and [Step.Wait]. If ctx ends meanwhile, the step is
// cancelled: SIGTERM, the grace, SIGKILL, and then the same clean-up as always.
//
// A step that fails or is cancelled is no error: see [Record.State]. If a task
// could not be started, the record comes beside the error.
func (s *Supervisor) Run(ctx context.Context, spec Spec) (Record, error) {
	step, startErr := s.start(ctx, spec)
	if step == nil {
		return Record{}, startErr
	}
	defer context.AfterFunc(ctx, func() { step.cancelFor(ctx) })()
	record, err := step.Wait(context.WithoutCancel(ctx))
	return record, errors.Join(startErr, err)
}

// Start returns once every task has started. ctx bounds that, and nothing after it.
//
// A failed call leaves nothing behind. If it came as far as the tasks, the step's
// record is stored first. The error for a program that cannot be found or run is
// an [*os/exec.Error], and that for a step which exists matches [fs.ErrExist].
func (s *Supervisor) Start(ctx context.Context, spec Spec) (*Step, error) {
	step, err := s.start(ctx, spec)
	if err == nil {
		return step, nil
	}
	if step != nil {
		_, endErr := step.Wait(context.WithoutCancel(ctx))
		err = errors.Join(err, endErr)
	}
	return nil, err
}

// Step returns a step that was started or recovered, until it has been removed.
func (s *Supervisor) Step(id jobstep.StepID) (*Step, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	step := s.steps[id]
	return step, step != nil
}

// reserve must be followed by forget.
func (s *Supervisor) reserve(id jobstep.StepID) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open.Err() != nil {
		return fs.ErrClosed
	}
	if _, taken := s.steps[id]; taken {
		return errStepExists
	}
	s.steps[id] = nil
	s.busy.Add(1)
	return nil
}

func (s *Supervisor) publish(step *Step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps[step.ID()] = step
}

func (s *Supervisor) forget(id jobstep.StepID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.steps, id)
	s.busy.Done()
}

// Close leaves the steps to the next manager, after saving their state. Without
// keepers it cancels them instead, and waits for their records. Close the
// attendants and the node afterwards. Close may be called again.
func (s *Supervisor) Close() error { return s.close(errClosed) }

// Abandon is for a manager's tests: it lets go of the steps as the manager's death
// would, and saves and stores nothing. On a fake tree, call its Crash first.
func (s *Supervisor) Abandon() { _ = s.close(errAbandoned) }

func (s *Supervisor) close(cause error) error {
	s.mu.Lock()
	s.closing(cause)
	s.mu.Unlock()
	s.busy.Wait()
	if s.states == nil {
		return nil
	}
	return s.states.Close()
}

func (s *Supervisor) isAbandoned() bool { return errors.Is(context.Cause(s.open), errAbandoned) }

func (s *Supervisor) hasCgroups() bool { return len(s.cfg.Node.Dirs()) > 0 }
