package native

import (
	"cmp"
	"context"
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
)

// StepConfig describes the part of a step that runs on this node.
type StepConfig struct {
	// TaskIDs lists 1 to 4,096 tasks by their ids in the whole step.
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
	// BufferSize bounds the output kept for viewers; 0 means 32 MiB. Each
	// task's stdout and stderr get equal shares, of at least 4 KiB.
	BufferSize jobstep.Size
	// ReplaySize is the most that a new viewer gets of each stream's past; 0
	// means 128 KiB.
	ReplaySize jobstep.Size
}

const (
	minShare = 4 << 10
	// lastWriteWait is how long the manager's writers can delay a Shutdown
	// whose context has ended.
	lastWriteWait = time.Second
)

// A Step is a server's record of one step. It is safe for concurrent use.
type Step struct {
	server   *Server
	id       jobstep.StepID
	cfg      StepConfig
	instance wire.Token
	tasks    []*Task
	streams  []*stream // stdout and stderr of each task in turn
	running  sync.WaitGroup
	closing  sync.Once
	removal  sync.Once
	removed  chan struct{} // closed when the server has forgotten the step

	// mu also guards what changes in tasks, streams, viewers and seats.
	mu      sync.Mutex
	changed sync.Cond
	viewers []*viewer
	seats   []*seat // least recently used first
	closed  bool
}

// AddStep registers a step, to which viewers can attach from then on. If the
// server has it already, the error matches [fs.ErrExist].
func (s *Server) AddStep(id jobstep.StepID, cfg StepConfig) (*Step, error) {
	cfg.BufferSize = min(cmp.Or(cfg.BufferSize, 32<<20), math.MaxInt)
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
	rand.Read(step.instance[:])
	share := int(cfg.BufferSize) / (2 * len(cfg.TaskIDs))
	for _, taskID := range cfg.TaskIDs {
		task := newTask(step, taskID, share)
		step.tasks = append(step.tasks, task)
		step.streams = append(step.streams, task.streams[:]...)
	}
	for i, stream := range step.streams {
		stream.index = i
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.ctx.Err() != nil:
		return nil, errServerClosed
	case s.steps[id] != nil:
		return nil, fmt.Errorf("native: adding step %s: it is already registered: %w", id, fs.ErrExist)
	}
	s.steps[id] = step
	return step, nil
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
		v.wake.ring()
	}
	s.changed.Broadcast()
}

// Shutdown ends a step in good order. It waits until every connected task has
// exited and the viewers have seen it, and then calls Close. It waits no longer
// than ServerConfig.Linger for viewers, other than lossless ones. If ctx ends
// first, it closes the step at once and returns the context's error. A writer of
// the manager's that is still blocked a second later is left behind, and gets
// the rest of its output if it ever returns.
func (s *Step) Shutdown(ctx context.Context) error {
	err := s.awaitEnd(ctx)
	s.closing.Do(s.beginClose)
	if err = cmp.Or(s.awaitRemoval(ctx), err); err != nil {
		return fmt.Errorf("native: shutting down step %s: %w", s.id, err)
	}
	return nil
}

func (s *Step) awaitRemoval(ctx context.Context) error {
	select {
	case <-s.removed:
		return nil
	case <-ctx.Done():
	}
	select {
	case <-s.removed:
		return nil
	case <-time.After(lastWriteWait):
		s.removal.Do(s.remove)
		return fmt.Errorf("a write of the tasks' output is still blocked: %w", ctx.Err())
	}
}

func (s *Step) awaitEnd(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, task := range s.tasks {
		if !task.connected {
			task.abandon()
		}
	}
	s.notify()
	err := await(ctx, &s.changed, func() bool {
		return s.closed || !slices.ContainsFunc(s.tasks, func(t *Task) bool { return !t.isOver() })
	})
	if err != nil {
		return err
	}
	linger, cancel := context.WithTimeout(ctx, s.server.cfg.Linger)
	defer cancel()
	if await(linger, &s.changed, func() bool { return !slices.ContainsFunc(s.seats, (*seat).isInUse) }) == nil {
		return nil
	}
	return await(ctx, &s.changed, func() bool {
		return !slices.ContainsFunc(s.viewers, func(v *viewer) bool { return v.lossless })
	})
}

// Close removes the step without waiting for tasks or viewers; viewers are told
// what they miss. It does wait until the manager's writers have the output that
// is already in the pipes; [Step.Shutdown] can bound that wait. A task that runs
// on finds its pipes or terminal closed.
func (s *Step) Close() error {
	s.closing.Do(s.beginClose)
	<-s.removed
	return nil
}

func (s *Step) beginClose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for _, task := range s.tasks {
		task.disconnect()
	}
	for _, seat := range s.seats {
		seat.cancel()
	}
	for _, v := range s.viewers {
		v.dismiss()
	}
	s.notify()
	go func() {
		s.running.Wait()
		s.mu.Lock()
		for _, stream := range s.streams {
			stream.kept.buf = nil
		}
		s.mu.Unlock()
		s.removal.Do(s.remove)
	}()
}

func (s *Step) remove() {
	s.server.mu.Lock()
	defer s.server.mu.Unlock()
	delete(s.server.steps, s.id)
	close(s.removed)
}
