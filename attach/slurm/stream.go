package slurm

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"maps"
	"slices"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// A note is what the backlog holds besides output. None is ever dropped.
type note interface{ play(*player) }

type (
	redirected struct{ node *node }
	taskExited struct {
		node   *node
		task   int
		status attach.Status
	}
	nodeFinished struct {
		node *node
		err  error
	}
)

// A player turns the backlog into events. An exit message can overtake its
// task's output, so it holds the exit until the task's streams have ended.
type player struct {
	nodes    []*node
	emit     func(attach.Event)
	tasks    [][]progress // by node
	finished []bool
}

type progress struct {
	ended [2]bool // by streamIndex
	exit  *attach.Status
}

func (l *link) Stream(ctx context.Context, emit func(attach.Event)) error {
	calledBefore := l.streaming.Swap(true)
	if calledBefore {
		return errors.New("slurm: Stream was called twice on one link")
	}
	p := &player{nodes: l.nodes, emit: emit, finished: make([]bool, len(l.nodes))}
	for _, n := range l.nodes {
		p.tasks = append(p.tasks, make([]progress, len(n.tasks)))
	}
	for {
		batch, err := l.backlog.Next(ctx)
		switch {
		case err == io.EOF: //nolint:errorlint // a wrapped EOF is a damaged buffer file
			return nil
		case errors.Is(err, fs.ErrClosed):
			return errClosed
		case err != nil:
			return fmt.Errorf("slurm: %w", err)
		}
		at := 0
		for _, note := range batch.Notes {
			p.playRecords(batch.Data[at:note.Offset])
			note.Value.play(p)
			at = note.Offset
		}
		p.playRecords(batch.Data[at:])
	}
}

func (p *player) playRecords(records []byte) {
	for len(records) > 0 {
		n := p.nodes[binary.BigEndian.Uint32(records)]
		end := recordHeader + binary.BigEndian.Uint32(records[4:])
		for at, data := range n.frames(records[recordHeader:end]) {
			if len(data) > 0 {
				p.emit(attach.Event{Kind: attach.Output, Task: n.tasks[at.task].Task, Stream: streams[at.stream], Data: data})
				continue
			}
			p.tasks[n.index][at.task].ended[at.stream] = true
			p.release(n, at.task)
		}
		records = records[end:]
	}
}

// frames walks frames that a drainer has checked.
func (n *node) frames(data []byte) iter.Seq2[taskStream, []byte] {
	return func(yield func(taskStream, []byte) bool) {
		for len(data) > 0 {
			frame, size, _ := slurmwire.NextFrame(data)
			task, _ := n.taskOf(frame)
			if !yield(taskStream{task, streamIndex(frame.Type)}, frame.Data) {
				return
			}
			data = data[size:]
		}
	}
}

// release emits a task's exit if it has come and no output can follow it.
func (p *player) release(n *node, task int) {
	t := &p.tasks[n.index][task]
	if t.exit == nil {
		return
	}
	if p.finished[n.index] || t.streamsEnded(n.greeting.Load()) {
		p.emit(attach.Event{Kind: attach.TaskExit, Task: n.tasks[task].Task, Status: *t.exit})
		t.exit = nil
	}
}

// streamsEnded counts a stream that the node does not send as ended. Until the
// greeting has come, it is not known which those are.
func (t *progress) streamsEnded(g *slurmwire.Greeting) bool {
	if g == nil {
		return false
	}
	stdoutEnded := t.ended[0] || g.Stdouts == 0
	stderrEnded := t.ended[1] || g.Stderrs == 0
	return stdoutEnded && stderrEnded
}

func (e taskExited) play(p *player) {
	p.tasks[e.node.index][e.task].exit = &e.status
	p.release(e.node, e.task)
}

func (e redirected) play(p *player) {
	p.emit(attach.Event{Kind: attach.Redirected, Task: attach.Task{Node: e.node.index, ID: attach.Unknown}})
}

func (e nodeFinished) play(p *player) {
	p.finished[e.node.index] = true
	for task := range e.node.tasks {
		p.release(e.node, task)
	}
	if e.err != nil {
		p.emit(attach.Event{Kind: attach.NodeLost, Task: attach.Task{Node: e.node.index, ID: attach.Unknown}, Err: e.err})
	}
}

func (s *loss) play(p *player) {
	missed := s.take()
	order := func(a, b taskStream) int { return cmp.Or(a.task-b.task, a.stream-b.stream) }
	for _, at := range slices.SortedFunc(maps.Keys(missed), order) {
		p.emit(attach.Event{Kind: attach.Gap, Task: s.node.tasks[at.task].Task, Stream: streams[at.stream], Missed: missed[at], Err: s.cause})
	}
}
