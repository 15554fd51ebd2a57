package slurm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/stdio"
	"github.com/jobstep/jobstep/internal/syncx"
)

// inputBatch is about the most that is framed before it is sent.
const inputBatch = 64 << 10

// WriteInput sends each task a copy of its own, even if that is all of them:
// Slurm's frame for all tasks can crash slurmstepd.
func (l *link) WriteInput(ctx context.Context, tasks []attach.Task, data []byte) error {
	targets, err := l.inputTargets(tasks)
	if err != nil {
		return err
	}
	// Large data goes round in pieces, so that no task has to read all of it
	// before another gets any.
	for piece := range slices.Chunk(data, 16*slurmwire.MaxFrameData) {
		err := l.send(ctx, targets, func(b []byte, task uint16) []byte { return slurmwire.AppendInput(b, task, piece) })
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *link) CloseInput(ctx context.Context, tasks []attach.Task) error {
	targets, err := l.inputTargets(tasks)
	if err != nil {
		return err
	}
	return l.send(ctx, targets, slurmwire.AppendInputEnd)
}

// inputTargets returns the tasks in the order of their nodes.
func (l *link) inputTargets(tasks []attach.Task) ([]*task, error) {
	targets, err := l.controlTargets(tasks)
	if err != nil {
		return nil, err
	}
	for _, t := range targets {
		if t.ID > math.MaxUint16 {
			return nil, failure(errors.ErrUnsupported, "slurm: stdin reaches only tasks 0 to %d, not task %d", math.MaxUint16, t.ID)
		}
	}
	slices.SortStableFunc(targets, func(a, b *task) int { return a.Node - b.Node })
	return targets, nil
}

// controlTargets checks that something may be sent to the tasks.
func (l *link) controlTargets(tasks []attach.Task) ([]*task, error) {
	if l.life.Err() != nil {
		return nil, errClosed
	}
	if l.readOnly {
		return nil, fmt.Errorf("slurm: %w", attach.ErrReadOnly)
	}
	targets := make([]*task, len(tasks))
	for i, t := range tasks {
		targets[i] = l.task(t)
		if targets[i] == nil {
			return nil, fmt.Errorf("slurm: the step has no task %d on node %d", t.ID, t.Node)
		}
	}
	return targets, nil
}

func (l *link) task(t attach.Task) *task {
	if t.Node < 0 || t.Node >= len(l.nodes) {
		return nil
	}
	n := l.nodes[t.Node]
	if i, ok := n.byID[uint32(t.ID)]; ok && n.tasks[i].Task == t {
		return &n.tasks[i]
	}
	return nil
}

func (l *link) send(ctx context.Context, targets []*task, appendFrames func(b []byte, task uint16) []byte) error {
	var frames []byte
	for i, t := range targets {
		if !t.exited.Load() {
			frames = appendFrames(frames, uint16(t.ID))
		}
		if i+1 < len(targets) && targets[i+1].Node == t.Node && len(frames) < inputBatch {
			continue
		}
		err := l.nodes[t.Node].input.write(ctx, frames)
		if l.life.Err() != nil {
			return errClosed
		}
		if err != nil {
			return fmt.Errorf("slurm: sending stdin: %w", err)
		}
		frames = frames[:0]
	}
	return nil
}

// An input is the sending half of a node's I/O connection.
type input struct {
	conn net.Conn // nil if the node was not reached

	mu syncx.Mutex // guards writing to conn, and unsent
	// unsent is what an interrupted write left. It goes first next time, since
	// the node would read anything else as the rest of a frame.
	unsent []byte
}

// write fails only if ctx ends. A broken connection is the drainer's to report.
func (in *input) write(ctx context.Context, frames []byte) error {
	if in.conn == nil || len(frames) == 0 || ctx.Err() != nil {
		return ctx.Err()
	}
	if err := in.mu.Lock(ctx); err != nil {
		return err
	}
	defer in.mu.Unlock()
	for _, data := range [][]byte{in.unsent, frames} {
		in.unsent = nil
		if len(data) == 0 {
			continue
		}
		n, err := stdio.Write(ctx, in.conn, data)
		if err != nil && ctx.Err() != nil {
			in.unsent = slices.Clone(data[n:])
			return ctx.Err()
		}
	}
	return nil
}
