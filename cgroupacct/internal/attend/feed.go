package attend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
)

// feed is an attendant's own connection to the keeper, on which it hears of the
// tasks. So one that is slow holds up no other.
type feed struct {
	interrupt context.CancelFunc // ends the context of its Output
	// The connection's goroutine has these until it ends.
	hasFailed   bool
	toldRunning bool
	toldExit    map[int]bool

	busySince atomic.Pointer[time.Time] // nil between calls

	mu        sync.Mutex // guards the rest
	client    *wire.Client
	paces     bool
	isOverdue bool // so that no task waits for it again
}

// Source is where attendants hear from.
type Source struct {
	Dial func() (io.ReadWriteCloser, error)
	// Started is called before an attendant hears of a task.
	Started func(wire.TaskState)
	// Exit describes how a task ended, also one that never started.
	Exit func(wire.TaskState) jobstep.TaskExit
}

// PaceOutput implements [jobstep.StepControl].
func (f *feed) PaceOutput(wait bool) {
	if since := f.busySince.Load(); since != nil {
		f.busySince.CompareAndSwap(since, new(time.Now()))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	wait = wait && !f.isOverdue
	if f.client != nil && f.paces != wait {
		_ = f.client.Pace(wait) // a connection that has ended holds up no task
	}
	f.paces = wait
}

// ObservesOutput reports whether any attendant does.
func (g *Group) ObservesOutput() bool {
	return slices.ContainsFunc(g.members, (*member).observesOutput)
}

func (m *member) observesOutput() bool {
	_, observes := m.given.(jobstep.OutputObserver)
	return observes
}

// Listen connects each attendant that observes anything.
func (g *Group) Listen(ctx context.Context, from Source) error {
	for _, m := range g.members {
		_, observesTasks := m.given.(jobstep.TaskObserver)
		_, observesRun := m.given.(jobstep.RunObserver)
		if !observesTasks && !observesRun && !m.observesOutput() {
			continue
		}
		if err := m.listen(ctx, from); err != nil {
			return &Error{m.name, err}
		}
	}
	return nil
}

func (m *member) listen(ctx context.Context, from Source) (err error) {
	f := &m.feed
	follower := wire.Follower{
		Task: func(task wire.TaskState) { m.guard(func() { m.tellOfTask(task, from) }) },
		Step: func(step wire.StepState) {
			if step.Launched {
				m.guard(m.tellRunning)
			}
			if step.Drained {
				f.close() // it has heard everything
			}
		},
	}
	if observer, ok := m.given.(jobstep.OutputObserver); ok {
		var listening context.Context
		listening, f.interrupt = context.WithCancel(context.Background())
		follower.Output = func(c wire.Chunk) {
			m.guard(func() { observer.Output(listening, c.Task, jobstep.OutputStream(c.Stream), c.Offset, c.Data) })
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.client, err = wire.Dial(from.Dial, follower); err != nil {
		return err
	}
	if m.observesOutput() {
		go m.releaseTasksIfOverdue(f.client.Done())
	}
	_, err = f.client.Follow(ctx, f.paces)
	return err
}

// releaseTasksIfOverdue is the deadline of the calls that tasks wait for.
func (m *member) releaseTasksIfOverdue(ended <-chan struct{}) {
	f := &m.feed
	for ticks := time.Tick(max(m.timeout/4, time.Millisecond)); ; {
		select {
		case <-ended:
			return
		case <-ticks:
		}
		since := f.busySince.Load()
		f.mu.Lock()
		isOverdue := f.paces && since != nil && time.Since(*since) > m.timeout
		f.isOverdue = isOverdue
		f.mu.Unlock()
		if isOverdue {
			m.group.markIncomplete(m.name, fmt.Errorf("no answer within %s, so the tasks wait for it no more", m.timeout))
			f.PaceOutput(false)
			return
		}
	}
}

func (f *feed) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.client.Close()
}

// guard tells an attendant no more once it has panicked.
func (m *member) guard(tell func()) {
	m.feed.busySince.Store(new(time.Now()))
	defer func() {
		m.feed.busySince.Store(nil)
		if panicked := recover(); panicked != nil {
			m.feed.hasFailed = true
			m.group.markIncomplete(m.name, fmt.Errorf("panic: %v", panicked))
		}
	}()
	if !m.feed.hasFailed {
		tell()
	}
}

func (m *member) tellOfTask(task wire.TaskState, from Source) {
	if task.Exit != nil {
		m.tellOfExit(task, from)
		return
	}
	from.Started(task)
	if observer, observes := m.given.(jobstep.TaskObserver); observes {
		observer.TaskStarted(jobstep.TaskStart{Task: task.Task, PID: task.Process.Pid, Program: string(task.Program)})
	}
}

func (m *member) tellOfExit(task wire.TaskState, from Source) {
	observer, observes := m.given.(jobstep.TaskObserver)
	if !observes || m.feed.toldExit[task.Task] {
		return
	}
	if m.feed.toldExit == nil {
		m.feed.toldExit = map[int]bool{}
	}
	m.feed.toldExit[task.Task] = true
	observer.TaskExited(from.Exit(task))
}

func (m *member) tellRunning() {
	if observer, observes := m.given.(jobstep.RunObserver); observes && !m.feed.toldRunning {
		m.feed.toldRunning = true
		observer.Running()
	}
}

// hangUp first gives the attendant some time to hear everything. It reports false
// if that is stuck in a call.
func (m *member) hangUp(patience time.Duration) (isIdle bool) {
	f := &m.feed
	if f.client == nil {
		return true
	}
	hasEndedWithin := func(limit time.Duration) bool {
		select {
		case <-f.client.Done():
			return true
		case <-time.After(limit):
			return false
		}
	}
	hasEndedWithin(patience)
	if f.interrupt != nil {
		f.interrupt()
	}
	f.client.Close()
	return hasEndedWithin(min(m.timeout, 5*time.Second))
}

// Conclude makes up for what the keeper did not tell, so that each of the tasks exits
// once. If isDrained, the keeper has more to tell, and the attendants get time for that.
func (g *Group) Conclude(tasks []wire.TaskState, isDrained bool, from Source) {
	var all sync.WaitGroup
	defer all.Wait()
	for _, m := range g.members {
		all.Go(func() {
			var patience time.Duration
			if isDrained {
				patience = m.timeout
			}
			if isIdle := m.hangUp(patience); !isIdle {
				g.markIncomplete(m.name, errors.New("it is stuck in a call, and hears no more"))
				return
			}
			err := m.do(func(context.Context) error {
				for _, task := range tasks {
					m.guard(func() { m.tellOfExit(task, from) })
				}
				m.guard(m.tellRunning)
				return nil
			})
			if err != nil {
				g.markIncomplete(m.name, err)
			}
		})
	}
}
