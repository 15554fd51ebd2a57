package taskio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct/taskio/internal/probes"
)

// name is that of the attendant, and of the source in a sampler.
const name = "taskio"

// kernelTimeout bounds the wait for other managers and for the kernel.
const kernelTimeout = time.Minute

// ErrIncomplete means that some traffic may have gone uncounted. The values that
// come with it hold as lower bounds.
var ErrIncomplete = errors.New("traffic may have gone uncounted")

// Config configures a [Gatherer].
type Config struct {
	// Logger is warned of a step that cannot be counted, and of each gap's cause.
	// With nil, nothing is logged.
	Logger *slog.Logger
}

// kernel is where the counting happens: the probes, or a [Fake].
type kernel interface {
	// count begins to count a step. found is true if that was under way already.
	count(ctx context.Context, step jobstep.AttendedStep) (c counter, found bool, err error)
	Close(ctx context.Context) error
}

// counter counts one step. See [probes.Step].
type counter interface {
	Traffic(task int) ([]probes.Traffic, error)
	HasOnlyCounters() bool
	Check(ctx context.Context, ended bool) ([probes.TypeCount]probes.Status, error)
	Release(ctx context.Context) error
}

type realKernel struct{ *probes.Node }

func (k realKernel) count(ctx context.Context, step jobstep.AttendedStep) (counter, bool, error) {
	if step.CgroupDir == "" {
		return nil, false, errors.New("the step has no cgroup")
	}
	return k.Count(ctx, step.CgroupDir, step.Recovered)
}

// Gatherer counts the traffic of the steps that it attends. It is safe for
// concurrent use, and any number of managers on a node may each have one.
type Gatherer struct {
	// Every use of the kernel holds inUse for reading, so that Close waits for it.
	// mu guards steps, and is never held while another lock is taken.
	kernel kernel // nil for the plugin "none"
	logger *slog.Logger

	inUse  sync.RWMutex
	closed bool

	mu    sync.Mutex
	steps map[jobstep.StepID]*attendance
}

// Open checks that counting can work here, and does what [Sweep] does. It mounts
// /sys/fs/bpf and /sys/kernel/tracing if they are not mounted. Probes are placed
// for the first step. An error gives the reason, and matches [fs.ErrPermission]
// or [errors.ErrUnsupported] if that is a lack of privilege or of a feature.
func Open(ctx context.Context, cfg Config) (*Gatherer, error) {
	node, err := probes.Open(ctx)
	if err != nil {
		return nil, fmt.Errorf("taskio: %w", err)
	}
	return newGatherer(realKernel{node}, cfg), nil
}

func newGatherer(k kernel, cfg Config) *Gatherer {
	return &Gatherer{kernel: k, logger: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), steps: map[jobstep.StepID]*attendance{}}
}

// Sweep removes what managers that crashed have left in the kernel. It keeps the
// totals of every step whose cgroup still exists, so call it after a sweep of the
// cgroups. It does nothing where no probes were placed, or for an ordinary user.
func Sweep(ctx context.Context) error {
	if err := probes.Sweep(ctx); err != nil {
		return fmt.Errorf("taskio: sweep: %w", err)
	}
	return nil
}

// Name returns "taskio", which is also the name to give its [jobstep.Source].
func (*Gatherer) Name() string { return name }

// Metrics lists those of [MetricsOf] and [WaitOf] for both types, or none for the plugin "none".
func (g *Gatherer) Metrics() []jobstep.Metric {
	if g.kernel == nil {
		return nil
	}
	var all []jobstep.Metric
	for t := range probes.Type(probes.TypeCount) {
		m := MetricsOf(t.String())
		all = append(all, m.Reads, m.ReadBytes, m.Writes, m.WriteBytes, m.Gaps, m.Opens, m.Stats, m.Removes, m.NameChanges, WaitOf(t.String()))
	}
	return all
}

// Attend begins to count a step, or finds the totals of one that is taken over.
// A step that cannot be counted runs all the same: the reason is logged, and its
// record has no figures and lists "taskio" as incomplete.
func (g *Gatherer) Attend(ctx context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	if g.kernel == nil {
		return nil, nil
	}
	a := newAttendance(g, step)
	a.failure = g.use(func() error { return a.begin(ctx, step) })
	if a.failure != nil {
		g.logger.Warn("the step's file system traffic is not counted", "step", step.ID, "error", a.failure)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.steps[step.ID] = a
	return a, nil
}

// Gather sets the traffic of a task or a step that is being attended, for each
// type of file system whose client is loaded. After a gap it also returns
// [ErrIncomplete]. Gaps are looked for when the whole step is read, and hold for
// all its tasks. A mapped file is a gap only for its own task and the step.
func (g *Gatherer) Gather(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
	return g.withStep(target, func(a *attendance) error { return a.gather(ctx, target.Task, usage) })
}

// Close removes the probes, unless another manager or a step that has not ended
// needs them. Later readings fail with [fs.ErrClosed].
func (g *Gatherer) Close() error {
	g.inUse.Lock()
	defer g.inUse.Unlock()
	if g.closed || g.kernel == nil {
		return nil
	}
	g.closed = true
	ctx, cancel := context.WithTimeout(context.Background(), kernelTimeout)
	defer cancel()
	if err := g.kernel.Close(ctx); err != nil {
		return fmt.Errorf("taskio: close: %w", err)
	}
	return nil
}

// use keeps the kernel open while it runs work.
func (g *Gatherer) use(work func() error) error {
	g.inUse.RLock()
	defer g.inUse.RUnlock()
	if g.closed {
		return fs.ErrClosed
	}
	return work()
}

// withStep runs read on the attendance of a target that is being counted.
func (g *Gatherer) withStep(target jobstep.Target, read func(*attendance) error) error {
	g.mu.Lock()
	a := g.steps[target.Step]
	g.mu.Unlock()
	if a == nil || !a.hasTask(target.Task) {
		return fmt.Errorf("taskio: step %s, task %d: %w", target.Step, target.Task, fs.ErrNotExist)
	}
	return a.use(func() error { return read(a) })
}

func (g *Gatherer) forget(a *attendance) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.steps[a.id] == a {
		delete(g.steps, a.id)
	}
}
