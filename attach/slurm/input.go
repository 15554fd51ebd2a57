package slurm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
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
	if l.life.Err() != nil {
		return nil, errClosed
	}
	if l.readOnly {
		return nil, fmt.Errorf("slurm: %w", attach.ErrReadOnly)
	}
	targets := make([]*task, len(tasks))
	for i, t := range tasks {
		if targets[i] = l.task(t); targets[i] == nil {
			return nil, fmt.Errorf("slurm: the step has no task %d on node %d", t.ID, t.Node)
		}
		if t.ID > math.MaxUint16 {
			return nil, fmt.Errorf("slurm: stdin reaches only tasks 0 to %d, not task %d: %w", math.MaxUint16, t.ID, errors.ErrUnsupported)
		}
	}
	slices.SortStableFunc(targets, func(a, b *task) int { return a.Node - b.Node })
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
	conn net.Conn      // nil if the node was not reached
	turn chan struct{} // held by the one writer
	// unsent is what an interrupted write left. It goes first next time, since
	// the node would read anything else as the rest of a frame.
	unsent []byte
}

func (in *input) open(conn net.Conn) { in.conn, in.turn = conn, make(chan struct{}, 1) }

// write fails only if ctx ends. A broken connection is the drainer's to report.
func (in *input) write(ctx context.Context, frames []byte) error {
	if in.conn == nil || len(frames) == 0 || ctx.Err() != nil {
		return ctx.Err()
	}
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}

	_ = in.conn.SetWriteDeadline(time.Time{}) // fails only where Write will
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = in.conn.SetWriteDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	defer func() {
		if !stop() {
			<-interrupted // or it could hit the next writer
		}
	}()

	for _, data := range [][]byte{in.unsent, frames} {
		in.unsent = nil
		if len(data) == 0 {
			continue
		}
		if n, err := in.conn.Write(data); errors.Is(err, os.ErrDeadlineExceeded) {
			in.unsent = slices.Clone(data[n:])
			return ctx.Err()
		}
	}
	return nil
}
