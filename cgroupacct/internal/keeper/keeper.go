// Package keeper owns one step's tasks. It starts, signals, freezes, reaps and kills
// them, runs their clock and carries their output. It never waits for a manager,
// so that one can die and be replaced without the job noticing.
//
// A Keeper has a process of its own ([Main]) wherever the manager's program allows
// that, and otherwise runs inside the manager. Either way the manager talks to it
// through package wire. clock.go has a step's life as the keeper sees it.
//
// There is one such process for each step, so the package imports little.
package keeper

import (
	"context"
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Processes is how a [Keeper] reaches its step's processes.
type Processes interface {
	// Prepare comes before the first Start.
	Prepare(plan *wire.Plan) (canFreeze bool, err error)
	// Start forks a task. exited is called from another goroutine when the child
	// has ended, also if it never ran its program. ctx bounds any wait for storage.
	Start(ctx context.Context, task int, program spawn.Program, exited func(wire.Exit)) (spawn.Child, error)
	// Writers is nil if the keeper is to write relayed output itself. None of the
	// methods below takes a writer for a process of the step.
	Writers() *spawn.Writers
	// Launched follows the last Start.
	Launched()
	// Descriptors returns how many it may open for the tasks, under the given limit.
	Descriptors(tasks, limit int) int

	// Signal sends each signal once to every process of a task or of [wire.WholeStep].
	Signal(task int, signals ...syscall.Signal) error
	// Freeze gives up within about a second, and leaves the step running then.
	Freeze() error
	Thaw() error
	IsEmpty() bool
	Count() int
	// Kill returns once no process is left, frozen or not, or when ctx ends.
	Kill(ctx context.Context) error
	// Outcome is zero unless it adopts orphans. It also has each task's orphans.
	Outcome() (proc.Outcome, map[int]proc.Rusage)
}

// Files are the manager's own, for tasks that are given no path. Each may be nil.
type Files struct {
	Stdin, Stdout, Stderr *os.File
	// Job is a connection to the keeper of the step's job, for a keeper process.
	Job *os.File
}

// Keeper keeps one step.
//
// forking is held for each fork, and by whoever must not miss a task that is being
// forked. freezing is held from a change of the freezer to that of the clock. mu
// guards the fields below it and those of every task and follower that change. It
// is taken last, and never held while anything blocks.
type Keeper struct {
	processes     Processes
	files         *taskFiles
	news          syncx.Wakeup // for the goroutine that runs the clock
	drained, exit chan struct{}

	forking  sync.Mutex
	freezing sync.Mutex
	holds    int // brief freezes for a manager; under freezing

	mu         sync.Mutex
	changed    *sync.Cond // a task has started, a follower has taken output, or the step has changed
	plan       *wire.Plan // empty until the launch
	deposit    []byte
	tasks      map[int]*task
	started    []*task
	stopLaunch context.CancelFunc
	running    int // tasks that have been forked, and have neither failed to start nor exited
	relaying   int // streams that have not ended
	step       wire.StepState
	followers  map[*follower]bool
	mpi        *mpiJob // nil without MPI; the tasks' goroutines read it without mu
	job        job
	jobTime    jobTime

	toSend []syscall.Signal // those of stops, which the clock's goroutine has yet to send
	killAt int64            // when what is left gets SIGKILL, or 0
	cutAt  int64            // when output that is blocked is given up, or 0

	hasWarned, isOutOfTime, isClosed bool
}

// New returns a keeper without a plan. It closes the files.
func New(processes Processes, files Files) *Keeper {
	k := &Keeper{
		processes: processes, files: &taskFiles{given: files}, news: syncx.NewWakeup(),
		drained: make(chan struct{}), exit: make(chan struct{}),
		plan: new(wire.Plan), stopLaunch: func() {}, followers: map[*follower]bool{},
	}
	k.changed = sync.NewCond(&k.mu)
	go k.live()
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
	if k.mpi != nil {
		k.mpi.Close()
	}
	k.endLaunch()
	for _, t := range k.started {
		t.streams.close()
	}
}

// task returns a task of the plan. The caller holds mu.
func (k *Keeper) task(number int) (*task, error) {
	if t := k.tasks[number]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("the step has no task %d on this node: %w", number, syscall.ENOENT)
}

// stepChanged wakes all who wait for a change. It needs mu.
func (k *Keeper) stepChanged() {
	k.news.Send()
	k.changed.Broadcast()
	for f := range k.followers {
		f.wakeup.Send()
	}
}

// change runs work under mu, and tells of it.
func (k *Keeper) change(work func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	work()
	k.stepChanged()
}

func (k *Keeper) noteTrouble(err error) {
	k.change(func() {
		if k.step.Trouble == "" {
			k.step.Trouble = err.Error()
		}
	})
}
