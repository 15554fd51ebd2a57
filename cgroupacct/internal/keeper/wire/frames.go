package wire

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/internal/stdio"
)

// A frame is a type byte, a length of four bytes, big-endian, and a payload. That
// of an output frame is the task (four bytes), the stream (one), the offset
// (eight) and the data. Every other payload is JSON.
const (
	frameRequest frameType = 'Q'
	frameReply   frameType = 'R'
	frameTask    frameType = 'T'
	frameStep    frameType = 'S'
	frameOutput  frameType = 'O'

	frameHeaderSize  = 5
	outputHeaderSize = 13

	// OutputRoom is what [Conn.WriteOutput] needs before the data.
	OutputRoom = frameHeaderSize + outputHeaderSize
	// MaxFrameSize is the largest payload. Only a plan comes near it.
	MaxFrameSize = 256 << 20
	// MaxChunkSize is the most input in one frame, and MaxOutputSize the most output.
	MaxChunkSize  = 64 << 10
	MaxOutputSize = 256 << 10
	// WideSize is about what a connection holds after [Conn.Widen].
	WideSize = 2 << 20
)

type frameType byte

// Conn reads and writes the frames of one connection. One goroutine may read,
// and any number write.
type Conn struct {
	conn    io.ReadWriteCloser
	reader  *bufio.Reader
	payload []byte // of the frame that was read last

	writing sync.Mutex
}

// NewConn takes over conn.
func NewConn(conn io.ReadWriteCloser) *Conn {
	return &Conn{conn: conn, reader: bufio.NewReaderSize(conn, 1024)}
}

// Close ends the connection.
func (c *Conn) Close() { _ = c.conn.Close() }

// Widen saves both ends of a socket many wake-ups, as far as the host allows.
func (c *Conn) Widen() {
	if socket, isSocket := c.conn.(syscall.Conn); isSocket {
		_ = stdio.WithDescriptor(socket, func(fd int) error {
			return syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_SNDBUF, WideSize/2) // the kernel doubles it
		})
	}
}

// read returns a payload that holds until the next call.
func (c *Conn) read() (frameType, []byte, error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(c.reader, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > MaxFrameSize {
		return 0, nil, fmt.Errorf("a frame of %d bytes is past the limit of %d MiB", size, MaxFrameSize>>20)
	}
	// A plan's room is not worth keeping for the small frames that follow it.
	if int(size) > cap(c.payload) || cap(c.payload) > 2*MaxOutputSize {
		c.payload = make([]byte, size)
	}
	_, err := io.ReadFull(c.reader, c.payload[:size])
	return frameType(header[0]), c.payload[:size], err
}

// ReadRequest is the keeper's way to read.
func (c *Conn) ReadRequest() (*Request, error) {
	kind, payload, err := c.read()
	if err != nil {
		return nil, err
	}
	if kind != frameRequest {
		return nil, fmt.Errorf("a manager sent a frame of type %q", kind)
	}
	req := new(Request)
	return req, json.Unmarshal(payload, req)
}

// write sends a frame whose first bytes are left free for the header.
func (c *Conn) write(kind frameType, frame []byte) error {
	frame[0] = byte(kind)
	binary.BigEndian.PutUint32(frame[1:], uint32(len(frame)-frameHeaderSize))
	c.writing.Lock()
	defer c.writing.Unlock()
	_, err := c.conn.Write(frame)
	return err
}

// ErrTooLarge is the error of a plan that no frame can hold.
var ErrTooLarge = fmt.Errorf("the tasks' commands and environments are past the limit of %d MiB", MaxFrameSize>>20)

func writeJSON[T Request | Reply | TaskState | StepState](c *Conn, kind frameType, message *T) error {
	payload, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(payload) > MaxFrameSize {
		return ErrTooLarge
	}
	return c.write(kind, append(make([]byte, frameHeaderSize, frameHeaderSize+len(payload)), payload...))
}

// WriteReply answers a request.
func (c *Conn) WriteReply(reply Reply) error { return writeJSON(c, frameReply, &reply) }

// WriteTask tells of a task.
func (c *Conn) WriteTask(task TaskState) error { return writeJSON(c, frameTask, &task) }

// WriteStep tells of the step.
func (c *Conn) WriteStep(step StepState) error { return writeJSON(c, frameStep, &step) }

// WriteOutput sends what follows the first [OutputRoom] bytes of frame.
func (c *Conn) WriteOutput(task, stream int, offset uint64, frame []byte) error {
	header := frame[frameHeaderSize:]
	binary.BigEndian.PutUint32(header, uint32(task))
	header[4] = byte(stream)
	binary.BigEndian.PutUint64(header[5:], offset)
	return c.write(frameOutput, frame)
}

// Chunk is a piece of a task's output.
type Chunk struct {
	Task   int
	Stream int // 1 or 2
	Offset uint64
	Data   []byte
}

func parseOutput(payload []byte) (Chunk, error) {
	if len(payload) < outputHeaderSize {
		return Chunk{}, fmt.Errorf("an output frame has only %d bytes", len(payload))
	}
	chunk := Chunk{
		Task: int(binary.BigEndian.Uint32(payload)), Stream: int(payload[4]),
		Offset: binary.BigEndian.Uint64(payload[5:]), Data: payload[outputHeaderSize:],
	}
	if chunk.Stream != 1 && chunk.Stream != 2 {
		return Chunk{}, fmt.Errorf("an output frame is for stream %d", chunk.Stream)
	}
	return chunk, nil
}
