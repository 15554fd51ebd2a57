package hierarchy

import (
	"context"

	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// makeRoomForFork lets a task have the last process that its limit allows. On v1
// the thread that forks is inside the task's cgroup meanwhile, and counts. So a
// step's starts take turns, and a limit with room for just one more is raised by
// one until restore is called. The limit's file is marked, since the peak is now wrong.
func (s *starter) makeRoomForFork(ctx context.Context) (restore func(), err error) {
	t := s.driver.controllers[limit.PidsController]
	step, has := s.partIn(t)
	if !has || t.V2 {
		return func() {}, nil
	}
	if err := s.forking.Lock(ctx); err != nil {
		return nil, err
	}
	for _, c := range []cgroupfs.Cgroup{step, step.Parent()} {
		_ = s.sys.Chmod(c.File("pids.max"), cgroupfs.MarkedMode) // at worst its peak is one too high
	}
	var raised []cgroupfs.Cgroup
	restore = func() {
		defer s.forking.Unlock()
		for _, c := range raised {
			if err := s.addToPidsLimit(context.WithoutCancel(ctx), t, c, -1); err != nil {
				s.driver.cfg.Logger.Warn("cgroupacct: a limit on processes stays one too high", "cgroup", c.Dir, "error", err)
			}
		}
	}
	for _, c := range []cgroupfs.Cgroup{step, step.Parent()} {
		most, limited := limit.MostPids(s.sys, c)
		current := limit.CurrentPids(s.sys, c)
		if !limited || current != most-1 {
			continue
		}
		if err := s.addToPidsLimit(ctx, t, c, +1); err != nil {
			restore()
			return nil, err
		}
		raised = append(raised, c)
	}
	return restore, nil
}

// hasTruePidsPeak takes a step's or a job's cgroup in one tree.
func (f *footprint) hasTruePidsPeak(c cgroupfs.Cgroup) bool {
	if c.V2 || !c.Has(limit.PidsController) {
		return true
	}
	wasVisited, _ := cgroupfs.IsMarked(f.sys, c.File("pids.max"))
	return !wasVisited
}

// addToPidsLimit takes the lock, because several managers may share a job's limit.
func (s *starter) addToPidsLimit(ctx context.Context, t *tree, c cgroupfs.Cgroup, change int64) error {
	return t.lock.Do(ctx, func() error {
		most, limited := limit.MostPids(s.sys, c)
		if !limited {
			return nil
		}
		return s.driver.kernel.LimitPids(c, most+change)
	})
}
