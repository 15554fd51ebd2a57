// Package wire is the protocol between a manager and a step's keeper, and the
// manager's end of it.
package wire

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
)

// A manager talks to a keeper over one or more connections, which are alike:
//
//	manager                            keeper
//	follow {version, output}       ->
//	                               <-  task, output and task again, for all that has happened
//	                               <-  step, which says that the connection has caught up
//	launch {plan}                  ->  once for a step
//	signal, suspend, set_time,     ->  at any time
//	input, resize, stop, deposit
//	                               <-  output, task and step, as things happen
//	exit                           ->  when the record is safe
//
// Each wish of the manager is one request, which the keeper carries out whether or
// not the manager lives to hear the reply. A task's exit follows its output, and a
// step frame follows all that led to it. A request that has an id gets a reply with
// that id, after the frames that show what it changed.
//
// A keeper outlives the release that started it, so this is a stored format. A
// later manager may add fields, which an older keeper ignores, and operations,
// which it refuses. The reply to follow says which version the keeper has.
const (
	OpFollow     Operation = "follow"
	OpPace       Operation = "pace" // On: for the next Time, tasks wait for this connection to take their output
	OpLaunch     Operation = "launch"
	OpRefuse     Operation = "refuse" // tell the user of Plan why there will be no launch
	OpSignal     Operation = "signal"
	OpSuspend    Operation = "suspend" // On: freeze and stop the clock, within Time
	OpHold       Operation = "hold"    // On: freeze briefly, at most while the connection lasts
	OpSetTime    Operation = "set_time"
	OpInput      Operation = "input"
	OpCloseInput Operation = "close_input"
	OpResize     Operation = "resize"
	OpStop       Operation = "stop"
	OpDeposit    Operation = "deposit" // Data, if any, replaces the plan's Deposit; the reply has it otherwise
	OpExit       Operation = "exit"

	// Version is that of this release.
	Version = 2
)

// NeverPlanned is the last words of a keeper that exits without having had a plan.
const NeverPlanned = "the manager died before any task started"

// OutOfMemory is the cause for a step in which the kernel has killed.
const OutOfMemory = "the kernel killed part of the step for lack of memory"

// Operation is what a [Request] asks for.
type Operation string

// WholeStep is the task number that means all of them.
const WholeStep = -1

// Request has the fields that its operation needs.
type Request struct {
	ID uint64    `json:"id,omitempty"`
	Op Operation `json:"op"`

	Version   int            `json:"version,omitempty"`
	Output    bool           `json:"output,omitempty"`
	Muted     bool           `json:"muted,omitempty"` // as in Follower
	On        bool           `json:"on,omitempty"`
	Plan      *Plan          `json:"plan,omitempty"`
	Task      int            `json:"task,omitempty"`
	Data      []byte         `json:"data,omitempty"`
	Rows      uint16         `json:"rows,omitempty"`
	Columns   uint16         `json:"columns,omitempty"`
	Stop      *Stop          `json:"stop,omitempty"`
	Signal    syscall.Signal `json:"signal,omitempty"`
	FirstOnly bool           `json:"first_only,omitempty"` // a signal is for each task's first process
	Grace     time.Duration  `json:"grace,omitempty"`
	Time      time.Duration  `json:"time,omitempty"`
	Round     int            `json:"round,omitempty"`
	Parts     [][]byte       `json:"parts,omitempty"`

	Placement *spawn.Placement `json:"placement,omitempty"` // for version 1
}

// Reply answers a [Request]. Version and PID are for follow.
type Reply struct {
	ID      uint64   `json:"id"`
	Failure *Failure `json:"failure,omitempty"`
	Version int      `json:"version,omitempty"`
	PID     int      `json:"pid,omitempty"`
	Round   int      `json:"round,omitempty"`
	Data    []byte   `json:"data,omitempty"`
}

// Text is what a user chose, such as a path. JSON would replace the bytes of a
// string that are not UTF-8.
type Text = []byte

// Plan is all that a keeper needs to run a step to its end.
type Plan struct {
	Step   string   `json:"step,omitempty"` // its id, for messages
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Groups []uint32 `json:"groups,omitempty"`

	// Common holds for every task, where its own TaskPlan says nothing.
	Common TaskPlan   `json:"common"`
	Tasks  []TaskPlan `json:"tasks"`
	// Cgroups are the step's, and Freezer is the one of them that can be frozen.
	Cgroups []spawn.Cgroup `json:"cgroups,omitempty"`
	Freezer *spawn.Cgroup  `json:"freezer,omitempty"`

	Settings spawn.Settings `json:"settings,omitzero"`

	// Observed has the output pass through the keeper, and so reach followers.
	Observed bool `json:"observed,omitempty"`
	// KeepsOutput and KeepsError spare the tasks' files from being emptied.
	KeepsOutput bool `json:"keeps_output,omitempty"`
	KeepsError  bool `json:"keeps_error,omitempty"`
	// OpenStdin keeps each task's stdin open for input requests.
	OpenStdin bool   `json:"open_stdin,omitempty"`
	Terminal  bool   `json:"terminal,omitempty"`
	Rows      uint16 `json:"rows,omitempty"`
	Columns   uint16 `json:"columns,omitempty"`
	// BufferSize is how much of each stream is kept for followers.
	BufferSize int `json:"buffer_size"`

	// Clock gives every time that the keeper tells.
	Clock proc.Clock    `json:"clock,omitempty"`
	Time  time.Duration `json:"time,omitempty"`
	Grace time.Duration `json:"grace,omitempty"`
	// Warning goes to each task's first process when WarnAt of the wall time is left.
	Warning syscall.Signal `json:"warning,omitempty"`
	WarnAt  time.Duration  `json:"warn_at,omitempty"`
	// KillOnBadExit has the first task that fails stop the step.
	KillOnBadExit bool `json:"kill_on_bad_exit,omitempty"`
	// OOMKillsStep has the first OOM kill end every process, where the kernel does not see to that.
	OOMKillsStep bool `json:"oom_kills_step,omitempty"`
	// Linger is how long processes may outlive the last task.
	Linger time.Duration `json:"linger,omitempty"`
	// KillTimeout is how long a process may take to die, or to freeze.
	KillTimeout time.Duration `json:"kill_timeout,omitempty"`

	// Job is nil for a step. A job has no Tasks.
	Job *JobPlan `json:"job,omitempty"`

	// MPI is nil unless the tasks are ranks.
	MPI *MPI `json:"mpi,omitempty"`

	// Deposit is the manager's own, for a later manager that finds the disk's copy damaged.
	Deposit []byte `json:"deposit,omitempty"`
}

// Relays reports whether the tasks' output passes through the keeper.
func (p *Plan) Relays() bool { return p.Job == nil && (p.Observed || p.Terminal) }

// MostWriters counts a process for each stream that may be relayed to a file.
func (p *Plan) MostWriters() int {
	if !p.Relays() {
		return 0
	}
	return 2 * len(p.Tasks)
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
	// Binding's CPUs and its memory policy each replace the common one.
	Binding spawn.Binding `json:"binding,omitzero"`
}

// TaskState is what a keeper knows of a task that it has started.
type TaskState struct {
	Task    int          `json:"task"`
	Process proc.Process `json:"process"`
	Program Text         `json:"program"`
	Exit    *Exit        `json:"exit,omitempty"`
	// EndedAt is when it exited, in nanoseconds since 1970.
	EndedAt int64 `json:"ended_at,omitempty"`
	// SuspendedFor is for how long the step had been suspended by then.
	SuspendedFor time.Duration `json:"suspended_for,omitempty"`
	// Orphans adds up its other processes that the keeper reaped. If there were any,
	// the exit is told again with them, before the step is drained.
	Orphans proc.Rusage `json:"orphans,omitzero"`
}

// HasStatus is false for a task that runs, and for one whose status nobody learnt.
func (t TaskState) HasStatus() bool { return t.Exit != nil && t.Exit.Unknown == "" }

// HasFailed takes a task that has no status for one that has.
func (t TaskState) HasFailed() bool { return !t.HasStatus() || t.Exit.Status != 0 }

// DescribeExit returns a cause for a record.
func (t TaskState) DescribeExit() string {
	switch {
	case !t.HasStatus():
		return fmt.Sprintf("the status of task %d is unknown", t.Task)
	case t.Exit.Status.Signaled():
		signal := t.Exit.Status.Signal()
		return fmt.Sprintf("task %d was killed by %s", t.Task, cmp.Or(unix.SignalName(signal), fmt.Sprint("signal ", int(signal))))
	}
	return fmt.Sprintf("task %d exited with status %d", t.Task, t.Exit.Status.ExitStatus())
}

// Exit is how a task's first process ended, with its rusage if that is known.
type Exit struct {
	// Unknown says why there is no status, if there is none.
	Unknown string             `json:"unknown,omitempty"`
	Status  syscall.WaitStatus `json:"status"`
	proc.Rusage
}

// StepState is what a keeper knows of its step, in the order in which it learns it.
// Times are in nanoseconds since 1970, and 0 until then.
type StepState struct {
	Planned bool `json:"planned,omitempty"`
	// Freezes is false if a suspension only stops the clock. The manager then freezes.
	Freezes bool `json:"freezes,omitempty"`
	// StartedAt is when the wall time began, and Time is all of it, or 0 for no limit.
	StartedAt int64         `json:"started_at,omitempty"`
	Time      time.Duration `json:"time,omitempty"`
	// Launched means that no more tasks will start. Failure is why one could not.
	Launched bool     `json:"launched,omitempty"`
	Failure  *Failure `json:"failure,omitempty"`

	// SuspendedAt is when the present suspension began. SuspendedFor is the length
	// of those that are over.
	SuspendedAt  int64         `json:"suspended_at,omitempty"`
	SuspendedFor time.Duration `json:"suspended_for,omitempty"`

	Stop Stop `json:"stop,omitzero"`
	// Culprit is the task whose failure was the cause of the stop.
	Culprit *int `json:"culprit,omitempty"`
	// EndedAt is when the last task exited or, after a stop, the last process.
	EndedAt int64 `json:"ended_at,omitempty"`
	// Rounds is how many barriers an MPI job had finished by then.
	Rounds int `json:"rounds,omitempty"`
	// Killed means that what was left has been sent SIGKILL. Leftovers counts the
	// processes that this hit after every task had exited.
	Killed    bool `json:"killed,omitempty"`
	Leftovers int  `json:"leftovers,omitempty"`
	// Stuck means that some process outlived the plan's KillTimeout.
	Stuck bool `json:"stuck,omitempty"`
	proc.Outcome
	// Trouble is the first error that cost the step some input or output.
	Trouble string `json:"trouble,omitempty"`
	// EndedSteps counts those of a job that had their plans, and are over.
	EndedSteps int `json:"ended_steps,omitempty"`
	// Drained means that the keeper has nothing more to do or to tell.
	Drained bool `json:"drained,omitempty"`
}

// SuspendedUntil adds the present suspension, as far as end, to those that are over.
func (s StepState) SuspendedUntil(end int64) time.Duration {
	if s.SuspendedAt == 0 {
		return s.SuspendedFor
	}
	return s.SuspendedFor + time.Duration(max(end-s.SuspendedAt, 0))
}

// TimeLeft returns what there is of the wall time, which is negative once it has run out.
func (s StepState) TimeLeft(now int64) time.Duration {
	return s.Time - (time.Duration(now-s.StartedAt) - s.SuspendedUntil(now))
}

// IsStopped reports whether the step is being ended before its time, or was.
func (s StepState) IsStopped() bool { return s.Stop != Stop{} }

// Stop is why a step is ended before its time. State is a jobstep.StepState.
type Stop struct {
	State string `json:"state"`
	Cause string `json:"cause"`
}

// FailedStart is the Stop of a step that has a task which could not be started.
func FailedStart(err error) Stop {
	if errors.Is(err, syscall.ENOMEM) { // as when the earlier tasks have filled the step's limit
		return Stop{State: "out_of_memory", Cause: err.Error()}
	}
	return Stop{State: "failed", Cause: err.Error()}
}

// Failure is an error on its way to the manager.
type Failure struct {
	Text        string        `json:"text"`
	Errno       syscall.Errno `json:"errno,omitempty"`
	Unsupported bool          `json:"unsupported,omitempty"`
	Stopping    bool          `json:"stopping,omitempty"`
	// Program is set if it could not be found or executed. It may be empty.
	Program Text `json:"program,omitzero"`
}

// ErrStopping is the error of a request that comes too late.
var ErrStopping = errors.New("the step is being ended")

// FailureOf returns nil for nil.
func FailureOf(err error) *Failure {
	if err == nil {
		return nil
	}
	f := &Failure{Text: err.Error(), Unsupported: errors.Is(err, errors.ErrUnsupported), Stopping: errors.Is(err, ErrStopping)}
	f.Errno, _ = errors.AsType[syscall.Errno](err)
	if execErr, ok := errors.AsType[*exec.Error](err); ok {
		f.Program = Text(execErr.Name)
	}
	return f
}

func (f *Failure) Error() string { return f.Text }

// Unwrap gives back the kinds that the error had in the keeper.
func (f *Failure) Unwrap() []error {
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
