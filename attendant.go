package jobstep

import (
	"context"
	"syscall"
	"time"
)

// Attendant accompanies the steps that a supervisor runs. The [Sampler], the
// attach server and the stall sensors are attendants, and a site's prolog or
// GPU set-up can be one.
//
// A step's life, as its [Attendance] sees it:
//
//	Attend       the step's cgroups exist, and no task has started
//	PrepareTask  for each task
//	TaskStarted  for each task
//	Running      every task has started
//	Output, TaskExited, Suspended, Resumed and State, as they happen
//	Summarize    no process is left, and the cgroups are still there
//	End          the record is stored, and the cgroups are about to go
//
// A manager that takes over a step calls Attend again. It then repeats the
// starts, the output that is still buffered and the exits, before Running.
type Attendant interface {
	// Name stands for the attendant in saved state, in logs and in a record's
	// list of what is incomplete. It must not change between releases of the manager.
	Name() string
	// Attend joins a step. ctx bounds the call and nothing after it. An error
	// fails the launch of a new step; a step that is taken over runs on without
	// the attendant. A nil Attendance means that there is nothing to do.
	Attend(ctx context.Context, step AttendedStep) (Attendance, error)
}

// Timeouter is an [Attendant] that chooses how long each call to it or to its
// [Attendance] may take. The default is 30 seconds, and 10 minutes for the Attend of
// a new step. A call that takes longer, or panics, has failed, and the step goes on.
type Timeouter interface {
	Timeout() time.Duration
}

// Attendance is one [Attendant]'s part in one step. It may also be a
// [TaskPreparer], [TaskObserver], [OutputObserver], [RunObserver], [SuspendObserver],
// [StateSaver], [Summarizer] or [Detacher], and must be safe for concurrent use.
type Attendance interface {
	// End undoes what Attend did, also after a failed launch. If the manager
	// dies just then, the next one calls Attend and End once more. Its error
	// reaches the manager, which may want to drain the node.
	End(ctx context.Context) error
}

// AttendedStep is what an [Attendant] is told of a step.
type AttendedStep struct {
	ID       StepID
	User     User
	Host     string
	Tasks    []int // the numbers of the tasks on this node, in order
	Terminal bool  // each task has a terminal, and all its output is [Stdout]
	Start    time.Time

	// CgroupDir is the step's directory in the hierarchy that has the memory
	// controller; task N gets task_N beneath it. It is empty without cgroups, and
	// on a fake tree.
	CgroupDir string
	// Accounting measures the step and its tasks: it is the cgroupacct.Node.
	Accounting Gatherer
	Control    StepControl
	// Pids lists the processes of a task that has started, or of [WholeStep].
	Pids func(task int) ([]int, error)

	// Recovered is true if an earlier manager began the step.
	Recovered bool
	// State is what the attendant's [StateSaver] last returned, or nil.
	State []byte
	// Checkpoint, unless nil, saves a state at once, and cheaply enough to call for each
	// sample. The next manager gets the last one in place of the [StateSaver]'s, unless
	// the node has restarted. Make one call at a time.
	Checkpoint func(state []byte) error
}

// User is who a step's tasks run as.
type User struct {
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups,omitempty"` // supplementary
}

// StepControl is how an [Attendant] acts on a step. It is safe for concurrent
// use, from any of the attendant's methods too.
type StepControl interface {
	// Stop ends the step by SIGTERM, the grace and SIGKILL, and waits only
	// for its keeper to take note. The first state and cause go into the record.
	// Completed, lost and any state that is not ours count as cancelled.
	Stop(state StepState, cause string)
	// Signal reaches every process of one task, or of [WholeStep].
	Signal(ctx context.Context, task int, signal syscall.Signal) error

	// WriteInput sends data to a task's stdin, and waits while the task is not
	// ready for more. Data for a task that has ended, or that reads from
	// elsewhere, is dropped.
	WriteInput(ctx context.Context, task int, data []byte) error
	// CloseInput ends a task's stdin. On a terminal it types the end-of-file key.
	CloseInput(ctx context.Context, task int) error
	// Resize sets the size of a task's terminal.
	Resize(ctx context.Context, task int, rows, columns uint16) error

	// PaceOutput chooses whether tasks wait for this attendant's
	// [OutputObserver]. At first they do not, and an observer that falls behind
	// by more than the step's buffer misses output. They stop waiting for good if
	// one call outlasts the attendant's timeout, which each PaceOutput starts anew.
	// Nor do they wait for more than 20 seconds for a manager that hangs.
	PaceOutput(wait bool)
}

// OutputSwitch is a [StepControl] that can spare an [OutputObserver] the output that
// nobody wants. The supervisor's is one.
type OutputSwitch interface {
	// WantOutput turns the calls of Output off or on, and does not block. At first they
	// are on. Turned on again, they repeat what the step still buffers, also of tasks that
	// have exited. caughtUp is closed after that, or when the step has nothing more to tell.
	WantOutput(wanted bool) (caughtUp <-chan struct{})
}

// StepState says how a step ended.
type StepState string

// The ways in which a step can end.
const (
	StepCompleted   StepState = "completed"     // every task exited with 0
	StepFailed      StepState = "failed"        // a task did not, or could not start
	StepCancelled   StepState = "cancelled"     // by the manager
	StepTimeout     StepState = "timeout"       // its wall time ran out
	StepOutOfMemory StepState = "out_of_memory" // the kernel killed a process of it for memory
	StepStalled     StepState = "stalled"       // a sensor saw no sign of life
	StepLost        StepState = "lost"          // its keeper died, or the node restarted
)

// TaskPreparer is an [Attendance] that adds to each task's environment, as a GPU or
// licence plugin must.
type TaskPreparer interface {
	// PrepareTask returns variables as NAME=VALUE, which win over the manager's. It is
	// called once every attendant has joined a new step. An error fails the launch.
	PrepareTask(ctx context.Context, task int) (env []string, err error)
}

// TaskObserver is an [Attendance] that hears of tasks. Its methods must not block.
type TaskObserver interface {
	TaskStarted(task TaskStart)
	// TaskExited follows the task's last Output. It is also called for a task
	// that never started.
	TaskExited(exit TaskExit)
}

// TaskStart describes a task's first process.
type TaskStart struct {
	Task    int
	PID     int
	Program string // the path that was executed
}

// TaskExit says how a task's first process ended.
type TaskExit struct {
	Task int
	// Known is false if the task never started, or its keeper was lost.
	Known  bool
	Status syscall.WaitStatus
	// OutOfMemory is true if the kernel killed a process of the task for memory.
	OutOfMemory bool
}

// OutputStream is one of a task's two outputs.
type OutputStream int

// The streams have the numbers of their descriptors.
const (
	Stdout OutputStream = 1
	Stderr OutputStream = 2
)

// OutputObserver is an [Attendance] that is given the tasks' output.
type OutputObserver interface {
	// Output is given each stream in order, one call at a time, and must not
	// keep data. offset counts the stream's bytes from the task's start, so it
	// jumps where output was missed. ctx ends when the call should stop waiting.
	Output(ctx context.Context, task int, stream OutputStream, offset uint64, data []byte)
}

// RunObserver is an [Attendance] that is told when every task has started or,
// after a takeover, when it has been told of all that went before.
type RunObserver interface {
	Running()
}

// SuspendObserver is an [Attendance] that is told when the step is frozen and
// thawed. For a step that is taken over frozen, Suspended precedes Running.
type SuspendObserver interface {
	Suspended()
	Resumed()
}

// StateSaver is an [Attendance] with something to pass on to the next manager.
type StateSaver interface {
	// State is called after Attend, from time to time, and before Detach. It
	// must not block.
	State() ([]byte, error)
}

// Summarizer is an [Attendance] that adds to the step's record.
type Summarizer interface {
	// Summarize takes the last reading. The summary's Usage, Tasks, Stats and
	// Incomplete go into the record, even beside an error.
	Summarize(ctx context.Context) (Summary, error)
}

// Detacher is an [Attendance] that holds something in the manager's process.
type Detacher interface {
	// Detach is called in place of End when the manager leaves a step to the next one.
	Detach()
}
