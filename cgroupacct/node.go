package cgroupacct

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
)

// Node holds the steps of one manager. It is safe for concurrent use, and is a
// [jobstep.Gatherer] of their tasks.
type Node struct {
	// The Node owns its driver, steps and jobs. life guards closed, and mu the two
	// maps. life comes first, then a step's locks, then mu.

	driver        Driver
	cgroups       *hierarchy.Driver // what is behind it, or nil without cgroups
	killTimeout   time.Duration
	details       bool // Gather reads them
	keepsFinished bool // at Close, since their records may not be stored yet
	site          site

	life   sync.RWMutex // read-held by calls that add steps, to keep Close out
	closed bool

	mu    sync.RWMutex
	steps map[jobstep.StepID]*Step // nil while one is being created
	jobs  map[*Job]struct{}
}

// NewNode returns a Node on a driver of your own, which it closes in the end.
// Of cfg it uses KillTimeout and KeepForRecovery.
func NewNode(driver Driver, cfg Config) *Node {
	if cfg.KillTimeout <= 0 {
		cfg.KillTimeout = defaultKillTimeout
	}
	_, recovers := driver.(Recoverer)
	return &Node{driver: driver, killTimeout: cfg.KillTimeout, details: cfg.Details, site: cfg.site, keepsFinished: cfg.KeepForRecovery && recovers, steps: map[jobstep.StepID]*Step{}}
}

// Create makes an empty step. A failed call leaves nothing behind.
//
// If the step exists, the error matches [fs.ErrExist]. An empty cgroup of its
// name that a release agent would remove is replaced, so that an old peak is
// never reported as new.
func (n *Node) Create(ctx context.Context, id jobstep.StepID, cfg StepConfig) (*Step, error) {
	if id.IsZero() {
		return nil, errors.New("cgroupacct: create step: the id is empty")
	}
	step, err := n.create(ctx, id, cfg)
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: create step %s: %w", id, typed(err))
	}
	return step, nil
}

func (n *Node) create(ctx context.Context, id jobstep.StepID, cfg StepConfig) (*Step, error) {
	cfg, err := cfg.checked()
	asked := cfg.Limits
	if err == nil {
		cfg.Limits, err = n.enforceable(asked)
		cfg.MemoryLimit = cfg.Limits.Memory
	}
	if err != nil {
		return nil, err
	}
	n.life.RLock()
	defer n.life.RUnlock()
	if n.closed {
		return nil, fs.ErrClosed
	}
	if !n.reserve(id) {
		return nil, failure.ErrStepExists
	}
	group, err := n.driver.Create(ctx, id, cfg)
	if err != nil {
		n.forget(id)
		return nil, err
	}
	step := newStep(n, id, cfg.UID, group)
	step.limits = newKnownLimits(asked, cfg.Limits)
	step.limits.Complete = true
	return n.adopt(step), nil
}

// Recover takes over the steps that an earlier manager left under the same
// prefix, and returns them in order of id. It passes over those of a live
// manager, this one included. Steps returned beside an error are good.
//
// The kernel still has their peaks and counters; [Step.Restore] adds what
// only the earlier manager knew. Without cgroups nothing can be recovered, and
// the error matches [errors.ErrUnsupported].
func (n *Node) Recover(ctx context.Context) ([]*Step, error) {
	n.life.RLock()
	defer n.life.RUnlock()
	if n.closed {
		return nil, fmt.Errorf("cgroupacct: recover: %w", fs.ErrClosed)
	}
	recoverer, ok := n.driver.(Recoverer)
	if !ok {
		return nil, fmt.Errorf("cgroupacct: recover: %s keeps nothing across a restart: %w", n.driver.Name(), errors.ErrUnsupported)
	}
	groups, err := recoverer.Recover(ctx)
	return n.adoptRecovered(groups, err)
}

// RecoverSteps is [Node.Recover] for some steps only, and leaves the others to
// the managers that share the prefix. It needs the cgroup gatherer.
func (n *Node) RecoverSteps(ctx context.Context, ids []jobstep.StepID) ([]*Step, error) {
	n.life.RLock()
	defer n.life.RUnlock()
	driver, err := n.openHierarchy()
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: recover: %w", err)
	}
	wanted := map[jobstep.StepID]bool{}
	for _, id := range ids {
		wanted[id] = true
	}
	groups, err := cgroupDriver{driver}.recoverWhere(ctx, func(id jobstep.StepID) bool { return wanted[id] })
	return n.adoptRecovered(groups, err)
}

func (n *Node) adoptRecovered(groups []RecoverableGroup, err error) ([]*Step, error) {
	var steps []*Step
	for _, group := range groups {
		if !n.reserve(group.ID()) {
			err = errors.Join(err, group.Close(),
				fmt.Errorf("step %s of uid %d: remove the other step of that id and recover again: %w", group.ID(), group.UID(), failure.ErrStepExists))
			continue
		}
		step := newStep(n, group.ID(), group.UID(), group)
		for _, task := range group.Tasks() {
			step.addTask(task)
		}
		steps = append(steps, n.adopt(step))
	}
	sortSteps(steps)
	if err != nil {
		err = fmt.Errorf("cgroupacct: recover: %w", err)
	}
	return steps, err
}

func sortSteps(steps []*Step) {
	slices.SortFunc(steps, func(a, b *Step) int { return cmp.Compare(a.id.String(), b.id.String()) })
}

func (n *Node) reserve(id jobstep.StepID) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	_, taken := n.steps[id]
	if !taken {
		n.steps[id] = nil
	}
	return !taken
}

func (n *Node) adopt(step *Step) *Step {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.steps[step.id] = step
	step.enforceOOMKillsStep()
	return step
}

func (n *Node) forget(id jobstep.StepID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.steps, id)
}

// Step returns a step that was created or recovered and is not yet removed.
func (n *Node) Step(id jobstep.StepID) (*Step, bool) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	step := n.steps[id]
	return step, step != nil
}

// Steps returns all such steps, in order of id.
func (n *Node) Steps() []*Step {
	n.mu.RLock()
	steps := slices.Collect(maps.Values(n.steps))
	n.mu.RUnlock()
	steps = slices.DeleteFunc(steps, func(s *Step) bool { return s == nil })
	sortSteps(steps)
	return steps
}

// Dirs returns the prefix's directory in each hierarchy that the node uses, that
// of memory first, for a release agent to sweep or watch. They exist only while
// they hold a step. Without cgroups there are none.
func (n *Node) Dirs() []string {
	if n.cgroups == nil {
		return nil
	}
	return n.cgroups.Dirs()
}

// Metrics implements [jobstep.Gatherer].
func (n *Node) Metrics() []jobstep.Metric { return allMetrics() }

// Gather is [Step.Sample] for a [jobstep.Sampler]: it adds to usage. The error
// for an unknown step or task matches [fs.ErrNotExist].
func (n *Node) Gather(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
	step, ok := n.Step(target.Step)
	if !ok {
		return fmt.Errorf("cgroupacct: step %s: %w", target.Step, errNoStep)
	}
	if n.details {
		return step.gatherDetails(target.Task, usage)
	}
	return step.gather(target.Task, usage)
}

// Close releases the node. It removes each step that never had a task and,
// without [Config.KeepForRecovery], each that is finished. It harms no other:
// those hold processes or usage that may not be stored, and stay for
// [Node.Recover] or a release agent. Without KeepForRecovery it also releases
// each [Job]. Close may be called again.
func (n *Node) Close() error {
	n.life.Lock()
	defer n.life.Unlock()
	if n.closed {
		return nil
	}
	n.closed = true
	var errs []error
	for _, step := range n.Steps() {
		errs = append(errs, step.close())
	}
	errs = append(errs, n.closeJobs())
	if err := n.driver.Close(); err != nil {
		errs = append(errs, fmt.Errorf("cgroupacct: close: %w", err))
	}
	return errors.Join(errs...)
}
