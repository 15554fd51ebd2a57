package slurm

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"sync"
	"sync/atomic"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/attach/internal/spool"
)

var errClosed = fmt.Errorf("slurm: detached: %w", fs.ErrClosed)

// A link is the attachment to one step. One goroutine for each node drains its
// connection into the backlog, and Stream turns the backlog into events.
//
// The key table, the backlog and each node's input have a lock of their own, and
// none is held while another is taken. The rest is atomic, or fixed once Attach returns.
type link struct {
	backend  *Backend
	step     step
	readOnly bool
	nodes    []*node

	ioListener net.Listener
	keys       keyTable
	backlog    *spool.Queue[note]
	unfinished atomic.Int64 // nodes
	streaming  atomic.Bool

	outOfDescriptors atomic.Bool // at some time, on accepting a connection

	life    context.Context // ends at Close, and takes every socket with it
	end     context.CancelFunc
	workers sync.WaitGroup
}

// A node is one slurmstepd's share of the step.
type node struct {
	index       int
	name        string
	tasks       []task         // in the node's own order
	byID        map[uint32]int // into tasks
	messagePort uint16

	arrival   chan arrival
	greeting  atomic.Pointer[slurmwire.Greeting] // an exit may come before it
	processes []attach.Process
	input     input
}

type task struct {
	attach.Task
	wanted [2]bool // by streamIndex
	exited atomic.Bool
}

func newLink(b *Backend, s step, req attach.Request) *link {
	l := &link{backend: b, step: s, readOnly: req.ReadOnly, backlog: spool.New[note](b.buffer)}
	l.life, l.end = context.WithCancel(context.Background())
	l.unfinished.Store(int64(len(s.Nodes)))
	for i, ids := range s.Tasks {
		n := &node{
			index: i, name: s.Nodes[i], tasks: make([]task, len(ids)), byID: make(map[uint32]int, len(ids)),
			arrival: make(chan arrival, 1),
		}
		for j, id := range ids {
			n.byID[id] = j
			t := &n.tasks[j]
			t.Task = attach.Task{Node: i, ID: int(id)}
			for k, stream := range streams {
				t.wanted[k] = req.Wants == nil || req.Wants(t.ID, stream)
			}
		}
		l.nodes = append(l.nodes, n)
	}
	return l
}

var streams = [2]attach.Stream{attach.Stdout, attach.Stderr}

func streamIndex(t slurmwire.FrameType) int { return int(t - slurmwire.FrameStdout) }

// taskOf returns the position in n.tasks of a frame's task. A frame has only
// 16 bits of the id, so in a larger step its index has to settle the matter.
func (n *node) taskOf(f slurmwire.Frame) (int, bool) {
	i := int(f.Index)
	if i < len(n.tasks) && uint16(n.tasks[i].ID) == f.Task {
		return i, true
	}
	i, ok := n.byID[uint32(f.Task)]
	return i, ok
}

// finishNode records that nothing more will come from n, and why if that is a failure.
func (l *link) finishNode(n *node, err error) {
	l.backlog.Note(nodeFinished{n, err})
	left := l.unfinished.Add(-1)
	if left == 0 {
		l.backlog.Finish()
	}
}

func (l *link) Layout() attach.Layout { return l.step.layout() }

func (l *link) Processes() []attach.Process {
	var all []attach.Process
	for _, n := range l.nodes {
		all = append(all, n.processes...)
	}
	return all
}

// Close only hangs up: Slurm has no message for detaching.
func (l *link) Close() error {
	err := l.backlog.Close() // first, so that Stream does not report the nodes as lost
	l.end()
	l.workers.Wait()
	if err != nil {
		return fmt.Errorf("slurm: closing the buffer file: %w", err)
	}
	return nil
}
