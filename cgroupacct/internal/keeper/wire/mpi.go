package wire

import (
	"context"

	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
)

// A step that is an MPI job on several nodes has its barriers carried by the manager:
//
//	manager                            keeper
//	await_round                    ->
//	                               <-  reply {round, data}, once all ranks of the node wait
//	deliver_round {round, parts}   ->  with the data of every node
//
// The keeper holds a round until it is delivered, and passes over one that has been. So
// a manager keeps nothing, and one that takes over begins with await_round.
const (
	OpAwaitRound   Operation = "await_round"
	OpDeliverRound Operation = "deliver_round"
)

// MPI makes a plan's tasks the ranks of their numbers.
type MPI struct {
	Layout pmi.Layout `json:"layout"`
	// PMIx is the path of step-pmix. Without it the keeper serves PMI-1.
	PMIx Text `json:"pmix,omitempty"`
}

// AwaitRound returns this node's part of the barrier that is under way, or of the next.
func (c *Client) AwaitRound(ctx context.Context) (round int, part []byte, err error) {
	r, err := c.call(ctx, Request{Op: OpAwaitRound}, nil)
	return r.Round, r.Data, err
}
