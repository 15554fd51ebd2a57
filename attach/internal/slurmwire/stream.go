package slurmwire

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

const maxGreeting = 256

// A Greeting opens a node's I/O connection.
type Greeting struct {
	Node uint32 // counted within the step's component
	// The numbers of tasks whose stream goes to clients rather than to a file.
	Stdouts, Stderrs uint32
	Key              string
}

// ReadGreeting reads a greeting and nothing after it.
func ReadGreeting(from io.Reader) (Greeting, error) {
	prefix := make([]byte, 4)
	if _, err := io.ReadFull(from, prefix); err != nil {
		return Greeting{}, err
	}
	data, err := pack.ReadExactly(from, binary.BigEndian.Uint32(prefix), maxGreeting)
	if err != nil {
		return Greeting{}, err
	}
	r := pack.NewReader(data)
	r.Skip(2) // version
	g := Greeting{Node: r.U32(), Stdouts: r.U32(), Stderrs: r.U32(), Key: r.String()}
	return g, r.Err()
}

// A FrameType says which stream a [Frame] belongs to.
type FrameType uint16

// The types of frame. Type 3, stdin for all tasks, is left out on purpose: it
// crashes a slurmstepd whose tasks read their stdin from files.
const (
	frameStdin  FrameType = 0
	FrameStdout FrameType = 1
	FrameStderr FrameType = 2
	FrameTest   FrameType = 4 // another client's connection test; never answered
)

// Sizes of a frame.
const (
	FrameHeader  = 10
	MaxFrameData = 1024
)

// A Frame is a piece of a task's stream. Empty Data ends the stream.
type Frame struct {
	Type  FrameType
	Task  uint16 // the low bits of the task's id
	Index uint16 // the task's position on its node
	Data  []byte
}

// NextFrame decodes a frame that a node sent, from the start of b, and returns
// its size. The size is 0 if b does not hold all of it yet.
func NextFrame(b []byte) (f Frame, size int, err error) {
	if len(b) < FrameHeader {
		return Frame{}, 0, nil
	}
	f.Type = FrameType(binary.BigEndian.Uint16(b))
	f.Task = binary.BigEndian.Uint16(b[2:])
	f.Index = binary.BigEndian.Uint16(b[4:])
	length := binary.BigEndian.Uint32(b[6:])
	isFromNode := f.Type == FrameStdout || f.Type == FrameStderr || f.Type == FrameTest
	if length > MaxFrameData || !isFromNode {
		return Frame{}, 0, fmt.Errorf("%w: an I/O frame has type %d and %d bytes", pack.ErrMalformed, f.Type, length)
	}
	size = FrameHeader + int(length)
	if size > len(b) {
		return Frame{}, 0, nil
	}
	f.Data = b[FrameHeader:size]
	return f, size, nil
}

// AppendInput appends the frames that carry data to one task's stdin. Empty
// data makes no frame, since an empty frame would close it.
func AppendInput(b []byte, task uint16, data []byte) []byte {
	for piece := range slices.Chunk(data, MaxFrameData) {
		b = appendStdin(b, task, piece)
	}
	return b
}

// AppendInputEnd appends the frame that closes one task's stdin.
func AppendInputEnd(b []byte, task uint16) []byte { return appendStdin(b, task, nil) }

func appendStdin(b pack.Buffer, task uint16, data []byte) []byte {
	return b.U16(uint16(frameStdin)).U16(task).U16(0).Bytes(data)
}
