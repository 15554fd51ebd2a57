package filemon

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
	"github.com/jobstep/jobstep/filemon/internal/lustre"
)

// An outage shows in three ways. A check blocks, which the scheduler notices by
// its deadline. It fails with an error that is not about the path. Or it gets its
// answer from the client's cache, while the job's writes wait. This file
// recognises the last two.

// maxViewAge is how long one reading of Lustre's targets may serve. A large
// file system has a thousand, each with a file to read.
const maxViewAge = time.Second

// isOutage reports whether a check's error is the fault of the storage or of
// this process. File systems have many codes for that (EIO, ETIMEDOUT, ESHUTDOWN,
// ESTALE, ENOTCONN), so it is the few that a job can cause that are listed.
func isOutage(err error) bool {
	if errors.Is(err, hostfs.ErrSwitchUser) {
		return true
	}
	errno, isErrno := errors.AsType[syscall.Errno](err)
	if !isErrno {
		return false
	}
	switch errno {
	case syscall.ENOENT, syscall.ENOTDIR, syscall.EACCES, syscall.EPERM, syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EINVAL:
		return false
	}
	return true
}

// lookForOutage sets result.outage or result.warning. It may give up the lock.
func (s *FileSensor) lookForOutage(w *watch, p prober, query hostfs.Query, result *checkResult) {
	mount := &w.queue.mount
	switch {
	case result.err != nil && isOutage(result.err):
		result.outage = result.err
	case mount.NFS && (w.awaitsStorage() || !w.fileShowsLife(result)):
		// During an outage, this node's own writes still grow the file in its cache.
		result.outage = s.askNFSServer(w, p, query)
	case mount.Lustre != "" && !w.fileShowsLife(result):
		view := s.lustreView(mount.Lustre, min(w.interval/4, maxViewAge), p)
		result.outage = view.Outage
		if view.Unknown != nil {
			result.warning = fmt.Sprintf("a Lustre outage cannot be ruled out: %q", view.Unknown)
		}
	}
}

// awaitsStorage reports whether an outage has begun, and has not been seen to end.
func (w *watch) awaitsStorage() bool {
	return w.health.outageReported() || (w.rare != nil && w.rare.inOutage)
}

// askNFSServer returns an error unless the server could have served the job.
func (s *FileSensor) askNFSServer(w *watch, p prober, query hostfs.Query) error {
	mount, began := w.queue.mount, s.clock.now()
	s.mu.Unlock()
	err := p.AskNFSServer(query, mount)
	s.mu.Lock()
	if isOutage(err) {
		return fmt.Errorf("ask the NFS server: %w", err)
	}
	// What kept this request waiting for so long did the same to the job's.
	took := s.clock.now() - began
	if took > max(w.interval, time.Second) {
		return fmt.Errorf("the NFS server took %v to answer", took.Round(time.Millisecond))
	}
	return nil
}

type datedView struct {
	lustre.View
	readAt moment
}

// lustreView returns the client's view of a file system's targets.
func (s *FileSensor) lustreView(name string, maxAge time.Duration, p prober) lustre.View {
	now := s.clock.now()
	kept, ok := s.lustreViews[name]
	if ok && now-kept.readAt <= maxAge {
		return kept.View
	}
	s.mu.Unlock()
	p.Release() // debugfs is closed to the job's user
	view := lustre.ReadView(s.kernelFiles, name)
	s.mu.Lock()
	s.lustreViews[name] = datedView{view, now}
	return view
}
