package filemon

import (
	"errors"
	"fmt"
	"strconv"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
	"github.com/jobstep/jobstep/filemon/internal/lustre"
)

// An outage shows in three ways. A check blocks, which the scheduler notices by
// its deadline. It fails with an error that is not about the path. Or it gets its
// answer from the client's cache, while the job's writes wait. This file
// recognises the last two.

const (
	// maxViewAge is how long one reading of Lustre's targets may serve. A large
	// file system has a thousand, each with files to read.
	maxViewAge = time.Second

	// settleTime is how long after an outage a server's refusals are not believed.
	// It is an NFS server's usual grace period.
	settleTime = 90 * time.Second
)

// isOutage reports whether a check's error is the fault of the storage or of
// this process. File systems have many codes for that (EIO, ETIMEDOUT, ESHUTDOWN,
// ESTALE, ENOTCONN), so it is the few that a job can cause that are listed.
func isOutage(err error) bool {
	if errors.Is(err, hostfs.ErrSwitchUser) || errors.Is(err, hostfs.ErrMountRefused) {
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

// lookForOutage adds to result what the storage says of itself. It may give up the lock.
func (s *FileSensor) lookForOutage(w *watch, p prober, query hostfs.Query, result *checkResult) {
	mount := &w.queue.mount
	switch {
	case result.err != nil && isOutage(result.err):
		result.outage = result.err
	case mount.NFS && (w.awaitsStorage() || !w.fileShowsLife(result)):
		// During an outage, this node's own writes still grow the file in its cache.
		result.outage = s.askNFSServer(w, p, query)
	case mount.Lustre != "" && !w.fileShowsLife(result):
		s.consultLustre(w, p, result)
	}
}

func (s *FileSensor) consultLustre(w *watch, p prober, result *checkResult) {
	view := s.lustreView(w.queue.mount.Lustre, min(w.interval/4, maxViewAge), p)
	// Two checks in a row see readings that are at least this far apart.
	result.outage = view.Outage(w.interval / 2)
	result.storageIsBusy = view.IsWaiting()
	if view.Unknown == nil {
		return
	}
	unknown := fmt.Errorf("a Lustre outage cannot be ruled out: %w", view.Unknown)
	if s.blameUnseen {
		result.warning = strconv.Quote(unknown.Error())
	} else {
		result.storageUnseen = unknown
		s.warnOfUnseenTargets(w, unknown)
	}
}

// warnOfUnseenTargets logs once for each file system.
func (s *FileSensor) warnOfUnseenTargets(w *watch, cause error) {
	mount := w.queue.mount
	if s.logger == nil || s.warnedOfLustre[mount.Lustre] || w.phase != active {
		return
	}
	s.warnedOfLustre[mount.Lustre] = true
	s.deliver(delivery{watch: w, call: func() {
		s.logger.Warn("filemon: no job is blamed for a file on this mount: run as root with debugfs mounted, or set BlameWhenStorageUnseen",
			"mount", mount.Point, "cause", cause)
	}})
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

// lustreView returns the client's view of a file system's targets.
func (s *FileSensor) lustreView(name string, maxAge time.Duration, p prober) lustre.View {
	now := s.clock.now()
	kept, ok := s.lustreViews[name]
	if ok && now-kept.ReadAt() <= maxAge {
		return kept
	}
	s.mu.Unlock()
	p.Release() // debugfs is closed to the job's user
	reading := lustre.Read(s.kernelFiles, name)
	s.mu.Lock()
	kept = s.lustreViews[name]
	if now >= kept.ReadAt() { // or another thread has a later reading
		kept = kept.Next(reading, now)
		s.lustreViews[name] = kept
	}
	return kept
}
