package cgroupacct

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
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// cgroupGroup is one step's cgroups.
type cgroupGroup struct {
	driver   *cgroupDriver
	sys      cgroupfs.System
	id       jobstep.StepID
	uid      uint32
	instance string
	parts    []*part // memory first

	setup   chan struct{} // held while task directories are made or unmade
	pending map[int]int   // joins under way for each task; under setup

	lastLook   sync.Once
	signalling sync.Mutex
	// starting is read-held by Start. Freezing a cgroup that a thread of ours is
	// visiting, or whose child it awaits, could stop this whole process.
	starting sync.RWMutex

	mu      sync.RWMutex
	readers map[int]*Reader // of each task that has had a process, and the whole step
}

// part is a step's cgroup in one tree.
type part struct {
	tree    *tree
	step    cgroupfs.Cgroup
	release func() // ends the claim
	removed atomic.Bool
}

func newCgroupGroup(d *cgroupDriver, id jobstep.StepID, uid uint32) *cgroupGroup {
	return &cgroupGroup{
		driver: d, sys: d.sys, id: id, uid: uid,
		setup: make(chan struct{}, 1), pending: map[int]int{}, readers: map[int]*Reader{},
	}
}

// open makes a group usable once it has all its parts.
func (g *cgroupGroup) open() error {
	info, err := g.sys.Stat(g.parts[0].step.Dir)
	g.instance = fmt.Sprintf("%s/%d", g.driver.bootID, info.Inode)
	g.addReader(jobstep.WholeStep)
	return err
}

// partIn returns the step's cgroup in a tree. A recovered step may lack one.
func (g *cgroupGroup) partIn(t *tree) (cgroupfs.Cgroup, bool) {
	for _, p := range g.parts {
		if p.tree == t && !p.removed.Load() {
			return p.step, true
		}
	}
	return cgroupfs.Cgroup{}, false
}

// liveParts leaves out those whose names another step may have taken by now.
func (g *cgroupGroup) liveParts() []*part {
	return slices.DeleteFunc(slices.Clone(g.parts), func(p *part) bool { return p.removed.Load() })
}

func (g *cgroupGroup) reader(task int) *Reader {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return g.readers[task]
}

func (g *cgroupGroup) addReader(task int) {
	if g.reader(task) != nil {
		return
	}
	in := func(t *tree) (cgroupfs.Cgroup, bool) {
		c, ok := g.partIn(t)
		if task != jobstep.WholeStep {
			c = c.Child(cgroupfs.TaskName(task))
		}
		return c, ok
	}
	reader := new(Reader)
	if c, ok := in(g.driver.memory); ok {
		reader.memory = newMemoryFiles(g.sys, c, g.driver.budget)
	}
	if c, ok := in(g.driver.cpu); ok {
		reader.cpu = newCPUFiles(g.sys, c, g.driver.budget)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.readers != nil {
		g.readers[task] = reader
	}
}

func (g *cgroupGroup) Sample(task int, usage *jobstep.Usage) error {
	reader := g.reader(task)
	if reader == nil {
		return errNoTask
	}
	return reader.sample(usage)
}

func (g *cgroupGroup) ID() jobstep.StepID { return g.id }
func (g *cgroupGroup) UID() uint32        { return g.uid }
func (g *cgroupGroup) Instance() string   { return g.instance }

func (g *cgroupGroup) Tasks() []int {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(g.readers)), func(task int) bool { return task == jobstep.WholeStep })
}

func (g *cgroupGroup) Remove(ctx context.Context) error {
	if step, ok := g.partIn(g.driver.memory); ok && !step.V2 {
		if err := g.forceEmpty(ctx, step); err != nil {
			return err
		}
	}
	for pause := (cgroupfs.Backoff{Max: 50 * time.Millisecond}); ; {
		// v1 stops listing a process a moment before it lets go of the cgroup.
		err := g.removeParts(ctx)
		if !errors.Is(err, syscall.EBUSY) {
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
func (g *cgroupGroup) forceEmpty(ctx context.Context, step cgroupfs.Cgroup) error {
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
func (g *cgroupGroup) removeParts(ctx context.Context) error {
	for _, p := range slices.Backward(g.parts) {
		err := p.tree.lock.Do(ctx, func() error {
			if !p.removed.Load() {
				if err := cgroupfs.RemoveTree(g.sys, p.step.Dir); err != nil {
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

func (g *cgroupGroup) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, reader := range g.readers {
		_ = reader.Close()
	}
	g.readers = nil
	for _, p := range g.parts {
		p.release()
	}
	return nil
}
