package keeper

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

// A manager talks to a keeper over one or more connections, which are alike:
//
//	manager                             keeper
//	follow {version, output, hold}  ->
//	                                <-  task, output and task again, for all that has happened
//	                                <-  step, which says that the connection has caught up
//	setup {plan}                    ->  once for a step
//	start {task, placement}         ->  for each task
//	launched                        ->
//	input, resize, suspend          ->  at any time
//	stop {cause, signal, grace}     ->  likewise
//	signalled                       ->  or the keeper sends that signal when the connection ends
//	                                <-  output, task and step, as things happen
//	exit                            ->  when the record is stored
//
// A request that has an id gets a reply with that id. A task's exit follows its
// output, and a step frame follows all that led to it.
//
// A frame is a type byte, a length of four bytes, big-endian, and a payload. That
// of an output frame is the task (four bytes), the stream (one), the offset
// (eight) and the data. Every other payload is JSON.
//
// A keeper outlives the release that started it, so this is a stored format. A
// later manager may add fields, which an older keeper ignores, and operations,
// which it refuses. The version in the reply to follow says which it has.
const protocolVersion = 1

type frameType byte

const (
	frameRequest frameType = 'Q'
	frameReply   frameType = 'R'
	frameTask    frameType = 'T'
	frameStep    frameType = 'S'
	frameOutput  frameType = 'O'
)

const (
	frameHeaderSize  = 5
	outputHeaderSize = 13
	maxFrameSize     = 256 << 20 // only a plan comes near it
	maxChunkSize     = 64 << 10  // of output or input in one frame
)

type operation string

const (
	opFollow     operation = "follow"
	opPace       operation = "pace"
	opSetup      operation = "setup"
	opStart      operation = "start"
	opLaunched   operation = "launched"
	opInput      operation = "input"
	opCloseInput operation = "close_input"
	opResize     operation = "resize"
	opSuspend    operation = "suspend"
	opStop       operation = "stop"
	opSignalled  operation = "signalled"
	opExit       operation = "exit"
)

type request struct {
	ID uint64    `json:"id,omitempty"`
	Op operation `json:"op"`

	Version   int               `json:"version,omitempty"`
	Output    bool              `json:"output,omitempty"`
	Hold      bool              `json:"hold,omitempty"`
	On        bool              `json:"on,omitempty"`
	Plan      *Plan             `json:"plan,omitempty"`
	Task      int               `json:"task,omitempty"`
	Placement *launch.Placement `json:"placement,omitempty"`
	Data      []byte            `json:"data,omitempty"`
	Rows      uint16            `json:"rows,omitempty"`
	Columns   uint16            `json:"columns,omitempty"`
	Stop      *Stop             `json:"stop,omitempty"`
	Signal    syscall.Signal    `json:"signal,omitempty"`
	Grace     time.Duration     `json:"grace,omitempty"`
}

type reply struct {
	ID      uint64   `json:"id"`
	Failure *failure `json:"failure,omitempty"`
	Version int      `json:"version,omitempty"`
	PID     int      `json:"pid,omitempty"`
	Running bool     `json:"running,omitempty"`
}

// Text is what a user chose, such as a path. JSON would replace the bytes of a
// string that are not UTF-8.
type Text = []byte

// Plan is all that a keeper needs to know to start a step's tasks.
type Plan struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups,omitempty"`

	// Common holds for every task, where its own TaskPlan says nothing.
	Common TaskPlan   `json:"common"`
	Tasks  []TaskPlan `json:"tasks"`

	// OpenStdin keeps each task's stdin open for input requests.
	OpenStdin bool   `json:"open_stdin,omitempty"`
	Terminal  bool   `json:"terminal,omitempty"`
	Rows      uint16 `json:"rows,omitempty"`
	Columns   uint16 `json:"columns,omitempty"`
	// BufferSize is how much of each stream is kept for followers.
	BufferSize int `json:"buffer_size"`

	Time  time.Duration `json:"time,omitempty"`
	Grace time.Duration `json:"grace,omitempty"`
}

// TaskPlan is what differs between tasks. Env adds to the common one.
type TaskPlan struct {
	Task    int    `json:"task"`
	Command []Text `json:"command,omitempty"`
	Env     []Text `json:"env,omitempty"`
	Dir     Text   `json:"dir,omitempty"`
	Input   Text   `json:"input,omitempty"`
	Output  Text   `json:"output,omitempty"`
	Error   Text   `json:"error,omitempty"`
}

// TaskState is what a keeper knows of a task that it has started.
type TaskState struct {
	Task    int            `json:"task"`
	Process launch.Process `json:"process"`
	Program Text           `json:"program"`
	Exit    *Exit          `json:"exit,omitempty"`
	// EndedAt is when it exited, in nanoseconds since 1970.
	EndedAt int64 `json:"ended_at,omitempty"`
	// SuspendedFor is for how long the step had been suspended by then.
	SuspendedFor time.Duration `json:"suspended_for,omitempty"`
}

// Exit is how a task's first process ended, with its rusage if that is known.
type Exit struct {
	// Unknown says why there is no status, if there is none.
	Unknown string             `json:"unknown,omitempty"`
	Status  syscall.WaitStatus `json:"status"`
	launch.Rusage
}

// StepState is what a keeper knows of its step. Nothing in it is ever undone,
// but for Suspended.
type StepState struct {
	Planned bool `json:"planned,omitempty"`
	// Launched means that no more tasks will start.
	Launched bool `json:"launched,omitempty"`
	Stop     Stop `json:"stop,omitzero"`
	// Killed means that the grace is over.
	Killed bool `json:"killed,omitempty"`

	// SuspendedAt is when the present suspension began, in nanoseconds since
	// 1970, or 0. SuspendedFor is the length of those that are over.
	SuspendedAt  int64         `json:"suspended_at,omitempty"`
	SuspendedFor time.Duration `json:"suspended_for,omitempty"`

	// EndedAt is when the last task exited, in nanoseconds since 1970, or 0.
	EndedAt        int64 `json:"ended_at,omitempty"`
	launch.Outcome       // as of then
	// Drained means that the step has ended and all its output is written.
	Drained bool `json:"drained,omitempty"`
	// Trouble is the first error that cost the step some input or output.
	Trouble string `json:"trouble,omitempty"`
}

// SuspendedUntil adds the present suspension, as far as end, to those that are over.
func (s StepState) SuspendedUntil(end time.Time) time.Duration {
	if s.SuspendedAt == 0 {
		return s.SuspendedFor
	}
	return s.SuspendedFor + max(end.Sub(time.Unix(0, s.SuspendedAt)), 0)
}

// Stop is why a step is being ended before its time.
type Stop struct {
	State string `json:"state"`
	Cause string `json:"cause"`
}

// failure is an error on its way to the manager.
type failure struct {
	Text        string        `json:"text"`
	Errno       syscall.Errno `json:"errno,omitempty"`
	Unsupported bool          `json:"unsupported,omitempty"`
	Stopping    bool          `json:"stopping,omitempty"`
	// Program is set if it could not be found or executed. It may be empty.
	Program Text `json:"program,omitzero"`
}

// ErrStopping is the error of starting a task in a step that is being ended.
var ErrStopping = errors.New("the step is being ended")

func failureOf(err error) *failure {
	if err == nil {
		return nil
	}
	f := &failure{Text: err.Error(), Unsupported: errors.Is(err, errors.ErrUnsupported), Stopping: errors.Is(err, ErrStopping)}
	f.Errno, _ = errors.AsType[syscall.Errno](err)
	if execErr, ok := errors.AsType[*exec.Error](err); ok {
		f.Program = Text(execErr.Name)
	}
	return f
}

func (f *failure) Error() string { return f.Text }

// Unwrap gives back the kinds that the error had in the keeper.
func (f *failure) Unwrap() []error {
	var kinds []error
	switch {
	case f.Program != nil && f.Errno == 0:
		kinds = append(kinds, &exec.Error{Name: string(f.Program), Err: exec.ErrNotFound})
	case f.Program != nil:
		kinds = append(kinds, &exec.Error{Name: string(f.Program), Err: f.Errno})
	case f.Errno != 0:
		kinds = append(kinds, f.Errno)
	}
	if f.Unsupported {
		kinds = append(kinds, errors.ErrUnsupported)
	}
	if f.Stopping {
		kinds = append(kinds, ErrStopping)
	}
	return kinds
}

// framer reads and writes the frames of one connection. One goroutine may read,
// and any number write.
type framer struct {
	conn    io.ReadWriteCloser
	payload []byte // of the frame that was read last

	writing sync.Mutex
}

// read returns a payload that holds until the next call.
func (f *framer) read() (frameType, []byte, error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(f.conn, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > maxFrameSize {
		return 0, nil, fmt.Errorf("a frame of %d bytes is past the limit of %d MiB", size, maxFrameSize>>20)
	}
	// A plan's room is not worth keeping for the small frames that follow it.
	if int(size) > cap(f.payload) || cap(f.payload) > 4*maxChunkSize {
		f.payload = make([]byte, size)
	}
	_, err := io.ReadFull(f.conn, f.payload[:size])
	return frameType(header[0]), f.payload[:size], err
}

// write sends a frame whose first bytes are left free for the header.
func (f *framer) write(kind frameType, frame []byte) error {
	frame[0] = byte(kind)
	binary.BigEndian.PutUint32(frame[1:], uint32(len(frame)-frameHeaderSize))
	f.writing.Lock()
	defer f.writing.Unlock()
	_, err := f.conn.Write(frame)
	return err
}

func writeJSON[T request | reply | TaskState | StepState](f *framer, kind frameType, message *T) error {
	payload, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(payload) > maxFrameSize {
		return fmt.Errorf("the tasks' commands and environments are past the limit of %d MiB", maxFrameSize>>20)
	}
	return f.write(kind, append(make([]byte, frameHeaderSize, frameHeaderSize+len(payload)), payload...))
}

// Chunk is a piece of a task's output.
type Chunk struct {
	Task   int
	Stream int // 1 or 2
	Offset uint64
	Data   []byte
}

func putOutputHeader(payload []byte, task, stream int, offset uint64) {
	binary.BigEndian.PutUint32(payload, uint32(task))
	payload[4] = byte(stream)
	binary.BigEndian.PutUint64(payload[5:], offset)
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
