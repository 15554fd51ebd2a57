package releaseagent

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// clear removes what it may of c and all below it. c has been entered.
func (p *pass) clear(c place) (gone bool) {
	if !c.inJobs {
		p.search(c)
		return false
	}
	// The age is read first, since removing a child may renew it.
	young, err := p.isYoung(c)
	if err != nil {
		return p.fail(c, err)
	}
	if !young {
		gone = p.removeUnlisted(c)
	}
	if gone {
		return true
	}
	if c.isTooDeep() {
		return p.clearWhole(c, young)
	}
	if err := p.noteRunning(&c); err != nil {
		return p.fail(c, err)
	}

	removedBefore := len(p.report.Removed)
	childless := p.clearChildren(c)
	// The watcher's grace is for a cgroup that was never used, and one that held
	// a stale child was.
	graceIsOver := p.watcher != nil && len(p.report.Removed) > removedBefore
	switch {
	case p.mustLeave(c):
		return false
	case c.role == taskRole && c.task == runningTask:
		return p.keep(c, InUse)
	case young && !graceIsOver:
		return p.keep(c, TooYoung)
	case !childless:
		p.syncCpuset(c)
		return p.keep(c, HasChildren)
	}
	return p.remove(c)
}

// search looks for job hierarchies below c, which is in none.
func (p *pass) search(c place) {
	if c.depth >= maxSearchDepth || c.isTooDeep() {
		return
	}
	if err := p.noteRunning(&c); err != nil {
		p.fail(c, err)
		return
	}
	p.clearChildren(c)
}

// removeUnlisted tries the two commonest shapes, because listing a cgroup costs as
// much as removing it: a task that is an empty leaf, and a step with only task 0,
// as every batch script is.
func (p *pass) removeUnlisted(c place) (gone bool) {
	if p.cfg.DryRun {
		return false
	}
	asksAboutTasks := p.cfg.MinAge > 0 || p.cfg.Keep != nil || p.watcher != nil
	isPlainStep := c.role == stepRole && !asksAboutTasks && !c.inLiveSlurmStep
	if c.role != taskRole && !isPlainStep {
		return false
	}
	mayGoOn := p.secure(c)
	if !mayGoOn {
		return false
	}
	if isPlainStep {
		if err := p.rmdir(p.prefix.child(c, cgroupfs.TaskName(0))); err != nil {
			return false
		}
	}
	return p.rmdir(c) == nil
}

// clearWhole is clear for a cgroup that only a job can have made. What is below
// it goes with it or stays with it, and is not reported.
func (p *pass) clearWhole(c place, young bool) (gone bool) {
	if young {
		return p.keep(c, TooYoung)
	}
	p.endTurn()
	populated, err := p.populated(c.Cgroup)
	if err == nil && !populated && !p.cfg.DryRun {
		err = cgroupfs.RemoveBelow(p.ctx, p.sys, c.Dir)
	}
	switch {
	case p.stopped():
		return false
	case populated || errors.Is(err, syscall.EBUSY):
		return p.keep(c, InUse)
	case err != nil:
		return p.fail(c, err)
	}
	return p.remove(c)
}

func (p *pass) clearChildren(c place) (allGone bool) {
	if c.role == taskRole {
		p.endTurn() // the job chose how long the list is
	}
	names, err := p.sys.Subdirs(c.Dir)
	if err != nil {
		return p.fail(c, err)
	}
	allGone = true
	for _, name := range names {
		child := p.prefix.child(c, name)
		entered, gone := p.enter(&child)
		if entered {
			gone = p.clear(child)
		}
		allGone = allGone && gone
	}
	return allGone
}

func (p *pass) isYoung(c place) (bool, error) {
	if p.watcher != nil {
		return !p.madeByManager(c) && p.watcher.inGrace(c), nil
	}
	if p.cfg.MinAge <= 0 {
		return false, nil
	}
	info, err := p.sys.Stat(c.Dir)
	return time.Since(info.Changed) < p.cfg.MinAge, err
}

// remove removes c itself, if it is empty. c has been entered.
func (p *pass) remove(c place) (gone bool) {
	mayGoOn := p.secure(c)
	if !mayGoOn {
		return false
	}
	if c.role == prefixRole {
		limited, err := p.carriesLimit(c)
		if err != nil {
			return p.fail(c, err)
		}
		if limited || !p.prefix.removable() {
			return p.keep(c, SitePrefix)
		}
	}
	synced := p.syncCpuset(c)
	if !synced {
		return false
	}
	err := p.rmdir(c)
	if err == nil {
		return true
	}
	if !errors.Is(err, syscall.EBUSY) {
		return p.fail(c, err)
	}
	info, err := p.sys.Stat(c.Dir)
	if err == nil && info.HasSubdirs && !p.cfg.DryRun {
		return p.keep(c, HasChildren)
	}
	return p.keep(c, InUse)
}

// rmdir leaves it to the kernel to refuse a cgroup that is not empty.
func (p *pass) rmdir(c place) (err error) {
	if p.cfg.DryRun {
		err = p.wouldRmdir(c)
	} else {
		err = p.sys.Rmdir(c.Dir)
	}
	if err == nil {
		p.report.Removed = append(p.report.Removed, c.Dir)
	}
	return err
}

// wouldRmdir is asked only once all the children of c would go.
func (p *pass) wouldRmdir(c place) error {
	if c.ownsCpuset() {
		return nil // its strays would be moved first
	}
	pids, err := cgroupfs.Pids(p.sys, c.Dir)
	if len(pids) > 0 {
		return syscall.EBUSY
	}
	if !c.V2 {
		return cgroupfs.IgnoreGone(err)
	}
	// A threaded cgroup lists no processes.
	populated, err := cgroupfs.Populated(p.sys, c.Cgroup)
	if populated {
		return syscall.EBUSY
	}
	return err
}

// prune removes the end of a route and then its parents, for as long as they are
// wanted and empty.
func (p *pass) prune(route []place, wanted func(place) bool) {
	for _, c := range slices.Backward(route) {
		if !c.inJobs || !wanted(c) {
			return
		}
		gone := p.remove(c)
		if !gone {
			return
		}
	}
}
