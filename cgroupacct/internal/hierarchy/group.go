package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Group is one step's cgroups: a part in each tree, and below each part a
// directory for each task. Its cgroupacct.Step owns it and closes it.
//
// A start takes setup and then a tree's lock to make the directories. It lets both
// go before it passes starts and takes forking. A signal takes starts and then
// signalling, or only tries for starts. mu guards readers, and comes last.
type Group struct {
	driver   *Driver
	sys      cgroupfs.System
	kernel   kernel.Kernel
	id       jobstep.StepID
	uid      uint32
	instance string
	parts    atomic.Pointer[[]*part] // memory first; a change of limits may add one

	isKept       atomic.Bool // for recovery, whatever the driver's configuration says
	oomScore     int
	oomKillsStep bool
	devices      *kernel.DeviceRules // in force, or nil if unknown; only a change of limits uses it
	suspended    atomic.Bool
	forking      syncx.Mutex // held by a start in a v1 pids cgroup

	setup   syncx.Mutex // held while task directories are made or unmade
	pending map[int]int // joins under way for each task; under setup

	// partial has the recovered tasks that lack some of their cgroups, as when a
	// manager died while making them. Their readers miss the files that a join adds.
	partial sync.Map

	lastLook     sync.Once
	starts       startGate
	signalling   sync.Mutex   // held from the freeze for a signal until the thaw
	otherFreezer kept.Freezer // nil unless a keeper has the freezer; under signalling

	mu      sync.RWMutex
	readers map[int]*stat.Reader // of each task that has had a process, and the whole step
}

// part is a step's cgroup in one tree.
type part struct {
	tree    *tree
	step    cgroupfs.Cgroup
	release func() // ends the claim
	removed atomic.Bool
}

func newGroup(d *Driver, id jobstep.StepID, uid uint32) *Group {
	return &Group{
		driver: d, sys: d.sys, kernel: d.kernel, id: id, uid: uid,
		pending: map[int]int{}, readers: map[int]*stat.Reader{},
	}
}

// open makes a group usable once it has all its parts.
func (g *Group) open() error {
	info, err := g.sys.Stat(g.allParts()[0].step.Dir)
	g.instance = fmt.Sprintf("%s/%d", g.driver.bootID, info.Inode)
	g.addReader(jobstep.WholeStep)
	return err
}

// allParts returns a list that never changes.
func (g *Group) allParts() []*part {
	if parts := g.parts.Load(); parts != nil {
		return *parts
	}
	return nil
}

// setParts has one caller at a time: a Create, a Recover or a change of limits.
func (g *Group) setParts(parts []*part) { g.parts.Store(&parts) }

func (g *Group) appendPart(p *part) { g.setParts(append(slices.Clip(g.allParts()), p)) }

// partIn returns the step's cgroup in a tree. A recovered step may lack one.
func (g *Group) partIn(t *tree) (cgroupfs.Cgroup, bool) {
	for _, p := range g.allParts() {
		if p.tree == t && !p.removed.Load() {
			return p.step, true
		}
	}
	return cgroupfs.Cgroup{}, false
}

// liveParts leaves out those whose names another step may have taken by now.
func (g *Group) liveParts() []*part {
	return slices.DeleteFunc(slices.Clone(g.allParts()), func(p *part) bool { return p.removed.Load() })
}

func (g *Group) reader(task int) *stat.Reader {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.readers[task]
}

func (g *Group) addReader(task int) {
	_, wasPartial := g.partial.LoadAndDelete(task)
	old := g.reader(task)
	if old != nil && !wasPartial {
		return
	}
	if old != nil {
		defer old.Close()
	}
	in := func(t *tree) *cgroupfs.Cgroup {
		c, ok := g.partIn(t)
		if !ok {
			return nil
		}
		if task != jobstep.WholeStep {
			c = c.Child(cgroupfs.TaskName(task))
		}
		return &c
	}
	reader := stat.NewReader(g.sys, in(g.driver.memory), in(g.driver.cpu), g.driver.budget)
	g.mu.Lock()
	defer g.mu.Unlock()
	isWanted := g.readers != nil && g.readers[task] == old
	if !isWanted {
		_ = reader.Close()
		return
	}
	g.readers[task] = reader
}

// Sample reads a task, or the whole step.
func (g *Group) Sample(task int, usage *jobstep.Usage) error {
	reader := g.reader(task)
	if reader == nil {
		return failure.ErrNoTask
	}
	return reader.Sample(usage)
}

// ID returns the step's id.
func (g *Group) ID() jobstep.StepID { return g.id }

// UID returns the step's user.
func (g *Group) UID() uint32 { return g.uid }

// Instance differs between two steps that had the same id at different times.
func (g *Group) Instance() string { return g.instance }

// Dir returns the step's directory in the memory hierarchy, while it has one.
func (g *Group) Dir() (dir string, ok bool) {
	step, ok := g.partIn(g.driver.memory)
	if !ok || g.driver.cfg.FS != nil {
		return "", false // no directory of the host is that of a fake tree
	}
	return step.Dir, true
}

// Tasks lists the tasks that have had a process, in order.
func (g *Group) Tasks() []int {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(g.readers)), func(task int) bool { return task == jobstep.WholeStep })
}

// Remove deletes the step's cgroups, with all that the job made in them.
func (g *Group) Remove(ctx context.Context) error {
	if step, ok := g.partIn(g.driver.memory); ok && !step.V2 {
		if err := g.forceEmpty(ctx, step); err != nil {
			return err
		}
	}
	pause := syncx.Backoff{Max: 50 * time.Millisecond}
	for {
		// v1 stops listing a process a moment before it lets go of the cgroup.
		err := g.removeParts(ctx)
		if err == nil {
			return g.driver.pruneKeepers(ctx)
		}
		if !errors.Is(err, syscall.EBUSY) && !cgroupfs.OutOfDescriptors(err) {
			return err
		}
		if waitErr := errors.Join(g.Kill(ctx), pause.Wait(ctx)); waitErr != nil {
			return fmt.Errorf("%w: %w", err, waitErr)
		}
	}
}

// forceEmpty reclaims the step's page cache, which would otherwise keep its
// cgroups alive inside the kernel. That can wait on storage, so it runs outside
// the lock and is abandoned at the deadline.
func (g *Group) forceEmpty(ctx context.Context, step cgroupfs.Cgroup) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = g.sys.WriteFile(step.File("memory.force_empty"), "0") // rmdir works without it
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("reclaim the memory of %s: %w", step.Dir, ctx.Err())
	}
}

// removeParts takes the memory cgroup last, since it holds most of the usage.
func (g *Group) removeParts(ctx context.Context) error {
	for _, p := range slices.Backward(g.allParts()) {
		// The job chose how much there is below, so the lock is not held for that.
		if !p.removed.Load() {
			if err := cgroupfs.RemoveBelow(ctx, g.sys, p.step.Dir); err != nil {
				return err
			}
		}
		err := p.tree.lock.Do(ctx, func() error {
			if !p.removed.Load() {
				if err := cgroupfs.IgnoreGone(g.sys.Rmdir(p.step.Dir)); err != nil {
					return err
				}
				p.removed.Store(true)
				p.release()
			}
			return p.tree.prune(p.step.Parent())
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Close ends the step's claims and harms no process.
func (g *Group) Close() error {
	g.driver.commands.forgetGroup(g)
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, reader := range g.readers {
		_ = reader.Close()
	}
	g.readers = nil
	for _, p := range g.allParts() {
		p.release()
	}
	return nil
}
