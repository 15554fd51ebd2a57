// Package nativewire encodes and decodes the frames of the native attach
// protocol, which docs/native-protocol.md describes.
package nativewire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Constants of the protocol.
const (
	// Version is the only version so far.
	Version = 1
	// HeaderSize is the length of a frame's type and size.
	HeaderSize = 4
	// MaxPayload is the most that may follow a header.
	MaxPayload = MaxOutput + 3
	// MaxOutput is the most data in an Output frame.
	MaxOutput = 64 << 10
	// MaxInput is the most data that a sender puts in an Input frame.
	MaxInput = 32 << 10
	// MaxTasks is the most tasks of one step on one node.
	MaxTasks = 1 << 16
	// MaxListed is the most tasks that one frame names.
	MaxListed = 4096
	// MaxText is the longest string.
	MaxText = 4096
	// InputWindow bounds the summed Cost of input that is not yet acknowledged.
	InputWindow = 256 << 10
)

// ErrProtocol matches the errors for bytes that break the protocol.
var ErrProtocol = errors.New("protocol error")

// Violation returns an error that matches ErrProtocol.
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// A Type says what a frame holds.
type Type uint8

// The types of frame. A receiver skips those it does not know.
//
// A viewer sends Hello. The server answers with a Refusal, or with Welcome and a
// Task for each task. The viewer sends a Subscribe for each stream that it wants,
// and Start. The server then sends Output, Gap and at last Exit for each task,
// while the viewer may send Input, Resize and Signal. Both send Heartbeats. A
// viewer that leaves says Goodbye; a server that leaves the step to its successor
// says Handover, if its last InputAck covers all input that the tasks were given.
const (
	TypeHello Type = iota + 1
	TypeWelcome
	TypeRefusal
	TypeTask
	TypeSubscribe
	TypeStart
	TypeOutput
	TypeGap
	TypeExit
	TypeInput
	TypeInputAck
	TypeResize
	TypeSignal
	TypeHeartbeat
	TypeGoodbye
	TypeHandover
)

// A Frame is one undecoded message.
type Frame struct {
	Type    Type
	Payload []byte
}

// A Reader cuts a byte stream into frames. Its buffer starts small, for the
// sake of thousands of quiet connections, and grows with the traffic.
type Reader struct {
	src        io.Reader
	buf        []byte
	start, end int
}

const (
	minBuffer = 1 << 10
	maxBuffer = 128 << 10
)

// NewReader returns a Reader of src.
func NewReader(src io.Reader) *Reader { return &Reader{src: src, buf: make([]byte, minBuffer)} }

// Next returns the next frame, whose payload is valid until the next call.
func (r *Reader) Next() (Frame, error) {
	if err := r.fill(HeaderSize); err != nil {
		return Frame{}, err
	}
	header := binary.BigEndian.Uint32(r.buf[r.start:])
	size := int(header & 0xffffff)
	if size > MaxPayload {
		return Frame{}, Violation("a frame of %d bytes is over the limit of %d; is the peer a jobstep program?", size, MaxPayload)
	}
	if err := r.fill(HeaderSize + size); err != nil {
		return Frame{}, err
	}
	r.start += HeaderSize + size
	return Frame{Type(header >> 24), r.buf[r.start-size : r.start : r.start]}, nil
}

func (r *Reader) fill(need int) error {
	have := r.end - r.start
	if have >= need {
		return nil
	}
	buf := r.buf
	isBusy := r.end == len(buf) && len(buf) < maxBuffer // the last read filled it
	if need > len(buf) || isBusy {
		buf = make([]byte, min(2*max(need, len(buf)), maxBuffer))
	}
	copy(buf, r.buf[r.start:r.end])
	n, err := io.ReadAtLeast(r.src, buf[have:], need-have)
	r.buf, r.start, r.end = buf, 0, have+n
	if have > 0 && errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
