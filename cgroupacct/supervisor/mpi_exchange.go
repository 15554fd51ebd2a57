package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
	"github.com/jobstep/jobstep/internal/errkind"
)

// Exchange carries a round between the nodes of an MPI job. It notes this node's
// part, unless that is nil, and waits until Need nodes have given theirs. Then it returns
// a part for each node in order, with nil for any that has given none.
//
// A round may be repeated, as after a restart, until a later one has every part. It is
// repeated after any error but [ErrNodeLost], so an outage never ends a job. An Exchange
// is called concurrently, and must return when ctx ends. A [Hub] is all of that but the network.
type Exchange func(ctx context.Context, round Round) (parts [][]byte, err error)

// Round is one node's call of an [Exchange].
type Round struct {
	Step jobstep.StepID `json:"step"`
	// Number counts the job's barriers from 1. Round 0 lasts as long as the step: each
	// node waits in it for the part of one that has failed, which is the cause in words.
	Number int `json:"number"`
	// Node is this one's index among the Nodes of [MPI.Nodes].
	Node  int `json:"node"`
	Nodes int `json:"nodes"`
	// Part is never empty, unless it is nil. Those of a round have at most 64 MiB together.
	Part []byte `json:"part,omitempty"`
	// Need is Nodes for a barrier, 1 for a wait in round 0, and 0 for a node that is leaving.
	Need int `json:"need"`
}

// ErrNodeLost is what the error of an [Exchange] matches when some node of the step will
// never give its part. This node's part then fails, with the error as its cause.
var ErrNodeLost = errors.New("a node of the step is lost")

// Hub is where the nodes of MPI jobs meet. Its Exchange is that of several supervisors
// in one process, as in a test, or what a controller calls for each node's request. The
// zero value is ready, and it is safe for concurrent use.
type Hub struct {
	mu    sync.Mutex
	steps map[jobstep.StepID]*hubStep
}

type hubStep struct {
	nodes  int
	rounds map[int]*hubRound
	whole  int           // the last round that had every part
	lost   chan struct{} // closed when err is set
	err    error
}

type hubRound struct {
	parts       [][]byte
	given, size int
	// begun is closed by the first part, and whole by the last.
	begun, whole chan struct{}
}

// step needs mu.
func (h *Hub) step(id jobstep.StepID) *hubStep {
	if h.steps == nil {
		h.steps = map[jobstep.StepID]*hubStep{}
	}
	if h.steps[id] == nil {
		h.steps[id] = &hubStep{rounds: map[int]*hubRound{}, lost: make(chan struct{})}
	}
	return h.steps[id]
}

// Exchange is an [Exchange]. The parts are shared between its callers, who must not change them.
func (h *Hub) Exchange(ctx context.Context, round Round) ([][]byte, error) {
	step, r, err := h.give(round)
	if err != nil {
		return nil, fmt.Errorf("supervisor: round %d of step %s: %w", round.Number, round.Step, err)
	}
	if round.Need > 0 {
		enough := r.begun
		if round.Need == round.Nodes {
			enough = r.whole
		}
		select {
		case <-enough:
		case <-step.lost:
			return nil, step.err
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.given == len(r.parts) { // so they change no more
		return r.parts, nil
	}
	return slices.Clone(r.parts), nil
}

func (h *Hub) give(round Round) (*hubStep, *hubRound, error) {
	isNeedKnown := round.Need == 0 || round.Need == 1 || round.Need == round.Nodes
	if round.Node < 0 || round.Node >= round.Nodes || round.Nodes > maxMPINodes || round.Number < 0 || !isNeedKnown {
		return nil, nil, fmt.Errorf("node %d of %d cannot wait for %d parts", round.Node, round.Nodes, round.Need)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	step := h.step(round.Step)
	if step.nodes == 0 {
		step.nodes = round.Nodes
	}
	switch {
	case round.Nodes != step.nodes:
		step.lose(fmt.Sprintf("one node counts %d nodes, and another %d", round.Nodes, step.nodes))
		return nil, nil, step.err
	case round.Number > 0 && round.Number < step.whole:
		return nil, nil, errors.New("it is long over; call Hub.Forget before a step's id is used again")
	case step.rounds[round.Number] == nil:
		step.rounds[round.Number] = &hubRound{parts: make([][]byte, round.Nodes), begun: make(chan struct{}), whole: make(chan struct{})}
	}
	r := step.rounds[round.Number]
	if len(round.Part) == 0 || r.parts[round.Node] != nil {
		return step, r, nil
	}
	if r.size+len(round.Part) > pmi.MaxExchanged {
		step.lose(pmi.ErrTooLarge.Error())
		return nil, nil, step.err
	}
	r.parts[round.Node], r.given, r.size = slices.Clone(round.Part), r.given+1, r.size+len(round.Part)
	if r.given == 1 {
		close(r.begun)
	}
	if r.given == round.Nodes {
		close(r.whole)
	}
	if r.given == round.Nodes && round.Number > 0 {
		// Every node is past the round before.
		if step.whole > 0 {
			delete(step.rounds, step.whole)
		}
		step.whole = round.Number
	}
	return step, r, nil
}

// lose needs the Hub's mu.
func (s *hubStep) lose(cause string) {
	if s.err == nil {
		s.err = errkind.New(cause, ErrNodeLost)
		close(s.lost)
	}
}

// Lose fails a step on each node that is left, for a controller that has given one up.
func (h *Hub) Lose(step jobstep.StepID, cause string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.step(step).lose(cause)
}

// Forget frees a step that every node has removed.
func (h *Hub) Forget(step jobstep.StepID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.steps, step)
}
