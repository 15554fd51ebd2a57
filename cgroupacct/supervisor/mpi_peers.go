package supervisor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
	"github.com/jobstep/jobstep/internal/syncx"
)

// A node's part of a barrier begins with one of these. The nodes of a step may run
// different releases, so this is a stored format.
const (
	partBarrier = 'B' // the keeper's bytes follow
	partLeft    = 'L' // the node's tasks ended before this barrier; its name follows
)

// endedByPeer begins the cause of a step that another node has ended. That node's part follows.
const endedByPeer = "the MPI job was ended by "

// farewellPatience is how long a step that has ended tries to tell the other nodes.
const farewellPatience = time.Minute

// peerLink is the effects' hold on the other nodes of an MPI job. The zero value is that
// of a step without any. Its goroutines keep nothing that a later manager would need.
type peerLink struct {
	stopCarrying, stopTelling context.CancelFunc
	telling                   sync.WaitGroup
}

// joinPeers carries barriers and failures until the step concludes or is let go.
func (e *effects) joinPeers(state life.Saved) error {
	switch {
	case state.Peers.Nodes == 0:
		return nil
	case e.sup.cfg.Exchange == nil:
		return errNoExchange
	case e.keeper.isGone():
		return nil
	}
	ctx, cancel := context.WithCancel(context.Background())
	e.peers.stopCarrying = cancel
	round := Round{Step: state.ID, Node: state.Peers.Node, Nodes: state.Peers.Nodes}
	for _, work := range []func(context.Context, Round) *wire.Stop{e.carryBarriers, e.awaitFailure} {
		go func() {
			if why := work(ctx, round); why != nil && ctx.Err() == nil {
				e.step.send(life.Wish{Request: wire.Request{Op: wire.OpStop, Stop: why, Signal: syscall.SIGTERM}})
			}
		}()
	}
	return nil
}

func failedBy(err error) *wire.Stop {
	return &wire.Stop{State: string(jobstep.StepFailed), Cause: err.Error()}
}

// carryBarriers returns why the step must end, or nil if it does so anyway.
func (e *effects) carryBarriers(ctx context.Context, round Round) *wire.Stop {
	for {
		number, own, err := e.keeper.client.AwaitRound(ctx)
		if err != nil {
			return nil
		}
		round.Number, round.Part, round.Need = number, append([]byte{partBarrier}, own...), round.Nodes
		parts, err := e.exchange(ctx, round)
		if err == nil {
			parts, err = keepersParts(number, parts)
		}
		if err != nil {
			return failedBy(err)
		}
		if err := e.keeper.client.Do(ctx, wire.Request{Op: wire.OpDeliverRound, Round: number, Parts: parts}); err != nil {
			return nil
		}
	}
}

// keepersParts returns a barrier's parts without their first bytes.
func keepersParts(number int, parts [][]byte) ([][]byte, error) {
	inner, size := make([][]byte, len(parts)), 0
	for node, part := range parts {
		size += len(part)
		switch {
		case len(part) > 0 && part[0] == partLeft:
			return nil, fmt.Errorf("the tasks of %.255s have ended, and other ranks wait for them in MPI barrier %d", part[1:], number)
		case len(part) == 0 || part[0] != partBarrier:
			return nil, fmt.Errorf("MPI barrier %d: Config.Exchange returned for node %d what no node gave", number, node)
		case size > pmi.MaxExchanged:
			return nil, pmi.ErrTooLarge
		}
		inner[node] = part[1:]
	}
	return inner, nil
}

// awaitFailure only cancels, so that [Merge] takes the cause from the node that failed.
func (e *effects) awaitFailure(ctx context.Context, round Round) *wire.Stop {
	round.Need = 1
	parts, err := e.exchange(ctx, round)
	if err != nil {
		return failedBy(err)
	}
	for _, part := range parts {
		if len(part) > 0 {
			return &wire.Stop{State: string(jobstep.StepCancelled), Cause: fmt.Sprintf("%s%.600s", endedByPeer, part)}
		}
	}
	return failedBy(errors.New("round 0: Config.Exchange returned without the part of a node that failed"))
}

// exchange tries until it has an answer, a node is lost or ctx ends.
func (e *effects) exchange(ctx context.Context, round Round) ([][]byte, error) {
	pause := syncx.Backoff{First: 10 * time.Millisecond, Max: 2 * time.Second}
	for isFirst := true; ; isFirst = false {
		parts, err := e.sup.cfg.Exchange(ctx, round)
		if err == nil && round.Need > 0 && len(parts) != round.Nodes {
			return nil, fmt.Errorf("round %d: Config.Exchange returned %d parts for %d nodes", round.Number, len(parts), round.Nodes)
		}
		if err == nil || errors.Is(err, ErrNodeLost) || ctx.Err() != nil {
			return parts, err
		}
		if isFirst {
			e.warn(fmt.Errorf("MPI round %d will be tried again: %w", round.Number, err))
		}
		if over := pause.Wait(ctx); over != nil {
			return nil, err
		}
	}
}

// leavePeers begins to tell the other nodes how this one's part has ended. One that was
// stopped or lost ends them. Any other fails only those that come to another barrier.
func (e *effects) leavePeers(state life.Saved) {
	if state.Peers.Nodes == 0 {
		return
	}
	e.peers.close()
	round, host := Round{Step: state.ID, Node: state.Peers.Node, Nodes: state.Peers.Nodes}, e.sup.cfg.Host
	peersPart, wasEndedByPeer := strings.CutPrefix(state.Step.Stop.Cause, endedByPeer)
	switch step := state.Step; {
	case wasEndedByPeer:
		// A node that hears only of this one must still learn where the failure began.
		round.Part = []byte(peersPart)
	case !step.Drained:
		round.Part = fmt.Appendf(nil, "%s: its part was lost", host)
	case step.IsStopped():
		round.Part = fmt.Appendf(nil, "%s: %.300s", host, step.Stop.Cause)
	default:
		round.Number, round.Part = step.Rounds+1, fmt.Appendf(nil, "%c%s", partLeft, host)
	}
	ctx, cancel := context.WithTimeout(context.Background(), farewellPatience)
	e.peers.stopTelling = cancel
	e.peers.telling.Go(func() {
		if _, err := e.exchange(ctx, round); err != nil && !errors.Is(err, ErrNodeLost) {
			e.warn(fmt.Errorf("the other nodes were not told that this part has ended: %w", err))
		}
	})
}

func (p *peerLink) close() {
	for _, stop := range []context.CancelFunc{p.stopCarrying, p.stopTelling} {
		if stop != nil {
			stop()
		}
	}
}
