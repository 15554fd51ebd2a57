package native

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/jobstep/jobstep"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/stdio"
)

// StepConfig describes the part of a step that runs on this node.
type StepConfig struct {
	// TaskIDs lists 1 to 65,536 tasks by their ids in the whole step.
	TaskIDs []int
	// UID is the job's user, who owns the step.
	UID uint32
	// AllowLossless lets the owner, root and the manager's own user ask that the
	// tasks wait for them rather than have output dropped.
	AllowLossless bool
	// Authorize, unless nil, has the last word on each connection. usual is full
	// access for the owner, root and the manager's own user, and none for
	// others. It may be called concurrently.
	Authorize func(peer Peer, usual Access) Access
	// BufferSize bounds the output kept for viewers; 0 means 32 MiB, or what the
	// tasks need. Each task's stdout and stderr get equal shares, of at least 4 KiB.
	BufferSize jobstep.Size
	// ReplaySize is the most that a new viewer gets of each stream's past; 0
	// means 128 KiB.
	ReplaySize jobstep.Size
}

const (
	defaultBufferSize = 32 << 20
	minShare          = 4 << 10
)

// A Step is a server's record of one step. It is safe for concurrent use.
type Step struct {
	// Output comes from the relays that Connect starts, or from the supervisor of an
	// attended step, and goes into the streams. Each viewer has one goroutine that
	// sends from them, and one that receives.
	//
	// mu guards all that changes in the step, its tasks, streams, viewers and their
	// records. It is never held during a write or a call to the supervisor, nor
	// together with Server.mu. pacing is taken before it.
	server      *Server
	id          jobstep.StepID
	cfg         StepConfig
	instance    wire.Token
	supervisor  jobstep.StepControl // nil unless the step is attended
	recoveredAt time.Time           // zero unless it was taken over
	tasks       []*Task
	streams     []*stream // stdout and stderr of each task in turn
	running     sync.WaitGroup
	removal     sync.Once
	removed     chan struct{} // closed when the server has forgotten the step

	pacing      sync.Mutex
	paceRenewal *time.Timer

	mu                   sync.Mutex
	changed              sync.Cond
	viewers              []*viewer
	records              []*viewerRecord // least recently used first
	viewersExpectedUntil time.Time
	demand               demand
	replaying            bool // the supervisor is still repeating what went before
	closed               bool
	handedOver           bool // closed here, but it goes on with another server
}

// AddStep registers a step, to which viewers can attach from then on. If the
// server has it already, the error matches [fs.ErrExist].
func (s *Server) AddStep(id jobstep.StepID, cfg StepConfig) (*Step, error) {
	step, err := s.newStep(id, cfg)
	if err != nil {
		return nil, err
	}
	rand.Read(step.instance[:])
	if err := s.register(step); err != nil {
		return nil, err
	}
	return step, nil
}

func (s *Server) newStep(id jobstep.StepID, cfg StepConfig) (*Step, error) {
	cfg.BufferSize = min(cmp.Or(cfg.BufferSize, max(defaultBufferSize, jobstep.Size(2*len(cfg.TaskIDs)*minShare))), math.MaxInt)
	cfg.ReplaySize = min(cmp.Or(cfg.ReplaySize, 128<<10), cfg.BufferSize)
	cfg.TaskIDs = slices.Sorted(slices.Values(cfg.TaskIDs))
	if id.IsZero() {
		return nil, errors.New("native: adding a step: no step id given")
	}
	if err := cfg.check(); err != nil {
		return nil, fmt.Errorf("native: adding step %s: %w", id, err)
	}
	step := &Step{server: s, id: id, cfg: cfg, removed: make(chan struct{})}
	step.changed.L = &step.mu
	share := int(cfg.BufferSize) / (2 * len(cfg.TaskIDs))
	for _, taskID := range cfg.TaskIDs {
		task := &Task{step: step, id: taskID}
		for i := range task.streams {
			task.streams[i] = &stream{step: step, index: len(step.streams), kept: stdio.NewRing(share)}
			step.streams = append(step.streams, task.streams[i])
		}
		step.tasks = append(step.tasks, task)
	}
	return step, nil
}

func (s *Server) register(step *Step) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.ctx.Err() != nil:
		return errServerClosed
	case s.steps[step.id] != nil:
		return fmt.Errorf("native: adding step %s: it is already registered: %w", step.id, fs.ErrExist)
	}
	s.steps[step.id] = step
	return nil
}

// check expects sorted ids.
func (c *StepConfig) check() error {
	n := len(c.TaskIDs)
	switch {
	case n == 0 || n > wire.MaxTasks:
		return fmt.Errorf("it has %d tasks; want 1 to %d", n, wire.MaxTasks)
	case c.TaskIDs[0] < 0 || c.TaskIDs[n-1] > math.MaxInt32:
		return fmt.Errorf("task ids must be from 0 to %d", math.MaxInt32)
	case len(slices.Compact(slices.Clone(c.TaskIDs))) < n:
		return errors.New("a task id is listed twice")
	case c.UID == UnknownUID:
		return fmt.Errorf("%d is not a uid", c.UID)
	case c.BufferSize < jobstep.Size(2*n*minShare):
		return fmt.Errorf("%d tasks need a BufferSize of at least %d bytes", n, 2*n*minShare)
	}
	return nil
}

// notify wakes everyone who waits for a change. The caller holds mu.
func (s *Step) notify() {
	for _, v := range s.viewers {
		v.wakeup.Send()
	}
	s.changed.Broadcast()
}

func (s *Step) isAttended() bool { return s.supervisor != nil }

func (s *Step) isClosed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}

func (s *Step) findTask(id int) *Task {
	index, found := slices.BinarySearch(s.cfg.TaskIDs, id)
	if !found {
		return nil
	}
	return s.tasks[index]
}

func (s *Step) tasksAreOver() bool {
	return !slices.ContainsFunc(s.tasks, func(t *Task) bool { return !t.isOver() })
}

func (s *Step) hasLosslessViewer() bool {
	return slices.ContainsFunc(s.viewers, func(v *viewer) bool { return v.lossless })
}
