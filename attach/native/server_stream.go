package native

import (
	"bytes"
	"context"
	"slices"

	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/stdio"
)

// A stream is what the server keeps of one output of a task. It is guarded by Step.mu.
type stream struct {
	step  *Step
	index int // in Step.streams
	kept  *stdio.Ring
	ended bool // viewers will get no more
}

func streamID(index int) wire.StreamID {
	return wire.StreamID{Task: uint16(index / 2), FD: uint8(index%2 + 1)}
}

func streamIndex(id wire.StreamID) int { return 2*int(id.Task) + int(id.FD) - 1 }

// keep adds output. It is the one place where a viewer, and only a lossless one,
// holds up a task; it does so until ctx ends.
func (s *stream) keep(ctx context.Context, data []byte) {
	lead := s.maxLead()
	for piece := range slices.Chunk(data, lead/2) {
		s.awaitLossless(ctx, lead-len(piece))
		s.kept.Append(piece)
		for _, v := range s.step.viewers {
			if v.cursors[s.index] != unsubscribed {
				v.wakeup.Send()
			}
		}
	}
}

// keepAt adds output that may repeat what is kept, or lie further on.
func (s *stream) keepAt(ctx context.Context, offset int64, data []byte) {
	if offset > s.kept.End() {
		s.awaitLossless(ctx, 0) // skipping forgets what is kept
		s.kept.SkipTo(offset)
		s.step.notify()
	}
	repeated := min(s.kept.End()-offset, int64(len(data)))
	s.keep(ctx, data[repeated:])
}

// maxLead is how far a task may get ahead of a lossless viewer.
func (s *stream) maxLead() int {
	// The other half is for bytes that were sent but may not have arrived, so
	// that a lossless viewer can resume too.
	lead := s.kept.Limit() / 2
	if s.step.isAttended() {
		// Our buffer dies with the manager, and the supervisor's may be smaller.
		return min(lead, 2*wire.MaxOutput)
	}
	return lead
}

// awaitLossless waits until no lossless viewer is more than lag bytes behind.
func (s *stream) awaitLossless(ctx context.Context, lag int) {
	isBehind := func(v *viewer) bool {
		at := v.cursors[s.index]
		return v.lossless && at != unsubscribed && s.kept.End()-at > int64(lag)
	}
	// If ctx ends, the viewer is told of the gap.
	_ = await(ctx, &s.step.changed, func() bool {
		return s.step.closed || !slices.ContainsFunc(s.step.viewers, isBehind)
	})
}

// replayStart returns where the last size bytes begin, moved on to the start of
// a line if one is near.
func (s *stream) replayStart(size int64) int64 {
	const near = 1024
	end := s.kept.End()
	offset := max(end-size, s.kept.Start())
	if offset == 0 {
		return 0
	}
	for at := offset; at < min(offset+near, end); {
		part := s.kept.Peek(at, int(offset+near-at))
		newline := bytes.IndexByte(part, '\n')
		nextLine := at + int64(newline) + 1
		if newline >= 0 && nextLine < end {
			return nextLine
		}
		at += int64(len(part))
	}
	return offset
}
