package hierarchy

import (
	"context"
	"fmt"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/control"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

var _ kept.Group = (*Group)(nil)

// KeepForRecovery implements [kept.Group].
func (f *footprint) KeepForRecovery() error {
	wasKept := f.isKept.Swap(true)
	if wasKept {
		return nil
	}
	for _, p := range f.liveParts() {
		if err := f.sys.Chmod(p.step.Dir, f.stepMode()); err != nil {
			return err
		}
	}
	return nil
}

// Place implements [kept.Group].
func (s *starter) Place(ctx context.Context, tasks []int) (kept.Places, error) {
	if err := s.checkRoomForProcesses(len(tasks)); err != nil {
		return kept.Places{}, err
	}
	places := kept.Places{Env: map[int][]string{}}
	for _, task := range tasks {
		in, err := s.cgroupsOf(task)
		if err == nil {
			_, err = s.makeTask(ctx, in)
		}
		if err == nil {
			places.Env[task], err = s.driver.kernel.Expect(in)
		}
		if err != nil {
			return kept.Places{}, fmt.Errorf("task %d: %w", task, err)
		}
	}
	if s.driver.cfg.FS != nil {
		return places, nil // no other process can see a fake tree
	}
	for _, p := range s.allParts() {
		c := kernel.ForSpawn(p.step)
		places.Cgroups = append(places.Cgroups, c)
		if p.tree == s.driver.freezer && control.CanFreeze(s.sys, p.step) {
			places.Freezer = &c
		}
	}
	return places, nil
}

// checkRoomForProcesses stands in for the kernel, which holds a fork to the limit
// but not a process that moves itself into a cgroup, as a keeper's child may.
func (s *starter) checkRoomForProcesses(count int) error {
	step, has := s.partIn(s.driver.controllers[limit.PidsController])
	if !has {
		return nil
	}
	for _, c := range []cgroupfs.Cgroup{step, step.Parent()} {
		most, limited := limit.MostPids(s.sys, c)
		current := limit.CurrentPids(s.sys, c)
		if limited && current+int64(count) > most {
			return fmt.Errorf("%s has %d of at most %d processes, and no room for %d more: %w", c.Dir, current, most, count, syscall.EAGAIN)
		}
	}
	return nil
}

// Tell implements [kept.Group]. Cgroups keep their usage without any rusage.
func (s *starter) Tell(task kept.Task) {
	s.meter.addReader(task.Number)
	if in, err := s.cgroupsOf(task.Number); err == nil {
		s.driver.kernel.Arrived(in, task.First)
	}
	if task.Rusage == nil {
		s.processes.Remember(task.Number, task.First)
	} else {
		s.processes.Forget(task.Number, task.First)
	}
}

// Emptied implements [kept.Group].
func (*starter) Emptied(proc.Outcome) {}
