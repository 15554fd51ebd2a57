package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/control"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Group is one step's cgroups: a part in each tree, and below each part a
// directory for each task. Its cgroupacct.Step owns it and closes it.
//
// The group itself is made, recovered and removed. Each other job belongs to one
// of the types that it embeds, which has the state and the locks for that job.
type Group struct {
	*footprint
	*meter
	*starter
	*limiter
	*control.Freezer
	*control.Processes

	instance     string
	oomKillsStep bool
}

func newGroup(d *Driver, id jobstep.StepID, uid uint32) *Group {
	f := &footprint{driver: d, sys: d.sys, id: id, uid: uid}
	m := &meter{footprint: f, readers: map[int]*stat.Reader{}}
	freezer := control.NewFreezer(d.sys, d.kernel, f, d.cfg.Logger)
	processes := control.NewProcesses(d.sys, d.kernel, f, freezer, &d.commands)
	return &Group{
		footprint: f, meter: m, Freezer: freezer, Processes: processes,
		starter: &starter{footprint: f, meter: m, processes: processes, pending: map[int]int{}},
		limiter: &limiter{footprint: f, meter: m, processes: processes, freezer: freezer},
	}
}

// open makes a group usable once it has all its parts.
func (g *Group) open() error {
	info, err := g.sys.Stat(g.allParts()[0].step.Dir)
	g.instance = fmt.Sprintf("%s/%d", g.driver.bootID, info.Inode)
	g.addReader(jobstep.WholeStep)
	return err
}

// Instance differs between two steps that had the same id at different times.
func (g *Group) Instance() string { return g.instance }

// Kill is [control.Processes.Kill] after a last look at the memory in use.
func (g *Group) Kill(ctx context.Context) error {
	g.lastLook.Do(g.notePeaks)
	return g.Processes.Kill(ctx)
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
		if !errors.Is(err, syscall.EBUSY) && !errkind.OutOfDescriptors(err) {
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

// Close ends the step's claims and harms no process.
func (g *Group) Close() error {
	g.ForgetAll()
	g.closeReaders()
	for _, p := range g.allParts() {
		p.release()
	}
	return nil
}
