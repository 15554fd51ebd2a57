package attach

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// An EventKind says what an [Event] reports, and so which fields are set.
// Later releases may add kinds; skip those you do not know.
type EventKind uint8

// The kinds of event.
const (
	// Output carries Data from a Task's Stream, cut at any byte.
	Output EventKind = iota + 1
	// Gap stands where Missed bytes of a Task's Stream would have been.
	Gap
	// TaskExit gives a Task's Status. A backend sends it after the task's last
	// output if it can tell; only the first one for a task counts.
	TaskExit
	// NodeLost says that nothing more will come from Task.Node, because of Err.
	NodeLost
	// Redirected says that the tasks of Task.Node send their output elsewhere,
	// such as to files, so there is none to show. Their exits still come.
	Redirected
	// InputLost says that some input may not have reached the tasks of Task.Node,
	// and Err says how much. Later input still goes to them.
	InputLost
)

// A Stream is one of a task's two outputs. A terminal has only Stdout.
type Stream uint8

// The streams have the numbers of their file descriptors.
const (
	Stdout Stream = 1
	Stderr Stream = 2
)

// String returns "stdout", "stderr", or "output" for the zero Stream.
func (s Stream) String() string {
	switch s {
	case Stdout:
		return "stdout"
	case Stderr:
		return "stderr"
	}
	return "output"
}

// Unknown stands for the size of a [Gap] that a backend cannot measure, and
// for the Task.ID of an event that concerns a whole node.
const Unknown = -1

// An Event is one thing that happened in a step.
type Event struct {
	Kind EventKind
	Task Task
	// Stream is zero in a Gap that may concern either stream.
	Stream Stream
	// Data is valid only until the function that received it returns.
	Data []byte
	// Missed is the size of a Gap in bytes, or Unknown.
	Missed int64
	// BeforeAttach marks a Gap of output that was written before the viewer
	// came and is too old for the replay. That is not counted as a loss.
	BeforeAttach bool
	Status       Status
	// Err is why a node or input was lost, and may say why there is a Gap.
	Err error
}

// A Status says how a task ended. The zero value means that nobody knows.
type Status struct {
	Known bool
	// Code is the exit code of a task that no signal killed.
	Code int
	// Signal is the signal that killed the task, or zero.
	Signal syscall.Signal
	// OutOfMemory is set if the manager blames the memory limit.
	OutOfMemory bool
}

// StatusOf converts the status that wait(2) gave for an ended process.
func StatusOf(ws syscall.WaitStatus) Status {
	switch {
	case ws.Exited():
		return Status{Known: true, Code: ws.ExitStatus()}
	case ws.Signaled():
		return Status{Known: true, Signal: ws.Signal()}
	}
	return Status{}
}

// ExitCode returns the status as a shell would: the exit code, or 128 plus
// the signal. It returns [Unknown] if the status is not known.
func (s Status) ExitCode() int {
	switch {
	case !s.Known:
		return Unknown
	case s.Signal != 0:
		return 128 + int(s.Signal)
	}
	return s.Code
}

// String completes a sentence that begins with the task's name.
func (s Status) String() string {
	text := fmt.Sprintf("exited with exit code %d", s.Code)
	switch {
	case !s.Known:
		return "has an unknown status"
	case s.Signal != 0:
		text = fmt.Sprintf("was killed by signal %d", int(s.Signal))
		name := unix.SignalName(s.Signal)
		if name != "" {
			text += " (" + name + ")"
		}
	}
	if s.OutOfMemory {
		text += ", out of memory"
	}
	return text
}
