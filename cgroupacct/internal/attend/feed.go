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
	"github.com/jobstep/jobstep/internal/syncx"
)

// paceLease is how long tasks go on waiting for an attendant whose manager has fallen silent.
const paceLease = 20 * time.Second

// feed is an attendant's own connection to the keeper, on which it hears of the
// tasks. So one that is slow holds up no other.
//
// The keeper begins each connection with all that has happened. So to turn output off, or
// on again from the oldest that is kept, the feed's goroutine makes a new connection.
type feed struct {
	interrupt context.CancelFunc // ends the connection, and the context of Output
	ended     chan struct{}      // nil unless it listens; closed when no call is to come

	// One connection's goroutine has these at a time.
	hasFailed   bool
	toldRunning bool
	toldStart   map[int]bool
	toldExit    map[int]bool

	busySince atomic.Pointer[time.Time] // nil between calls
	isStale   atomic.Bool               // the connection is to be replaced; set under mu

	mu           sync.Mutex // guards the rest
	client       *wire.Client
	isMuted      bool
	hasHeardPast bool          // on the present connection
	caughtUp     chan struct{} // nil unless somebody waits for hasHeardPast
	hasEnded     bool
	paces        bool
	isOverdue    bool // so that no task waits for it again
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
	isChange := f.paces != wait
	f.paces = wait
	if f.client != nil && isChange {
		_ = f.client.Pace(f.pace()) // a connection that has ended holds up no task
	}
}

// pace needs mu.
func (f *feed) pace() time.Duration {
	if f.paces {
		return paceLease
	}
	return 0
}

// WantOutput implements [jobstep.OutputSwitch].
func (f *feed) WantOutput(wanted bool) (caughtUp <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.isMuted == wanted && f.client != nil {
		f.isStale.Store(true)
		f.client.Close()
	}
	f.isMuted = !wanted
	if f.caughtUp == nil {
		f.caughtUp = make(chan struct{})
	}
	caughtUp = f.caughtUp
	if f.hasEnded || (f.hasHeardPast && !f.isStale.Load()) {
		f.noteCaughtUp()
	}
	return caughtUp
}

// noteCaughtUp needs mu.
func (f *feed) noteCaughtUp() {
	if f.caughtUp != nil {
		close(f.caughtUp)
		f.caughtUp = nil
	}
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

func (m *member) listen(ctx context.Context, from Source) error {
	f := &m.feed
	listening, interrupt := context.WithCancel(context.Background())
	f.interrupt, f.ended = interrupt, make(chan struct{})
	f.toldStart = map[int]bool{}
	err := m.connect(ctx, listening, from)
	go m.keepListening(listening, from)
	return err
}

// connect returns once the keeper has answered. ctx bounds that, and listening all that follows.
func (m *member) connect(ctx, listening context.Context, from Source) error {
	f := &m.feed
	follower := wire.Follower{
		Task: func(task wire.TaskState) { m.guard(func() { m.tellOfTask(task, from) }) },
		Step: m.heardOfStep,
	}
	f.mu.Lock()
	follower.Muted = f.isMuted
	if observer, ok := m.given.(jobstep.OutputObserver); ok && !f.isMuted {
		follower.Output = func(c wire.Chunk) {
			if !f.isStale.Load() {
				m.guard(func() { observer.Output(listening, c.Task, jobstep.OutputStream(c.Stream), c.Offset, c.Data) })
			}
		}
	}
	client, err := wire.Dial(from.Dial, follower)
	if err == nil {
		f.client, f.hasHeardPast = client, false
		f.isStale.Store(false)
	}
	pace := f.pace()
	f.mu.Unlock()
	if err == nil {
		_, err = client.Follow(ctx, pace)
	}
	return err
}

func (m *member) heardOfStep(step wire.StepState) {
	if step.Launched {
		m.guard(m.tellRunning)
	}
	f := &m.feed
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hasHeardPast = true
	if !f.isStale.Load() {
		f.noteCaughtUp()
	}
	if step.Drained {
		f.client.Close() // it has heard everything
	}
}

// keepListening is the feed's goroutine, and the only one to change its client.
func (m *member) keepListening(listening context.Context, from Source) {
	f := &m.feed
	defer close(f.ended)
	pause := syncx.Backoff{First: 10 * time.Millisecond, Max: time.Second}
	for {
		if f.client != nil {
			m.awaitEnd(listening, f.client)
		}
		f.mu.Lock()
		f.hasEnded = !f.isStale.Load() || listening.Err() != nil
		hasEnded := f.hasEnded
		if hasEnded {
			f.noteCaughtUp()
		}
		f.mu.Unlock()
		if hasEnded {
			return
		}
		// The manager may be short of descriptors. If the keeper has gone, the step ends.
		if err := m.connect(listening, listening, from); err != nil {
			_ = pause.Wait(listening)
		}
	}
}

func (m *member) awaitEnd(listening context.Context, client *wire.Client) {
	defer context.AfterFunc(listening, client.Close)()
	var ticks <-chan time.Time
	if m.observesOutput() {
		ticks = time.Tick(max(min(m.timeout, paceLease)/4, time.Millisecond))
	}
	for {
		select {
		case <-client.Done():
			return
		case <-ticks:
			m.renewPace(client)
		}
	}
}

// renewPace is also the deadline of the calls that tasks wait for.
func (m *member) renewPace(client *wire.Client) {
	f := &m.feed
	since := f.busySince.Load()
	f.mu.Lock()
	isOverdue := f.paces && since != nil && time.Since(*since) > m.timeout
	f.isOverdue = f.isOverdue || isOverdue
	pace := f.pace()
	f.mu.Unlock()
	switch {
	case isOverdue:
		m.group.markIncomplete(m.name, fmt.Errorf("no answer within %s, so the tasks wait for it no more", m.timeout))
		f.PaceOutput(false)
	case pace > 0:
		_ = client.Pace(pace) // outside the lock, since a keeper that is stopped takes only so many
	}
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
	if m.feed.toldStart[task.Task] {
		return
	}
	m.feed.toldStart[task.Task] = true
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
	if f.ended == nil {
		return true
	}
	hasEndedWithin := func(limit time.Duration) bool {
		select {
		case <-f.ended:
			return true
		case <-time.After(limit):
			return false
		}
	}
	hasEndedWithin(patience)
	f.interrupt()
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
