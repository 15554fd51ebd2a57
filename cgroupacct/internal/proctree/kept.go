package proctree

import (
	"context"

	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

var _ kept.Group = Group{}

// unseen is the pid of a first process that ended before /proc was read.
const unseen = 0

// KeepForRecovery implements [kept.Group]. No agent removes anything here.
func (Group) KeepForRecovery() error { return nil }

// LeaveFreezingTo implements [kept.Group]. Nothing is ever frozen here.
func (Group) LeaveFreezingTo(kept.Freezer) {}

// PlaceKeeper implements [kept.Group].
func (Group) PlaceKeeper(context.Context, int) error { return nil }

// Place implements [kept.Group].
func (g Group) Place(_ context.Context, tasks []int) (kept.Places, error) {
	places := kept.Places{Env: map[int][]string{}}
	for _, task := range tasks {
		places.Env[task] = g.step.Expect(task)
	}
	return places, nil
}

// Tell implements [kept.Group].
func (g Group) Tell(task kept.Task) { g.step.Tell(task) }

// Emptied implements [kept.Group].
func (g Group) Emptied(outcome proc.Outcome) {
	g.step.table.mu.Lock()
	defer g.step.table.mu.Unlock()
	g.step.outcome = outcome
}

// Tell follows a process that another has started, and all that it has used since
// its birth counts. The news may come after its end.
func (s *Step) Tell(news kept.Task) {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	owner := s.task(news.Number)
	if !owner.wasStarted && news.First.Pid != unseen {
		first := t.findFirst(owner, news)
		owner.started[first.pid], owner.wasStarted, owner.goneUnclaimed = first, true, nil
	}
	if news.Rusage == nil {
		return
	}
	for _, first := range owner.started {
		t.finish(first, *news.Rusage)
	}
	owner.reaped = owner.reaped.AtLeast(news.Rusage.Plus(news.Orphans.Counters))
	owner.peak = max(owner.peak, t.peakIn(news.Orphans))
}

// findFirst prefers what a scan has seen of the process, which would count twice otherwise.
func (t *Table) findFirst(owner *task, news kept.Task) *process {
	if p := owner.processes[news.First.Pid]; p != nil && p.start == news.First.Birth {
		return p
	}
	if p := owner.goneUnclaimed[news.First]; p != nil {
		return p
	}
	if news.Rusage == nil {
		if stat, err := t.stat(news.First.Pid); err == nil && stat.Process == news.First {
			return t.add(owner, stat)
		}
	}
	return &process{task: owner, pid: unseen, gone: true}
}
