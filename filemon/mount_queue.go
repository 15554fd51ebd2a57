package filemon

import (
	"syscall"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

const (
	// A mount gets another thread when its queue has not emptied for this long.
	addThreadAfter = 20 * time.Millisecond

	// Users can make mounts, and Go aborts at 10,000 threads. Past the first
	// limit a mount gets only one thread, and past the second none.
	manyThreads = 1024
	maxThreads  = 4096

	// maxLinks limits the links and runs of ".." in one path.
	maxLinks = 64
)

// A mountQueue holds the checks that wait for one mount. A blocked call cannot
// be cancelled, so each mount has threads of its own, and only so many.
type mountQueue struct {
	mount   hostfs.Mount
	waiting watchList
	threads int
	since   moment // when the queue began, or last got a thread
}

func (q *mountQueue) remove(w *watch) {
	q.waiting.remove(byMount, w)
	w.queue, w.stage = nil, idle
}

// target returns the path that the check is to ask about next.
func (w *watch) target() string {
	switch {
	case w.rare == nil:
		return w.path
	case w.rare.linksTaken > 0:
		return w.rare.linkTarget
	case w.rare.tidyPath != "":
		return w.rare.tidyPath
	}
	return w.path
}

// beforeRound moves the waiting checks to their new queues after a mount or unmount.
func (s *FileSensor) beforeRound() {
	changed := s.storage.Refresh()
	if !changed {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.clock.now()
	for _, q := range s.queues {
		q.waiting.each(byMount, func(w *watch) {
			if s.storage.Find(w.target()).ID != q.mount.ID {
				q.remove(w)
				s.enqueue(w, now)
			}
		})
	}
}

func (s *FileSensor) check(w *watch, now moment) {
	if w.path == "" {
		s.finish(w, &checkResult{}, now, now) // it has only counters
		return
	}
	if w.rare != nil {
		w.rare.linksTaken = 0
	}
	s.enqueue(w, now)
}

func (s *FileSensor) enqueue(w *watch, now moment) {
	mount := s.storage.Find(w.target())
	q := s.queues[mount.ID]
	if q == nil {
		q = &mountQueue{}
		s.queues[mount.ID] = q
	}
	q.mount = mount
	if q.waiting.first == nil {
		q.since = now
	}
	q.waiting.push(byMount, w)
	w.queue, w.stage = q, queued
}

func (s *FileSensor) afterRound(now moment) moment {
	s.rounds++
	next := never
	for id, q := range s.queues {
		if q.waiting.first == nil && q.threads == 0 {
			delete(s.queues, id)
		}
		next = min(next, s.addThreadIfNeeded(q, now))
	}
	return next
}

// addThreadIfNeeded returns when to look at q again. One thread is the cheapest
// way to serve a healthy local mount.
func (s *FileSensor) addThreadIfNeeded(q *mountQueue, now moment) moment {
	if q.waiting.first == nil {
		return never
	}
	if q.threads >= s.threadsPerMount {
		return now + time.Second // the mount may be replaced, which frees the queue
	}
	if q.threads == 0 || now-q.since >= addThreadAfter {
		q.since = now
		limit := manyThreads
		if q.threads == 0 {
			limit = maxThreads
		}
		if s.threads < limit {
			q.threads++
			s.threads++
			go s.work(q)
		}
	}
	return q.since + addThreadAfter
}

func (s *FileSensor) afterLastRound() { s.storage.Close() }

// work is one of a mount's threads.
func (s *FileSensor) work(q *mountQueue) {
	p := s.storage.newProber()
	s.mu.Lock()
	defer s.mu.Unlock()
	for q.waiting.first != nil {
		now := s.clock.now()
		for q.waiting.first != nil {
			now = s.checkFirst(q, p, now)
		}
		// This can block on the mount too, so the thread still counts.
		s.mu.Unlock()
		p.Release()
		s.mu.Lock()
	}
	q.threads--
	s.threads--
}

// checkFirst makes the first check in q, and returns the time after it.
// It gives up the lock for as long as the storage takes.
func (s *FileSensor) checkFirst(q *mountQueue, p prober, began moment) moment {
	w := q.waiting.first
	q.waiting.remove(byMount, w)
	w.stage = running
	query := hostfs.Query{Path: w.target(), User: w.user, Refresh: w.refresh, Remote: q.mount.Remote, Round: s.rounds}
	if q.mount.Remote && w.nextMissBlames() {
		query.RefreshFrom = q.mount.Point // no job is blamed on the word of a cache
	}
	result := checkResult{mount: q.mount.Point, onNFS: q.mount.NFS}

	var linkTarget string
	s.mu.Unlock()
	result.state, linkTarget, result.err = p.Probe(query)
	s.mu.Lock()
	if w.phase == active && linkTarget == "" {
		s.lookForOutage(w, p, query, &result)
	}
	now := s.clock.now()
	w.queue, w.stage = nil, idle
	if w.phase != active {
		return now
	}

	if linkTarget != "" {
		if w.needRare().linksTaken < maxLinks {
			s.followLink(w, linkTarget, now)
			return now
		}
		result.err = syscall.ELOOP
	}
	if result.err == nil {
		w.lazyAccessTime = w.signs&AccessTime != 0 && q.mount.LazyAccessTime
		if w.lazyAccessTime {
			s.warnOfLazyAccessTime(w, q.mount.Point)
		}
	}
	s.finish(w, &result, began, now)
	return now
}

// followLink sends a check on to the mount that a link leads to.
func (s *FileSensor) followLink(w *watch, target string, now moment) {
	w.rare.linksTaken++
	w.rare.linkTarget = target
	s.enqueue(w, now)
	s.wakeBy(s.addThreadIfNeeded(w.queue, now))
}
