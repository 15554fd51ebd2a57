// Package pmi lets the tasks of a step find each other as the ranks of an MPI job.
//
// A [Job] is one node's part, and lives in the step's keeper, since a rank never
// redials. It speaks PMI-1 to the ranks itself (pmi1.go), or hears of them from a
// PMIx server in a process of its own (pmix.go). Either way a barrier of all the
// node's ranks becomes a round, which a manager carries between the nodes (round.go).
//
// All that a rank or a PMIx server sends is the job's user's, and is not trusted.
package pmi

import (
	"fmt"
	"os"
	"sync"

	"github.com/jobstep/jobstep/internal/stdio"
	"golang.org/x/sys/unix"
)

// NoRank is the Rank of a [Failure] that is no one rank's fault.
const NoRank = -1

// Failure is why a job cannot go on.
type Failure struct {
	Rank  int
	Cause string
	// IsAbort means that the rank has asked for it, with Code.
	IsAbort bool
	Code    int
}

// stage is how far a rank has come. One that runs a second program initializes again.
type stage uint8

const (
	uninitialized stage = iota
	initialized
	finalized
)

type rank struct {
	number int
	stage  stage
	exit   string // how it ended, once it has

	// These are for PMI-1.
	socket *os.File
	gone   chan struct{} // closed when it has exited
	served chan struct{} // closed when all that it sent has been read
}

// Job is one node's part of an MPI job.
//
// mu guards the fields below it and the ranks. It is never held while anything
// blocks, or while failed is called.
type Job struct {
	layout      Layout
	first, size int
	failed      func(Failure)
	closed      chan struct{}

	mu       sync.Mutex
	ranks    []rank
	departed *rank // the first to exit
	absent   *rank // the first to exit without having initialized
	present  *rank // the first to initialize
	round    *round
	store    store     // for PMI-1
	server   *PMIxConn // for PMIx
}

// NewJob takes a layout that has been checked. failed is called for each failure, of
// which the first is the cause of the others.
func NewJob(layout Layout, failed func(Failure)) *Job {
	j := &Job{
		layout: layout, first: layout.First(layout.Node), size: layout.Size(), failed: failed, closed: make(chan struct{}),
		ranks: make([]rank, layout.Nodes[layout.Node].Ranks), round: newRound(1), store: newStore(layout),
	}
	for i := range j.ranks {
		j.ranks[i].number = j.first + i
	}
	return j
}

// Close ends every connection, and with that the PMIx server. It may be repeated.
func (j *Job) Close() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.isClosed() {
		return
	}
	close(j.closed)
	for i := range j.ranks {
		_ = j.ranks[i].socket.Close()
	}
	if j.server != nil {
		j.server.close()
	}
}

func (j *Job) isClosed() bool {
	select {
	case <-j.closed:
		return true
	default:
		return false
	}
}

// Exited takes the end of a rank's first process. how is such as "exited with status 3".
// Any failure that this means has been told when it returns.
func (j *Job) Exited(number int, how string) {
	r := &j.ranks[number-j.first]
	j.hearOut(r)
	j.update(func() *Failure {
		r.exit = how
		if j.departed == nil {
			j.departed = r
		}
		if j.absent == nil && r.stage == uninitialized {
			j.absent = r
		}
		if r.stage == initialized {
			return &Failure{Rank: number, Cause: fmt.Sprintf("rank %d %s before MPI_Finalize", number, how)}
		}
		return j.checkForDeadlock()
	})
}

// update runs change under mu, and tells of the failure that it may return.
func (j *Job) update(change func() *Failure) {
	j.mu.Lock()
	failure := change()
	j.mu.Unlock()
	if failure != nil && !j.isClosed() {
		j.failed(*failure)
	}
}

func (j *Job) fail(failure Failure) { j.update(func() *Failure { return &failure }) }

func (j *Job) setStage(r *rank, stage stage) {
	j.update(func() *Failure {
		r.stage = stage
		if j.present == nil {
			j.present = r
		}
		return j.checkForDeadlock()
	})
}

func (j *Job) abort(r *rank, code int, message string) {
	cause := fmt.Sprintf("rank %d aborted with code %d", r.number, code)
	if message != "" {
		cause += fmt.Sprintf(": %.200q", message)
	}
	j.fail(Failure{Rank: r.number, Cause: cause, IsAbort: true, Code: code})
}

// checkForDeadlock finds ranks that wait for one which has exited. It needs mu.
func (j *Job) checkForDeadlock() *Failure {
	var missed *rank
	switch {
	case j.round.arrived > 0:
		missed = j.departed
	case j.server != nil && j.present != nil:
		// libpmix tells of a fence only once it is full, but MPI_Init always has one.
		missed = j.absent
	}
	if missed == nil {
		return nil
	}
	return &Failure{Rank: missed.number, Cause: fmt.Sprintf("rank %d %s, and other ranks wait for it", missed.number, missed.exit)}
}

// socketPair returns an end for Go's poller, and a blocking one for a child.
func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	_ = unix.SetNonblock(fds[0], true) // fails only for a bad descriptor
	return os.NewFile(uintptr(fds[0]), "pmi"), os.NewFile(uintptr(fds[1]), "pmi"), nil
}

// hearOut returns once the last requests of a rank that has exited are read, since an
// abort may be among them. That is soon: no more can come, and none waits.
func (j *Job) hearOut(r *rank) {
	j.mu.Lock()
	socket := r.socket
	j.mu.Unlock()
	if socket == nil {
		return
	}
	close(r.gone)
	_ = stdio.WithDescriptor(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) }) // it may be closed already
	<-r.served
}
