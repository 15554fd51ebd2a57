package native

import (
	"context"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// A link is the client's connection to all nodes of a step. It does not change once
// it is connected; each node has its own lock.
type link struct {
	cfg      *Config
	req      attach.Request
	describe bool // only the layout is wanted
	nodes    []*node
	layout   attach.Layout
	ctx      context.Context // ends when the link is closed
	cancel   context.CancelFunc
	writers  sync.WaitGroup
}

var errDetached = fmt.Errorf("native: detached: %w", fs.ErrClosed)

func (l *link) Layout() attach.Layout { return l.layout }

func (l *link) Processes() []attach.Process {
	var table []attach.Process
	for _, n := range l.nodes {
		n.mu.Lock()
		for _, task := range n.tasks {
			if task.pid != 0 {
				table = append(table, attach.Process{
					Task: attach.Task{Node: n.index, ID: task.id}, Host: n.name, PID: task.pid, Executable: task.executable,
				})
			}
		}
		n.mu.Unlock()
	}
	return table
}

// Stream detaches if ctx ends, since a lossless viewer that stayed without
// reading would hold up the job.
func (l *link) Stream(ctx context.Context, emit func(attach.Event)) error {
	defer context.AfterFunc(ctx, l.cancel)()
	var readers sync.WaitGroup
	for _, n := range l.nodes {
		readers.Go(func() {
			err := n.stream(emit)
			n.retire()
			if err != nil && l.ctx.Err() == nil {
				emit(attach.Event{Kind: attach.NodeLost, Task: attach.Task{Node: n.index, ID: attach.Unknown}, Err: err})
			}
		})
	}
	readers.Wait()
	switch {
	case l.ctx.Err() == nil:
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("native: streaming step %s: %w", l.req.Step, ctx.Err())
	}
	return errDetached
}

// A target is some tasks of one node, by their indexes there.
type target struct {
	node  *node
	tasks []uint16
}

// targets groups tasks by node, as far as one frame can list them, and checks that they
// may be controlled.
func (l *link) targets(tasks []attach.Task) ([]target, error) {
	if l.ctx.Err() != nil {
		return nil, errDetached
	}
	var targets []target
	position := map[int]int{}
	for _, task := range tasks {
		if task.Node < 0 || task.Node >= len(l.nodes) {
			return nil, fmt.Errorf("native: step %s has no node %d", l.req.Step, task.Node)
		}
		n := l.nodes[task.Node]
		index, ok := slices.BinarySearch(l.layout.Nodes[task.Node].TaskIDs, task.ID)
		switch {
		case !ok:
			return nil, fmt.Errorf("native: node %s has no task %d", n.name, task.ID)
		case !n.control:
			return nil, fmt.Errorf("native: node %s allows only watching: %w", n.name, attach.ErrReadOnly)
		}
		i, ok := position[task.Node]
		if !ok {
			i = len(targets)
			position[task.Node] = i
			targets = append(targets, target{node: n})
		}
		if len(targets[i].tasks) == len(n.tasks) {
			return nil, fmt.Errorf("native: a task of node %s is listed twice", n.name)
		}
		targets[i].tasks = append(targets[i].tasks, uint16(index))
	}
	var framed []target
	for _, t := range targets {
		for part := range slices.Chunk(t.tasks, wire.MaxListed) {
			framed = append(framed, target{t.node, part})
		}
	}
	return framed, nil
}

func (l *link) WriteInput(ctx context.Context, tasks []attach.Task, data []byte) error {
	targets, err := l.targets(tasks)
	if err != nil {
		return err
	}
	for chunk := range slices.Chunk(data, wire.MaxInput) {
		if err := sendInput(ctx, targets, wire.Input{Data: slices.Clone(chunk)}); err != nil {
			return err
		}
	}
	return nil
}

func (l *link) CloseInput(ctx context.Context, tasks []attach.Task) error {
	targets, err := l.targets(tasks)
	if err != nil {
		return err
	}
	return sendInput(ctx, targets, wire.Input{End: true})
}

func sendInput(ctx context.Context, targets []target, input wire.Input) error {
	for _, t := range targets {
		input.Tasks = t.tasks
		if err := t.node.queueInput(ctx, input); err != nil {
			return err
		}
	}
	return nil
}

func (l *link) Resize(ctx context.Context, tasks []attach.Task, size attach.WindowSize) error {
	targets, err := l.targets(tasks)
	if err != nil {
		return err
	}
	targets = slices.DeleteFunc(targets, func(t target) bool { return !t.node.hasTerminal(t.tasks) })
	if len(targets) == 0 {
		return fmt.Errorf("native: resizing step %s: %w", l.req.Step, attach.ErrNoTerminal)
	}
	return sendControl(ctx, targets, func(tasks []uint16) []byte {
		return wire.Resize{Tasks: tasks, Rows: size.Rows, Columns: size.Columns}.Append(nil)
	})
}

func (l *link) Signal(ctx context.Context, tasks []attach.Task, sig syscall.Signal) error {
	if sig < 1 || sig > wire.MaxSignal {
		return fmt.Errorf("native: there is no signal %d", int(sig))
	}
	targets, err := l.targets(tasks)
	if err != nil {
		return err
	}
	return sendControl(ctx, targets, func(tasks []uint16) []byte {
		return wire.Signal{Tasks: tasks, Number: uint8(sig)}.Append(nil)
	})
}

func sendControl(ctx context.Context, targets []target, frame func(tasks []uint16) []byte) error {
	for _, t := range targets {
		if err := t.node.queueControl(ctx, frame(t.tasks)); err != nil {
			return err
		}
	}
	return nil
}

func (l *link) Close() error {
	l.cancel()
	for _, n := range l.nodes {
		// Past this lock no writer is started, and no sender goes to sleep.
		n.mu.Lock()
		n.changed.Broadcast()
		n.mu.Unlock()
	}
	l.writers.Wait()
	return nil
}
