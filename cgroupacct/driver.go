package cgroupacct

import (
	"context"
	"os"
	"os/exec"
	"syscall"

	"github.com/jobstep/jobstep"
)

// Driver is one way to contain and measure tasks. Managers do not call it: they
// use the [Node] that [NewNode] builds on it, which checks arguments, orders the
// calls, and keeps peaks and counters from falling.
//
// A Driver and its Groups must be safe for concurrent use.
type Driver interface {
	// Name is what reports call the driver, such as "jobacct_gather/cgroup".
	Name() string
	// Create makes room for a step, or nothing at all if it fails. Any of
	// cfg.Limits that cannot be enforced, and likewise cfg.OOMKillsStep, is an error
	// that matches [errors.ErrUnsupported].
	Create(ctx context.Context, id jobstep.StepID, cfg StepConfig) (Group, error)
	// Close is called once, after every Group is closed.
	Close() error
}

// Group is a [Driver]'s side of one [Step], and has the methods of the same name.
type Group interface {
	Start(ctx context.Context, task int, cmd *exec.Cmd) error
	Attach(ctx context.Context, task, pid int) error
	// Sample sets what it can measure of a task, or of [jobstep.WholeStep], in
	// an empty usage.
	Sample(task int, usage *jobstep.Usage) error
	Signal(ctx context.Context, signal syscall.Signal) error
	// Kill returns once no process is left, or names them when ctx ends.
	Kill(ctx context.Context) error
	// Remove follows a successful Kill, and is called again if it fails.
	Remove(ctx context.Context) error
	// Close is the last call, with or without Remove. It harms no process.
	Close() error
}

// ExitObserver is a [Group] that wants what [Step.Wait] learns.
type ExitObserver interface {
	Exited(task int, state *os.ProcessState)
}

// EmptyChecker is a [Group] that supports [Step.WaitEmpty].
type EmptyChecker interface {
	// Empty reports whether no process is left. A zombie is none.
	Empty() (bool, error)
}

// Recoverer is a [Driver] whose groups outlive the manager.
type Recoverer interface {
	// Recover returns the groups that no live manager has. Those that it
	// returns beside an error are good.
	Recover(ctx context.Context) ([]RecoverableGroup, error)
}

// RecoverableGroup is what a [Recoverer] creates and recovers.
type RecoverableGroup interface {
	Group
	ID() jobstep.StepID
	// UID is the [StepConfig.UID] that the group was created with.
	UID() uint32
	// Tasks lists the tasks that the group has.
	Tasks() []int
	// Instance differs between two groups that had the same ID at different times.
	Instance() string
}
