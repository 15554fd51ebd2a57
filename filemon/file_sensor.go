package filemon

import (
	"cmp"
	"slices"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

// FileSensor alerts when files stop changing. One serves a whole node: its
// limits on threads hold across all of its watches.
type FileSensor struct {
	engine
	storage         storage
	threadsPerMount int

	// Guarded by the engine's lock.
	lanes    map[int]*lane // by mount id; only those with work
	threads  int
	rounds   uint64
	lastUser *hostfs.User // shared by the watches that a user starts in a row
	waits    uint64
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
	s := &FileSensor{storage: storage, threadsPerMount: cmp.Or(cfg.ThreadsPerMount, 8), lanes: make(map[int]*lane)}
	s.init(cfg, s)
	return s, nil
}

// Start begins a watch, without touching the file system. The first check only
// takes a baseline. A bad request's error matches [ErrInvalid], [ErrDuplicate]
// or [ErrLimit].
func (s *FileSensor) Start(req Request) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.start(&req)
	return err
}

func (s *FileSensor) start(req *Request) (*watch, error) {
	if err := cmp.Or(req.validateFile(), req.validate()); err != nil {
		return nil, req.refuse(err)
	}
	admitted, err := s.storage.admit(*req)
	if err != nil {
		return nil, req.refuse(err)
	}
	w, err := s.add(req)
	if err != nil {
		return nil, err
	}
	if tidy := hostfs.Tidy(req.Path); tidy != req.Path {
		w.route = &route{start: tidy}
	}
	if user := (*hostfs.User)(admitted.User); user != nil {
		if !user.Equal(s.lastUser) {
			s.lastUser = &hostfs.User{UID: user.UID, GID: user.GID, Groups: slices.Clone(user.Groups)}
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
