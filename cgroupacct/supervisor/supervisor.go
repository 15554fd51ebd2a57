// Package supervisor takes a job step from nothing to a stored record and a clean
// node, in one call, and carries it through a crash of the manager.
//
// A [Supervisor] creates the step's cgroups, lets its [jobstep.Attendant]s join,
// starts the tasks, waits for them, stores a [Record] and removes everything.
//
// Each step has a keeper: a small process that starts, signals and reaps the tasks,
// owns their pipes and terminals, and enforces the wall time. With a state
// directory the manager may die at any instant, and the next one calls [Supervisor.Recover].
package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
)

// Config configures a [Supervisor]. Only Node is required.
type Config struct {
	// Node contains and measures the tasks. Close it after the Supervisor.
	Node *cgroupacct.Node

	// StateDir is where steps are kept for the next manager, and is made if need
	// be. Put it on a local disk, where only the manager's user can write. Without
	// it no step outlives the manager.
	StateDir string
	// Keeper is the path of the step-keeper command. By default the keeper is the
	// manager's own program, which must call [KeepIfAsked]. Without a StateDir a
	// program that does not call it runs the keepers' code itself.
	Keeper string
	// PMIx is the path of the step-pmix command, for steps with [PMIx]. By default it is
	// beside the manager's program, or else on its PATH.
	PMIx string
	// Exchange joins this node to the others of each MPI job that has several.
	Exchange Exchange

	// With attends every step, in this order, and before those of [Spec.With].
	With []jobstep.Attendant
	// WithJobs attends every job, as a prolog and an epilog do. With attends none.
	WithJobs []jobstep.Attendant
	// WithRecovered returns the [Spec.With] of a step, or the [JobSpec.With] of a job,
	// that [Supervisor.Recover] has found, since attendants cannot be saved.
	WithRecovered func(SavedStep) []jobstep.Attendant

	// Store is given each step's and job's record before anything is removed. It is called
	// again after an error, and by the next manager after a crash, so key the
	// record by its step's id, host and start. A requeued id has another start. It may be called concurrently.
	Store func(ctx context.Context, record Record) error

	// CleanUpFailed is told when a step may have left the node unfit for the next:
	// an attendant's End failed or was missed, or the step cannot be removed. The error is an
	// [*AttendantError], or perhaps a [*cgroupacct.UnkillableError]. It may be
	// called concurrently, and more than once for a step.
	CleanUpFailed func(step jobstep.StepID, err error)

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
	boot   string         // the kernel's id for it
	states *statedir.Root // nil without a state directory
	keeper *program       // nil if the keepers' code runs in this process

	closing     chan struct{} // closed when isAbandoned is set
	isAbandoned bool
	busy        sync.WaitGroup // counts the steps

	mu       sync.Mutex
	steps    map[jobstep.StepID]*Step // nil until one has a keeper, or is taken over
	isClosed bool
}

// canKeep is whether this program, started again, would be a keeper. It is a fact
// about the program, like its path.
var canKeep atomic.Bool

// KeepIfAsked returns at once, unless this process was started as a step's keeper.
// Then it is one, and never returns. Call it first in main, and in TestMain.
func KeepIfAsked() {
	if keeper.IsAsked() {
		keeper.Main()
	}
	canKeep.Store(true)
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
	s = &Supervisor{cfg: cfg, boot: proc.BootID(), steps: map[jobstep.StepID]*Step{}, closing: make(chan struct{})}
	if cfg.StateDir != "" {
		if err := os.MkdirAll(cfg.StateDir, 0o700); err != nil {
			return nil, err
		}
		if s.states, err = statedir.Open(cfg.StateDir); err != nil {
			return nil, err
		}
	}
	if cfg.StateDir != "" || cfg.Keeper != "" || canKeep.Load() {
		if s.keeper, err = openProgram(ctx, cfg.Keeper); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

// Run is [Supervisor.Start] and [Step.Wait]. If ctx ends meanwhile, the step is
// cancelled: SIGTERM, the grace, SIGKILL, and then the same clean-up as always. A
// [context.Cause] with the method EndSignal() syscall.Signal chooses another signal.
//
// A step that fails or is cancelled is no error: see [Record.State]. If a task
// could not be started, the record comes beside the error.
func (s *Supervisor) Run(ctx context.Context, spec Spec) (Record, error) {
	step, startErr := s.start(ctx, spec)
	if step == nil {
		return Record{}, startErr
	}
	defer context.AfterFunc(ctx, func() { step.Cancel(life.SignalFor(context.Cause(ctx)), context.Cause(ctx).Error()) })()
	record, err := step.Wait(context.WithoutCancel(ctx))
	return record, errors.Join(startErr, err)
}

// Start returns once every task has started. ctx bounds that, and nothing after it.
// If it ends as the last task starts, the step is returned, cancelled as by [Supervisor.Run].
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

// start returns a step beside an error if it has come into being. That step is being
// ended, and has a record if it came as far as the tasks.
func (s *Supervisor) start(ctx context.Context, spec Spec) (*Step, error) {
	fail := func(err error) error {
		if spec.within != nil {
			spec.within.startFailed(spec.ID, err)
		}
		return fmt.Errorf("supervisor: start %s: %w", nameOf(spec.ID), err)
	}
	spec, err := s.placed(spec)
	if err == nil {
		spec, err = spec.checked()
	}
	if err != nil {
		return nil, fail(err)
	}
	plan, err := spec.plan(s.cfg.Host, s.cfg.Node.Enforced(spec.Limits))
	if err != nil {
		return nil, fail(err)
	}
	if plan.MPI, err = s.planMPI(spec); err != nil {
		return nil, fail(err)
	}
	if ctx.Err() != nil {
		return nil, fail(context.Cause(ctx))
	}
	if err := s.reserve(spec.ID); err != nil {
		return nil, fail(err)
	}
	user, clock := *spec.User, proc.NewClock()
	user.Groups = slices.Clone(user.Groups)
	step := s.newStep(life.Saved{
		ID: spec.ID, User: user, FirstTask: spec.FirstTask, Tasks: spec.Tasks, TotalTasks: spec.TotalTasks, Terminal: spec.Terminal,
		Limits: s.cfg.Node.Enforced(spec.Limits), Time: spec.Time, Grace: spec.Grace, Note: slices.Clone(spec.Note),
		Boot: s.boot, Clock: clock, Cgroups: s.hasCgroups(), Start: time.Unix(0, clock.Now()).UTC(), Peers: peersOf(plan.MPI),
	})
	if spec.asJob != nil {
		step.life.Job = *spec.asJob
	}
	step.effects.spec, step.effects.plan = spec, plan
	go step.run(ctx, life.Begun{})
	if <-step.announced; step.startErr != nil {
		return step, fail(step.startErr)
	}
	return step, nil
}

// Steps returns those that were started or recovered and are not yet removed, in
// order of id. See [Step.Status].
func (s *Supervisor) Steps() []*Step { return slices.DeleteFunc(s.stepsAndJobs(), (*Step).isJob) }

func (s *Supervisor) stepsAndJobs() []*Step {
	s.mu.Lock()
	steps := slices.Collect(maps.Values(s.steps))
	s.mu.Unlock()
	steps = slices.DeleteFunc(steps, func(step *Step) bool { return step == nil })
	slices.SortFunc(steps, func(a, b *Step) int { return cmp.Compare(a.id.String(), b.id.String()) })
	return steps
}

// Step returns a step that was started or recovered, until it has been removed.
func (s *Supervisor) Step(id jobstep.StepID) (*Step, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if step := s.steps[id]; step != nil && !step.isJob() {
		return step, true
	}
	return nil, false
}

// reserve must be followed by forget and by busy.Done.
func (s *Supervisor) reserve(id jobstep.StepID) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed {
		return fs.ErrClosed
	}
	if _, taken := s.steps[id]; taken {
		return statedir.ErrExists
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
}

// Close leaves the steps to the next manager, after saving their state. Without a
// state directory it cancels them instead, and waits for their records. Close the
// attendants and the node afterwards. Close may be called again.
func (s *Supervisor) Close() error { return s.close(false) }

// Abandon is for a manager's tests: it lets go of the steps as the manager's death
// would, and saves and stores nothing. On a fake tree, call its Crash first.
func (s *Supervisor) Abandon() { _ = s.close(true) }

func (s *Supervisor) close(abandon bool) error {
	s.mu.Lock()
	isFirst := !s.isClosed
	if isFirst {
		s.isClosed, s.isAbandoned = true, abandon
		close(s.closing)
	}
	s.mu.Unlock()
	s.busy.Wait()
	if isFirst && s.keeper != nil {
		s.keeper.close()
	}
	if !isFirst || s.states == nil {
		return nil
	}
	return s.states.Close()
}

func (s *Supervisor) hasCgroups() bool { return len(s.cfg.Node.Dirs()) > 0 }
