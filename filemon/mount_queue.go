package filemon

import (
	"errors"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

const (
	// A lane gets another thread when its queue has not emptied for this long.
	patience = 20 * time.Millisecond

	// Users can make mounts, and Go aborts at 10,000 threads. Past the first
	// limit a mount gets only one thread, and past the second none.
	crowdedThreads = 1024
	maxThreads     = 4096

	// A check that lacked a descriptor or memory is tried again after this long.
	shortageRetry = 100 * time.Millisecond

	// maxHops limits the links and runs of ".." in one path.
	maxHops = 64
)

// A lane holds the checks that wait for one mount. A blocked call cannot be
// cancelled, so each mount has threads of its own, and only so many.
type lane struct {
	mount    hostfs.Mount
	queue    list
	threads  int
	since    moment // when the queue began, or last got a thread
	shortage error  // what the latest call lacked, if anything
}

func (l *lane) dequeue(w *watch) {
	l.queue.remove(byMount, w)
	w.queued = false
}

// A route is how far a check has come along a path that has links or is not
// tidy. Most watches need none.
type route struct {
	start string
	next  string
	hops  int
}

// target returns the path that the check is to ask about next.
func (w *watch) target() string {
	switch {
	case w.route == nil:
		return w.path
	case w.route.hops == 0:
		return w.route.start
	}
	return w.route.next
}

// prepare moves the waiting checks to their new lanes after a mount or unmount.
func (s *FileSensor) prepare() {
	if !s.storage.Refresh() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.clock.now()
	for _, l := range s.lanes {
		l.queue.each(byMount, func(w *watch) {
			if s.storage.Find(w.target()).ID != l.mount.ID {
				l.dequeue(w)
				s.enqueue(w, now)
			}
		})
	}
}

func (s *FileSensor) check(w *watch, now moment) {
	if w.route != nil {
		w.route.hops = 0
	}
	s.enqueue(w, now)
	if w.silent {
		s.calendar.remove(w)
	} else {
		s.schedule(w, now+w.timeout)
	}
}

func (s *FileSensor) enqueue(w *watch, now moment) {
	mount := s.storage.Find(w.target())
	l := s.lanes[mount.ID]
	if l == nil {
		l = &lane{}
		s.lanes[mount.ID] = l
	}
	l.mount = mount
	if l.queue.first == nil {
		l.since = now
	}
	l.queue.push(byMount, w)
	w.lane, w.queued = l, true
}

func (s *FileSensor) tend(now moment) moment {
	s.rounds++
	next := never
	for id, l := range s.lanes {
		if l.queue.first == nil && l.threads == 0 {
			delete(s.lanes, id)
		}
		next = min(next, s.staff(l, now))
	}
	return next
}

// staff gives l a thread if it needs and may have one, and returns when to look
// again. One thread is the cheapest way to serve a healthy local mount.
func (s *FileSensor) staff(l *lane, now moment) moment {
	if l.queue.first == nil {
		return never
	}
	if l.threads >= s.threadsPerMount {
		return now + time.Second // the mount may be replaced, which frees the queue
	}
	if l.threads == 0 || now-l.since >= patience {
		l.since = now
		if s.threads < crowdedThreads || l.threads == 0 && s.threads < maxThreads {
			l.threads++
			s.threads++
			go s.work(l)
		}
	}
	return l.since + patience
}

func (s *FileSensor) release() { s.storage.Close() }

// work is one of a lane's threads.
func (s *FileSensor) work(l *lane) {
	p := s.storage.newProber()
	s.mu.Lock()
	defer s.mu.Unlock()
	for l.queue.first != nil {
		for now := s.clock.now(); l.queue.first != nil; {
			now = s.serve(l, p, now)
		}
		// This can block on the mount too, so the thread still counts.
		s.mu.Unlock()
		p.Release()
		s.mu.Lock()
	}
	l.threads--
	s.threads--
}

// serve makes the first check in l's queue, and returns the time after it.
// It gives up the lock for as long as the storage takes.
func (s *FileSensor) serve(l *lane, p prober, began moment) moment {
	w := l.queue.first
	l.dequeue(w)
	query := hostfs.Query{Path: w.target(), User: w.user, Refresh: w.refresh, Round: s.rounds}
	state, instead, err := s.probe(l, p, query)
	// The manager's shortage is no miss of the job's: the check has not returned yet.
	for l.shortage != nil && w.wanted() {
		s.mu.Unlock()
		select {
		case <-time.After(shortageRetry):
		case <-s.done:
		}
		s.mu.Lock()
		if w.wanted() {
			state, instead, err = s.probe(l, p, query)
		}
	}
	now := s.clock.now()

	w.lane = nil
	if !w.wanted() {
		return now
	}
	if instead != "" {
		if s.hop(w, instead, now) {
			return now
		}
		err = syscall.ELOOP
	}
	if err == nil {
		if w.lazy = w.signs&AccessTime != 0 && l.mount.LazyAccessTime; w.lazy {
			s.warnLazy(w, l.mount.Point)
		}
	}
	s.finish(w, state, err, began, now)
	return now
}

// probe makes one call, without the lock.
func (s *FileSensor) probe(l *lane, p prober, query hostfs.Query) (state hostfs.State, instead string, err error) {
	s.mu.Unlock()
	state, instead, err = p.Probe(query)
	s.mu.Lock()
	l.shortage = nil
	if err != nil && (errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)) {
		l.shortage = err
	}
	return state, instead, err
}

// hop sends a check on to where a link leads, unless it has come too far.
func (s *FileSensor) hop(w *watch, path string, now moment) bool {
	if w.route == nil {
		w.route = &route{start: w.path}
	}
	if w.route.hops == maxHops {
		return false
	}
	w.route.hops++
	w.route.next = path
	s.enqueue(w, now)
	s.wakeBy(s.staff(w.lane, now))
	return true
}
