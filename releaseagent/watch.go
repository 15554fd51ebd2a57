package releaseagent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const (
	defaultGrace = 10 * time.Second

	// A failure that lasts must not fill the log or keep taking the lock.
	firstRetry = 5 * time.Second
	lastRetry  = 10 * time.Minute

	// The kernel tells of a closed file a moment before it drops the file's locks.
	// So a claim that is still there is looked at again, a few times.
	firstRecheck = 5 * time.Millisecond
	lastRecheck  = 10 * time.Second
)

// WatchConfig configures [Agent.Watch]. The zero value works.
type WatchConfig struct {
	// Grace is how long a new cgroup that has never had a process may stay, in case
	// its maker does not take the lock. The default is 10 seconds.
	Grace time.Duration
}

// Watch sweeps dir, in a v2 hierarchy, and then removes each cgroup there as soon
// as it is empty and its manager is gone. dir is as for [Agent.Sweep], and may
// come and go. Watch returns the error of ctx when that ends, or an earlier one if
// dir is refused or the first sweep lacks permission. Other failures are logged
// and tried again.
//
// On v1 the error matches [errors.ErrUnsupported]: see [Agent.Install].
func (a *Agent) Watch(ctx context.Context, dir string, cfg WatchConfig) error {
	return wrap("watch", dir, a.watch(ctx, dir, cfg))
}

func (a *Agent) watch(ctx context.Context, dir string, cfg WatchConfig) error {
	if cfg.Grace < 0 {
		return fmt.Errorf("the grace period %v is negative", cfg.Grace)
	}
	roots, err := a.cgroupsAt(dir)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(roots, func(c cgroupfs.Cgroup) bool { return c.V2 })
	if i < 0 {
		return fmt.Errorf("cgroup v1 has no cgroup.events; install the hook instead: %w", errors.ErrUnsupported)
	}
	w := &watcher{Agent: a, root: roots[i], grace: cmp.Or(cfg.Grace, defaultGrace), due: map[plannedPass]time.Time{}, warnedOf: map[string]bool{}}
	if w.watches, err = newWatches(a.sys); err != nil {
		return err
	}
	defer func() { w.watches.close() }()
	first := plannedPass{dir: w.root.Dir, eager: true}
	err = w.run(ctx, first)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, ErrRefused), errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		return err
	case err != nil:
		// A failure that may pass must not leave the node without a watcher.
		w.retry(first, err)
	}
	a.logger.Info("releaseagent: watching", "dir", w.root.Dir)
	for {
		if err := w.await(ctx); err != nil {
			return err
		}
		w.runDue(ctx)
	}
}

// watcher is the state of one call of Watch.
type watcher struct {
	*Agent
	root     cgroupfs.Cgroup
	grace    time.Duration
	watches  *watches
	due      map[plannedPass]time.Time
	current  plannedPass
	warnedOf map[string]bool // unknown prefixes
}

// plannedPass is a pass that the watcher has to make.
type plannedPass struct {
	dir       string
	pruneOnly bool          // a child went: only dir and its parents may follow
	eager     bool          // no grace is given
	recheck   time.Duration // a claim file was closed: how soon to look again
	pause     time.Duration // it has failed: how long this try was put off
}

// schedule confines a pass to the watched directory.
func (w *watcher) schedule(e plannedPass, delay time.Duration) {
	if cgroupfs.IsWithin(e.dir, w.root.Dir) {
		e.dir = w.root.Dir
	} else if !cgroupfs.IsWithin(w.root.Dir, e.dir) {
		return
	}
	when := time.Now().Add(delay)
	earlier, isDue := w.due[e]
	if !isDue || when.Before(earlier) {
		w.due[e] = when
	}
}

// await sleeps until there are events or a pass is due.
func (w *watcher) await(ctx context.Context) error {
	waitCtx := ctx
	if len(w.due) > 0 {
		var cancel context.CancelFunc
		waitCtx, cancel = context.WithDeadline(ctx, slices.MinFunc(slices.Collect(maps.Values(w.due)), time.Time.Compare))
		defer cancel()
	}
	events, err := w.watches.notifier.Wait(waitCtx)
	if ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) {
		return ctx.Err()
	}
	for _, event := range events {
		if event.Change == cgroupfs.EventsWereLost {
			return w.startOver()
		}
		w.handle(event)
	}
	return err
}

// startOver drops every watch, since some are on cgroups that went unnoticed.
func (w *watcher) startOver() error {
	w.logger.Warn("releaseagent: the event queue overflowed; looking at everything again", "dir", w.root.Dir)
	w.watches.close()
	fresh, err := newWatches(w.sys)
	if err == nil {
		w.watches = fresh
		w.schedule(plannedPass{dir: w.root.Dir}, 0)
	}
	return err
}

func (w *watcher) handle(event cgroupfs.Event) {
	node := w.watches.byID[event.ID]
	if node == nil {
		return
	}
	e := plannedPass{dir: node.dir}
	switch event.Change {
	case cgroupfs.Created:
		e.dir += "/" + event.Name
	case cgroupfs.Deleted:
		w.watches.forget(node.dir + "/" + event.Name)
		e.pruneOnly = true
		if !cgroupfs.IsWithin(w.root.Dir, e.dir) {
			return
		}
	case cgroupfs.Modified:
		node.used = true
		populated, _ := cgroupfs.Populated(w.sys, w.cgroup(node.dir)) // the pass reports a failure
		if populated {
			return
		}
	case cgroupfs.WriterLeft:
		e.eager, e.recheck = true, firstRecheck
	}
	w.schedule(e, 0)
}

func (w *watcher) cgroup(dir string) cgroupfs.Cgroup {
	return cgroupfs.Cgroup{Hierarchy: w.root.Hierarchy, Dir: dir}
}

func (w *watcher) runDue(ctx context.Context) {
	now := time.Now()
	for e, when := range maps.Clone(w.due) {
		if when.After(now) {
			continue
		}
		delete(w.due, e)
		err := w.run(ctx, e)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			w.retry(e, err)
		}
	}
}

// retry gives grace even after an eager pass, since new cgroups come meanwhile.
func (w *watcher) retry(e plannedPass, err error) {
	e.eager, e.pause = false, min(max(2*e.pause, firstRetry), lastRetry)
	w.logger.Error("releaseagent: will try again", "dir", e.dir, "after", e.pause, "error", err)
	w.schedule(e, e.pause)
}

func (w *watcher) run(ctx context.Context, e plannedPass) error {
	var report Report
	p := w.newPass(ctx, SweepConfig{}, &report)
	p.watcher, w.current = w, e
	route, arrived := p.reach(w.cgroup(e.dir))
	inRoot := func(c place) bool { return cgroupfs.IsWithin(w.root.Dir, c.Dir) }
	if arrived && e.pruneOnly {
		p.prune(route, inRoot)
	} else if arrived {
		last := len(route) - 1
		gone := p.clear(route[last])
		if gone {
			p.prune(route[:last], inRoot)
		}
	}
	err := p.finish()
	for _, dir := range p.unknownPrefixes {
		if !w.warnedOf[dir] {
			w.warnedOf[dir] = true
			w.logger.Warn("releaseagent: jobs stay, since their prefix is not known", "dir", dir, "known", w.prefix.String())
		}
	}
	for _, dir := range report.Removed {
		w.watches.forget(dir)
		w.logger.Info("releaseagent: removed", "dir", dir)
	}
	claimed := slices.ContainsFunc(report.Kept, func(k Kept) bool { return k.Reason == Claimed })
	if claimed && 0 < e.recheck && e.recheck < lastRecheck {
		w.schedule(plannedPass{dir: e.dir, eager: e.eager, recheck: 4 * e.recheck}, e.recheck)
	}
	return err
}

// watch starts to watch what matters about c. Nothing inside a task does: there
// the job's user could use up the watches, and the task's own events cover it.
func (w *watcher) watch(c place) error {
	onTheWay := cgroupfs.IsWithin(c.Dir, w.root.Dir)
	parent := w.watches.byDir[filepath.Dir(c.Dir)]
	parentIsWatched := parent != nil && parent.ids[dirWatch] != 0
	if !onTheWay && (!parentIsWatched || len(c.Dir) > maxWatchedPath) {
		return nil
	}
	if c.role == userRole && w.watches.byDir[c.Dir] == nil {
		// Its claim file may have been closed just before the watch.
		w.schedule(plannedPass{dir: c.Dir}, time.Second)
	}
	var errs []error
	childrenMatter := c.role != taskRole && c.depth < maxSearchDepth
	if onTheWay || childrenMatter {
		errs = append(errs, w.watches.add(c.Dir, dirWatch, c.Dir, cgroupfs.Created|cgroupfs.Deleted))
	}
	removable := c.inJobs && cgroupfs.IsWithin(w.root.Dir, c.Dir)
	if c.role == taskRole || removable {
		errs = append(errs, w.watches.add(c.Dir, eventsWatch, c.File("cgroup.events"), cgroupfs.Modified))
	}
	if c.role == userRole {
		errs = append(errs, w.watches.add(c.Dir, claimWatch, cgroupfs.ClaimFile(c.Cgroup), cgroupfs.WriterLeft))
	}
	return cmp.Or(errs...)
}

// inGrace reports whether c is new and has never had a process, and if so
// arranges to come back to it.
func (w *watcher) inGrace(c place) bool {
	node := w.watches.byDir[c.Dir]
	// The prefix that the caller named may have been made for a job that is to come.
	isWatchedPrefix := c.Dir == w.root.Dir && c.role == prefixRole
	getsNoGrace := w.current.eager && !isWatchedPrefix
	if node == nil || node.used || getsNoGrace {
		return false
	}
	left := w.grace - time.Since(node.since)
	if left <= 0 {
		return false
	}
	// A process may have come and gone before the watch was there.
	stat, err := w.sys.ReadFile(c.File("cpu.stat"))
	if err == nil && !bytes.HasPrefix(stat, []byte("usage_usec 0\n")) {
		node.used = true
		return false
	}
	w.schedule(plannedPass{dir: c.Dir}, left)
	return true
}
