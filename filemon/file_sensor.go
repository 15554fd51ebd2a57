package filemon

import (
	"cmp"
	"slices"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
	"github.com/jobstep/jobstep/filemon/internal/lustre"
	"github.com/jobstep/jobstep/internal/fsuser"
)

// FileSensor alerts when files stop changing. One serves a whole node: its
// limits on threads hold across all of its watches. It also takes requests that
// have only Counters.
type FileSensor struct {
	engine
	storage         storage
	threadsPerMount int
	blameUnseen     bool

	// Guarded by the engine's lock.
	queues         map[int]*mountQueue // by mount id; only those with work
	threads        int
	rounds         uint64
	lastUser       *fsuser.User           // shared by the watches that a user starts in a row
	lustreViews    map[string]lustre.View // by the name of the file system
	warnedOfLustre map[string]bool        // likewise
}

// Open reads the mount table and returns a running sensor, which the caller closes.
func Open(cfg Config) (*FileSensor, error) {
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	storage, err := openStorage(cfg.FS)
	if err != nil {
		return nil, err
	}
	s := &FileSensor{
		storage: storage, threadsPerMount: cmp.Or(cfg.ThreadsPerMount, 8),
		queues: make(map[int]*mountQueue), blameUnseen: cfg.BlameWhenStorageUnseen,
		lustreViews: make(map[string]lustre.View), warnedOfLustre: make(map[string]bool),
	}
	s.init(cfg, s)
	return s, nil
}

// Start begins a watch, without touching the file system. The first check only
// takes a baseline. A bad request's error matches [ErrInvalid], [ErrDuplicate]
// or [ErrLimit].
func (s *FileSensor) Start(req Request) error { return s.startWatch(req) }

func (s *FileSensor) accept(req Request) (*watch, error) {
	if req.hasOnlyCounters() {
		return s.add(&req)
	}
	if err := req.validateFile(); err != nil {
		return nil, req.refuse(err)
	}
	user, err := s.storage.userFor(req.User, req.Refresh)
	if err != nil {
		return nil, req.refuse(err)
	}
	w, err := s.add(&req)
	if err != nil {
		return nil, err
	}
	tidy := hostfs.Tidy(req.Path)
	if tidy != req.Path {
		w.needRare().tidyPath = tidy
	}
	if user != nil {
		if !user.Equal(s.lastUser) {
			s.lastUser = &fsuser.User{UID: user.UID, GID: user.GID, Groups: slices.Clone(user.Groups)}
		}
		w.user = s.lastUser
	}
	return w, nil
}

// Stats is a view of a [FileSensor]'s load.
type Stats struct {
	Watches int
	Threads int    // making checks now, those that hung mounts pin among them
	Checks  uint64 // finished since the sensor was opened
	Skipped uint64 // left out because the one before was late or slow
}

// Stats returns the sensor's load, also after Close.
func (s *FileSensor) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Stats{Watches: len(s.watches), Threads: s.threads, Checks: s.tally.checks, Skipped: s.tally.skipped}
}
