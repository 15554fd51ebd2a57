package cgroupacct

import (
	"context"
	"errors"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/syncx"
)

// OOMKill says that the kernel has killed a process of a task for want of memory.
type OOMKill struct {
	Task int
	// Count is how many of the task's processes it has killed so far.
	Count uint64
}

// WatchOOM calls report within a second of each OOM kill in the step, and at once
// for those that came before the call. Kills that follow each other closely may
// come as one report. A step may have any number of watchers.
//
// It returns nil once the step is finished and every kill has been reported, and
// otherwise when ctx ends or the node is closed. Without cgroups the error matches
// [errors.ErrUnsupported].
func (s *Step) WatchOOM(ctx context.Context, report func(OOMKill)) error {
	if s.cgroups == nil {
		return s.wrap("watch", lacksCgroups(s.node.driver))
	}
	return s.wrap("watch", s.watchOOM(ctx, report))
}

func (s *Step) watchOOM(ctx context.Context, report func(OOMKill)) error {
	wake := syncx.NewWakeup()
	stop := s.cgroups.NotifyOOM(wake)
	defer stop()
	reported := map[int]uint64{}
	for {
		s.mu.RLock()
		finished, released, joining := s.finished, s.released, s.joining > 0
		s.mu.RUnlock()
		if released && !finished {
			return errRemoved
		}
		err := s.reportOOMKills(reported, report)
		if finished || errors.Is(err, errors.ErrUnsupported) {
			return err
		}
		// The kill may be in a task that could not be read, or is not yet listed.
		var retry <-chan time.Time
		if err != nil || joining {
			retry = time.After(time.Second / 4)
		}
		select {
		case <-wake:
		case <-retry:
		case <-s.ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// reportOOMKills reports each task whose count is above what it was.
func (s *Step) reportOOMKills(reported map[int]uint64, report func(OOMKill)) error {
	var usage jobstep.Usage
	var failed error
	for _, task := range s.Tasks() {
		err := s.Sample(task, &usage)
		count, counted := usage.Get(OOMKills)
		_, hasMemory := usage.Get(MemoryCurrent)
		switch {
		case count > reported[task]:
			reported[task] = count
			report(OOMKill{task, count})
		case err != nil:
			failed = err
		case hasMemory && !counted:
			return failure.Unsupported("OOM kills are counted only from Linux 4.13 on")
		}
	}
	return failed
}

// enforceOOMKillsStep starts the watch of a step that has the option. It ends with
// the step.
func (s *Step) enforceOOMKillsStep() {
	if s.cgroups == nil || !s.cgroups.OOMKillsStep() {
		return
	}
	go func() {
		// A process that outlives this kill is reported by Finish, which tries again.
		_ = s.watchOOM(context.Background(), func(OOMKill) { _ = s.Kill(context.Background()) })
	}()
}
