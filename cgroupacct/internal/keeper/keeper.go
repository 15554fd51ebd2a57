// Package keeper is the parent of one step's tasks. It owns their pipes and
// terminals, writes their output, remembers their statuses and enforces the wall
// time, so that a manager can die and be replaced without the job noticing.
//
// A Keeper usually has a process of its own ([Main]). A supervisor without a
// state directory runs the same code inside the manager. Either way the manager
// talks to it through a [Client].
//
// There is one such process for each step, so the package imports little.
package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

// Processes is how a [Keeper] starts and signals its tasks.
type Processes interface {
	// Start starts cmd. The caller must then call wait, which returns at once and
	// has exited called from another goroutine when the command has ended.
	// ctx bounds the wait for the program's storage.
	Start(ctx context.Context, task int, cmd *exec.Cmd, at launch.Placement) (wait func(exited func(Exit)), err error)
	// Signal reaches every process of the step.
	Signal(signal syscall.Signal)
	// Outcome is zero unless it adopts orphans.
	Outcome() launch.Outcome
	// Hold keeps every task's pid from being given out again until release is called.
	Hold() (release func())
	// Descriptors returns how many it may open for the tasks, under the given limit.
	Descriptors(tasks, limit int) int
}

// Files are the manager's own, for tasks that are given no path. Each may be nil.
type Files struct {
	Stdin, Stdout, Stderr *os.File
}

// Keeper keeps one step.
//
// starting lets one task start at a time, and guards files. mu guards the fields
// below it and those of every task and follower that change. It is taken after
// starting, and never held while anything blocks.
type Keeper struct {
	processes     Processes
	exit          chan struct{}
	launching     context.Context // ends when no more tasks are to start
	stopLaunching context.CancelFunc

	starting sync.Mutex
	files    *taskFiles

	mu        sync.Mutex
	changed   *sync.Cond // a task has started, a follower has taken output, or the step has ended
	plan      *Plan
	tasks     map[int]*task
	started   []*task
	running   int // tasks that are being forked, or have started and not exited
	relaying  int // streams that have not ended
	step      StepState
	followers map[*follower]bool

	wallTime  *time.Timer // nil unless its clock runs
	wallStart time.Time   // when the first task started, moved on by each suspension
	paused    time.Time   // when the present suspension began
	killAt    time.Time
	killTimer *time.Timer
	isClosed  bool
}

// New returns a keeper without a plan. It closes the files.
func New(processes Processes, files Files) *Keeper {
	k := &Keeper{processes: processes, exit: make(chan struct{}), followers: map[*follower]bool{}}
	k.files = &taskFiles{given: files, truncated: map[string]bool{}}
	k.launching, k.stopLaunching = context.WithCancel(context.Background())
	k.changed = sync.NewCond(&k.mu)
	return k
}

// Close lets go of the tasks' files. It kills nothing.
func (k *Keeper) Close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.isClosed {
		return
	}
	k.isClosed = true
	close(k.exit)
	k.stopWallTime()
	k.stopKillTimer()
	k.endLaunch()
	for _, t := range k.started {
		t.streams.close()
	}
}

func (k *Keeper) setup(plan *Plan) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if plan == nil || len(plan.Tasks) == 0 || k.plan != nil {
		return errors.New("a keeper takes exactly one plan, with tasks")
	}
	k.plan, k.tasks = plan, make(map[int]*task, len(plan.Tasks))
	for i := range plan.Tasks {
		k.tasks[plan.Tasks[i].Task] = &task{plan: &plan.Tasks[i], rows: plan.Rows, columns: plan.Columns}
	}
	k.step.Planned = true
	k.stepChanged()
	return nil
}

// task returns a task of the plan. The caller holds mu.
func (k *Keeper) task(number int) (*task, error) {
	if t := k.tasks[number]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("the step has no task %d on this node: %w", number, syscall.ENOENT)
}

func (k *Keeper) launched() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.endLaunch()
}

// endLaunch needs mu.
func (k *Keeper) endLaunch() {
	if !k.step.Launched {
		k.step.Launched = true
		k.stopLaunching()
		go k.releaseFiles()
	}
	k.stepChanged()
}

// releaseFiles closes the manager's files as soon as nothing needs them, since
// whoever reads from them waits for that.
func (k *Keeper) releaseFiles() {
	k.starting.Lock()
	files := k.files.given
	k.starting.Unlock()
	_ = files.Stdin.Close()
	k.files.writers.Wait()
	_ = files.Stdout.Close()
	_ = files.Stderr.Close()
}

// stepChanged draws the conclusions from a change, and tells the followers. It
// needs mu.
func (k *Keeper) stepChanged() {
	if k.step.Launched && k.running == 0 && k.step.EndedAt == 0 {
		k.step.EndedAt, k.step.Outcome = time.Now().UnixNano(), k.processes.Outcome()
		k.stopWallTime()
		// A manager takes a last look at what the tasks left running, and kills it.
		// Without one, that must not run on for ever.
		k.killAfter(max(k.grace(), time.Second))
	}
	k.step.Drained = k.step.EndedAt != 0 && k.relaying == 0
	k.changed.Broadcast()
	for f := range k.followers {
		f.wakeup.Send()
	}
}

func (k *Keeper) noteTrouble(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.step.Trouble == "" {
		k.step.Trouble = err.Error()
		k.stepChanged()
	}
}
