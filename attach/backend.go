package attach

import (
	"context"
	"errors"
	"syscall"

	"github.com/jobstep/jobstep"
)

// PluginType is the family of backends. The caller chooses one by name:
// "native" or "slurm".
var PluginType = jobstep.PluginType[Backend]{Name: "attach"}

// Errors that backends wrap, so that callers can tell the causes apart.
var (
	// ErrNoStep means that the manager knows no such job or step.
	ErrNoStep = errors.New("no such step")
	// ErrNotRunning means that the step is pending or has finished.
	ErrNotRunning = errors.New("step is not running")
	// ErrDenied means that one side did not accept the other's identity.
	ErrDenied = errors.New("access denied")
	// ErrUnreachable means that a daemon did not answer, or stopped answering.
	ErrUnreachable = errors.New("unreachable")
	// ErrReadOnly is returned for input, signals and window sizes when the
	// viewer asked for, or was granted, no more than watching.
	ErrReadOnly = errors.New("attached read-only")
	// ErrNoTerminal is returned for a window size when no task has a terminal.
	ErrNoTerminal = errors.New("task has no terminal")
)

// A Backend speaks one workload manager's protocol. It is safe for concurrent
// use and holds no connection between calls; those belong to a [Link].
type Backend interface {
	// Layout describes a step without attaching to it.
	Layout(ctx context.Context, step jobstep.StepID) (Layout, error)

	// Attach connects to the step's nodes. It fails only if it could attach to
	// none of them; the link reports each of the others as a [NodeLost] event.
	// ctx bounds the call, not the life of the link.
	Attach(ctx context.Context, req Request) (Link, error)
}

// A Request says what to attach to.
type Request struct {
	// Step may carry a manager's suffix, as in 36_1.0 or 38+1.0. A backend
	// that cannot resolve one refuses it, and never ignores it.
	Step jobstep.StepID
	// ReadOnly promises that nothing will be sent to the tasks.
	ReadOnly bool
	// Wants, unless nil, says which output the viewer will look at. It lets a
	// backend leave the rest on the nodes; one that cannot may ignore it.
	Wants func(taskID int, stream Stream) bool
}

// A Link is a backend's connection to one step. Its methods may be called
// concurrently. It may also be a [Resizer] and a [Signaler].
//
// It only moves events. Filters, lines, labels and the result are the client's.
type Link interface {
	// Layout returns the step's nodes, those that were not reached included.
	Layout() Layout

	// Processes lists the tasks that the nodes described, in any order.
	Processes() []Process

	// Stream delivers events until every node has finished or is lost, and
	// then returns nil. It returns an error if ctx ends or the link is closed
	// first, or if the link as a whole fails. It is called at most once.
	//
	// emit may be called from many goroutines, but a task's events must come
	// in order, and none after Stream returns. emit blocks for as long as the
	// viewer does, and does not keep Event.Data, so a backend can pass its
	// read buffer. A task for which no [TaskExit] comes has an unknown status.
	Stream(ctx context.Context, emit func(Event)) error

	// WriteInput sends data to the stdin of each task, waiting while a task is
	// not ready for more. It skips tasks that have ended or whose node is
	// lost, and does not keep data.
	WriteInput(ctx context.Context, tasks []Task, data []byte) error

	// CloseInput ends the stdin of each task, for every viewer and for good.
	CloseInput(ctx context.Context, tasks []Task) error

	// Close detaches, leaving the tasks and their stdin as they are. It
	// interrupts the other methods and may be repeated.
	Close() error
}

// A Resizer is a [Link] that can set the size of the tasks' terminals.
type Resizer interface {
	// Resize skips tasks without a terminal, and returns [ErrNoTerminal] if
	// that is all of them.
	Resize(ctx context.Context, tasks []Task, size WindowSize) error
}

// A Signaler is a [Link] that can send signals to tasks.
type Signaler interface {
	Signal(ctx context.Context, tasks []Task, sig syscall.Signal) error
}

// A WindowSize is the size of a terminal in characters.
type WindowSize struct {
	Rows, Columns uint16
}
