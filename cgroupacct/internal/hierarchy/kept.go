package hierarchy

import (
	"context"
	"fmt"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

var _ kept.Group = (*Group)(nil)

// KeepForRecovery implements [kept.Group].
func (g *Group) KeepForRecovery() error {
	wasKept := g.isKept.Swap(true)
	if wasKept {
		return nil
	}
	for _, p := range g.liveParts() {
		if err := g.sys.Chmod(p.step.Dir, g.stepMode()); err != nil {
			return err
		}
	}
	return nil
}

// LeaveFreezingTo implements [kept.Group].
func (g *Group) LeaveFreezingTo(freeze kept.Freezer) {
	g.signalling.Lock()
	defer g.signalling.Unlock()
	g.otherFreezer = freeze
}

// Place implements [kept.Group].
func (g *Group) Place(ctx context.Context, tasks []int) (kept.Places, error) {
	if err := g.checkRoomForProcesses(len(tasks)); err != nil {
		return kept.Places{}, err
	}
	places := kept.Places{Env: map[int][]string{}}
	for _, task := range tasks {
		in, err := g.cgroupsOf(task)
		if err == nil {
			_, err = g.makeTask(ctx, in)
		}
		if err == nil {
			places.Env[task], err = g.kernel.Expect(in)
		}
		if err != nil {
			return kept.Places{}, fmt.Errorf("task %d: %w", task, err)
		}
	}
	if g.driver.cfg.FS != nil {
		return places, nil // no other process can see a fake tree
	}
	for _, p := range g.allParts() {
		c := kernel.ForSpawn(p.step)
		places.Cgroups = append(places.Cgroups, c)
		if p.tree == g.driver.freezer && cgroupfs.Exists(g.sys, freezerFile(p.step)) {
			places.Freezer = &c
		}
	}
	return places, nil
}

// checkRoomForProcesses stands in for the kernel, which holds a fork to the limit
// but not a process that moves itself into a cgroup, as a keeper's child may.
func (g *Group) checkRoomForProcesses(count int) error {
	step, has := g.partIn(g.driver.controllers[limit.PidsController])
	if !has {
		return nil
	}
	for _, c := range []cgroupfs.Cgroup{step, step.Parent()} {
		most, limited := limit.MostPids(g.sys, c)
		current := limit.CurrentPids(g.sys, c)
		if limited && current+int64(count) > most {
			return fmt.Errorf("%s has %d of at most %d processes, and no room for %d more: %w", c.Dir, current, most, count, syscall.EAGAIN)
		}
	}
	return nil
}

// Tell implements [kept.Group]. Cgroups keep their usage without any rusage.
func (g *Group) Tell(task kept.Task) {
	g.addReader(task.Number)
	if in, err := g.cgroupsOf(task.Number); err == nil {
		g.kernel.Arrived(in, task.First)
	}
	if task.Rusage == nil {
		g.driver.commands.add(g, command{task.First, task.Number})
	} else {
		g.driver.commands.forget(g, command{task.First, task.Number})
	}
}

// Emptied implements [kept.Group].
func (*Group) Emptied(proc.Outcome) {}
