package pmi

import (
	"bytes"
	"errors"
	"fmt"
)

// MaxExchanged bounds the bytes of one round from all nodes, and a job's keys and values together.
const MaxExchanged = 64 << 20

// ErrTooLarge is the error of a job that has passed [MaxExchanged].
var ErrTooLarge = fmt.Errorf("the ranks have exchanged more than the limit of %d MiB", MaxExchanged>>20)

// ErrClosed is the error of a wait for a round that will never come.
var ErrClosed = errors.New("the MPI job has ended")

// round is one barrier of the whole job. They are numbered from 1, alike on all nodes.
type round struct {
	number  int
	arrived int           // ranks of this node that wait
	part    []byte        // this node's, once full is closed
	full    chan struct{} // closed when all ranks of this node wait
	done    chan struct{} // closed when every node's part has come
	all     []byte        // those parts, for a PMIx server
}

func newRound(number int) *round {
	return &round{number: number, full: make(chan struct{}), done: make(chan struct{})}
}

// fill is for a round in which all ranks of this node wait. It needs mu.
func (j *Job) fill(part []byte) *Failure {
	j.round.part = part
	close(j.round.full)
	if len(j.layout.Nodes) == 1 {
		return j.complete([][]byte{part})
	}
	return nil
}

// Await returns the round that is under way, once this node has its part of it. It
// returns the same until [Job.Deliver], and so to any manager that takes over.
func (j *Job) Await() (number int, part []byte, err error) {
	j.mu.Lock()
	r := j.round
	j.mu.Unlock()
	select {
	case <-r.full:
		return r.number, r.part, nil
	case <-j.closed:
		return 0, nil, ErrClosed
	}
}

// Deliver ends a round with each node's part. One that is not under way is passed over.
func (j *Job) Deliver(number int, parts [][]byte) {
	j.update(func() *Failure {
		if number != j.round.number || j.round.arrived < len(j.ranks) {
			return nil
		}
		return j.complete(parts)
	})
}

// Rounds returns how many have ended.
func (j *Job) Rounds() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.round.number - 1
}

// complete needs mu.
func (j *Job) complete(parts [][]byte) *Failure {
	r := j.round
	if j.server != nil {
		r.all = bytes.Join(parts, nil)
	} else if err := j.store.merge(parts); err != nil {
		return &Failure{Rank: NoRank, Cause: fmt.Sprintf("MPI barrier %d: %v", r.number, err)}
	}
	j.round = newRound(r.number + 1)
	close(r.done)
	return nil
}
