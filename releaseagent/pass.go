package releaseagent

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const (
	maxErrors = 10
	// lockTurn is how long a pass holds the lock before it lets managers in.
	lockTurn = 200 * time.Millisecond
)

// pass is one run over part of one hierarchy. The hook, the sweep and the watcher
// all remove through it, so they keep the same rules.
type pass struct {
	*Agent
	ctx     context.Context
	cfg     SweepConfig
	report  *Report
	watcher *watcher // nil unless it is the watcher's

	unlock   func() // nil while the lock is not held
	lockedAt time.Time
	lockless bool // the caller has the lock, or the pass only looks

	probe     cgroupfs.ByteProbe // of probePath, during this turn at the lock
	probePath string

	errs    []error
	aborted error
}

func (a *Agent) newPass(ctx context.Context, cfg SweepConfig, report *Report) *pass {
	return &pass{Agent: a, ctx: ctx, cfg: cfg, report: report}
}

// finish ends the pass and returns all that went wrong in it.
func (p *pass) finish() error {
	p.letGo()
	if more := len(p.errs) - maxErrors; more > 0 {
		p.errs = append(p.errs[:maxErrors], fmt.Errorf("and %d more", more))
	}
	return errors.Join(append(p.errs, p.aborted)...)
}

func (p *pass) stopped() bool {
	if p.aborted == nil {
		p.aborted = p.ctx.Err()
	}
	return p.aborted != nil
}

// giveWay lets go of a lock that has been held for long, until a waiter has had
// the time to take it.
func (p *pass) giveWay() {
	if p.unlock != nil && time.Since(p.lockedAt) > lockTurn {
		p.letGo()
		time.Sleep(cgroupfs.MaxLockPause + time.Millisecond)
	}
}

// hold makes sure of the lock for work on c.
func (p *pass) hold(c place) bool {
	if p.unlock == nil && !p.lockless && !p.stopped() {
		p.unlock, p.aborted = p.locks[c.Hierarchy].Take(p.ctx)
		p.lockedAt = time.Now()
	}
	return !p.stopped()
}

func (p *pass) letGo() {
	p.closeProbe()
	if p.unlock != nil {
		p.unlock()
		p.unlock = nil
	}
}

// keep returns false, as the functions that report whether a cgroup is gone do.
func (p *pass) keep(c place, reason Reason) (gone bool) {
	p.report.Kept = append(p.report.Kept, Kept{c.Dir, reason})
	return false
}

func (p *pass) fail(c place, err error) (gone bool) {
	if cgroupfs.IsGone(err) {
		return true
	}
	p.errs = append(p.errs, err)
	return p.keep(c, Failed)
}

// reach goes from the mount point down to target, and returns the places on the
// way, as far as they exist and nothing protects them.
func (p *pass) reach(target cgroupfs.Cgroup) (route []place, arrived bool) {
	names, _ := cgroupfs.Below(target.Mount, target.Dir)
	route = []place{{Cgroup: target.Top()}}
	p.observe(route[0])
	for i, name := range names {
		c := p.prefix.child(route[i], name)
		info, err := p.sys.Stat(c.Dir)
		if err == nil && !info.Mode.IsDir() {
			err = fmt.Errorf("%w: %.300q is a file or a symbolic link", ErrRefused, c.Dir)
		}
		if err != nil {
			p.fail(c, err)
			return route, false
		}
		if entered, _ := p.enter(c); !entered {
			return route, false
		}
		if i < len(names)-1 && !p.noteRunning(&c) {
			return route, false
		}
		route = append(route, c)
	}
	return route, true
}

// clear removes what it may of c and all below it. c has been entered.
func (p *pass) clear(c place) (gone bool) {
	if !c.inJobs {
		if p.noteRunning(&c) && c.depth < maxSearchDepth {
			p.clearChildren(c)
		}
		return false
	}
	// The age is read first, since removing a child may renew it.
	young, err := p.isYoung(c)
	if err != nil {
		return p.fail(c, err)
	}
	// Nearly every task is an empty leaf, for which one call is enough.
	if c.role == taskRole && !young && !p.cfg.DryRun && p.rmdir(c) == nil {
		return true
	}
	if p.clearSingleTask(c) {
		return true
	}
	if !p.noteRunning(&c) {
		return false
	}
	removedBefore := len(p.report.Removed)
	childless := p.clearChildren(c)
	switch {
	case p.stopped():
		return false
	case c.role == taskRole && c.task == runningTask:
		return p.keep(c, InUse)
	case young && (p.watcher == nil || len(p.report.Removed) == removedBefore):
		return p.keep(c, TooYoung)
	case !childless:
		p.syncCpuset(c)
		return p.keep(c, HasChildren)
	}
	return p.remove(c)
}

// clearSingleTask tries a step as one with only task 0, as every batch script is,
// because listing it would cost as much as removing it. It is for a pass that asks
// nothing about each task.
func (p *pass) clearSingleTask(c place) (gone bool) {
	if c.role != stepRole || p.cfg.DryRun || p.cfg.MinAge > 0 || p.cfg.Keep != nil || p.watcher != nil {
		return false
	}
	task := p.prefix.child(c, cgroupfs.TaskName(0))
	return task.role == taskRole && p.rmdir(task) == nil && p.rmdir(c) == nil
}

func (p *pass) clearChildren(c place) (allGone bool) {
	names, err := p.sys.Subdirs(c.Dir)
	if err == nil && len(names) > 0 && (c.depth >= maxDepth || len(c.Dir) > maxPathBytes) {
		err = fmt.Errorf("%.300q...: %w", c.Dir, errTooDeep)
	}
	if err != nil {
		return p.fail(c, err)
	}
	allGone = true
	for _, name := range names {
		child := p.prefix.child(c, name)
		entered, gone := p.enter(child)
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
	if !p.hold(c) {
		return false
	}
	if c.role == prefixRole && (!p.prefix.removable() || p.carriesLimit(c)) {
		return p.keep(c, SitePrefix)
	}
	if !p.syncCpuset(c) {
		return false
	}
	err := p.rmdir(c)
	if !errors.Is(err, syscall.EBUSY) {
		return err == nil || p.fail(c, err)
	}
	if info, err := p.sys.Stat(c.Dir); err == nil && info.HasSubdirs && !p.cfg.DryRun {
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

func (p *pass) wouldRmdir(c place) error {
	if c.ownsCpuset() {
		return nil // its strays would be moved first
	}
	populated, err := p.populated(c.Cgroup, maxDepth)
	if populated {
		return syscall.EBUSY
	}
	return err
}

// prune removes the end of a route and then its parents, for as long as they are
// wanted and empty.
func (p *pass) prune(route []place, wanted func(place) bool) {
	for i := len(route) - 1; i >= 0 && route[i].inJobs && wanted(route[i]); i-- {
		if !p.remove(route[i]) {
			return
		}
	}
}

// observe has the watcher, if there is one, watch c before anything is read of it.
func (p *pass) observe(c place) {
	if p.watcher == nil {
		return
	}
	if err := p.watcher.watch(c); err != nil {
		p.fail(c, err)
	}
}
