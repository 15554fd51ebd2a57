package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
)

// attendantPatience is how long an attendant may take over each call at a step's end.
const attendantPatience = 30 * time.Second

// attendance is one attendant's part in one step.
//
// Each has a connection of its own to the keeper, on which it hears of the tasks,
// so that one which is slow holds up no other.
type attendance struct {
	step        *Step
	name, key   string // key tells apart attendants of one name
	given       jobstep.Attendance
	isDismissed bool // for the step's goroutine alone

	listening     context.Context // bounds its Output
	stopListening context.CancelFunc
	// The connection's goroutine has these until it ends.
	toldRunning bool
	toldExit    map[int]bool

	control   sync.Mutex // guards the rest
	feed      *keeper.Client
	paces     bool
	suspended bool
}

// attendFirst is for a step in which no task has started. Any failure is fatal.
func (s *Step) attendFirst(ctx context.Context, own []jobstep.Attendant) error {
	if err := s.attend(ctx, own, false); err != nil {
		return err
	}
	s.mu.Lock()
	s.saved.Attended = true
	s.mu.Unlock()
	if err := s.save(false); err != nil {
		return err
	}
	return s.openFeeds(ctx)
}

// attendAgain is for a step that is taken over, which no attendant may harm.
func (s *Step) attendAgain(ctx context.Context, own []jobstep.Attendant) {
	_ = s.attend(ctx, own, true)
	if !s.hasEnded() {
		s.warn(s.matchFreezer())
	}
	s.warn(s.openFeeds(ctx))
}

func (s *Step) attend(ctx context.Context, own []jobstep.Attendant, recovered bool) error {
	step := jobstep.AttendedStep{
		ID: s.ID(), User: s.saved.User, Host: s.sup.cfg.Host, Terminal: s.saved.Terminal,
		Start: s.saved.Start, Accounting: s.sup.cfg.Node, Recovered: recovered,
	}
	if s.cgroup != nil {
		step.CgroupDir, _ = s.cgroup.Dir()
	}
	offered := map[string]bool{}
	for _, attendant := range slices.Concat(s.sup.cfg.With, own) {
		if attendant == nil {
			continue
		}
		a := &attendance{step: s, name: attendant.Name(), key: attendant.Name(), toldExit: map[int]bool{}}
		for n := 2; offered[a.key]; n++ {
			a.key = fmt.Sprintf("%s#%d", a.name, n)
		}
		offered[a.key] = true
		step.Tasks, step.Control, step.State = s.taskNumbers(), stepControl{s, a}, s.saved.Attendants[a.key]

		var err error
		a.given, err = attendant.Attend(ctx, step)
		switch {
		case err != nil && !recovered:
			return fmt.Errorf("%s: %w", a.name, err)
		case err != nil:
			s.markIncomplete(a.name, err)
		case a.given != nil:
			a.listening, a.stopListening = context.WithCancel(s.managed)
			s.attendances = append(s.attendances, a)
		}
	}
	for key := range s.saved.Attendants {
		if !offered[key] {
			s.markIncomplete(key, errors.New("it attended the step, and this manager lacks it; see Config.WithRecovered"))
		}
	}
	return nil
}

// attendantStates names every attendant, with or without a state. Once the record
// is made they are asked no more, since Summarize may have been their last word.
func (s *Step) attendantStates(isFinal bool) map[string][]byte {
	states := map[string][]byte{}
	for _, a := range s.attendances {
		saver, saves := a.given.(jobstep.StateSaver)
		if !saves {
			states[a.key] = nil
			continue
		}
		if isFinal {
			continue
		}
		state, err := saver.State()
		if err != nil {
			s.warn(fmt.Errorf("save the state of %s: %w", a.name, err))
			continue
		}
		states[a.key] = state
	}
	return states
}

func (a *attendance) observesOutput() bool {
	_, observes := a.given.(jobstep.OutputObserver)
	return observes
}

func (s *Step) openFeeds(ctx context.Context) error {
	var errs []error
	for _, a := range s.attendances {
		_, observesTasks := a.given.(jobstep.TaskObserver)
		_, observesRun := a.given.(jobstep.RunObserver)
		listens := observesTasks || observesRun || a.observesOutput()
		if listens && !s.isKeeperGone() {
			errs = append(errs, a.openFeed(ctx))
		}
	}
	return errors.Join(errs...)
}

func (a *attendance) openFeed(ctx context.Context) error {
	conn, err := a.step.dialKeeper()
	if err != nil {
		return fmt.Errorf("%s: %w", a.name, err)
	}
	follower := keeper.Follower{Task: a.tellOfTask, Step: func(step keeper.StepState) {
		if step.Launched {
			a.tellRunning()
		}
		if step.Drained {
			_ = conn.Close() // it has heard everything
		}
	}}
	if observer, ok := a.given.(jobstep.OutputObserver); ok {
		follower.Output = func(c keeper.Chunk) {
			observer.Output(a.listening, c.Task, jobstep.OutputStream(c.Stream), c.Offset, c.Data)
		}
	}
	a.control.Lock()
	defer a.control.Unlock()
	a.feed = keeper.NewClient(conn, follower)
	return a.feed.Follow(ctx, a.paces)
}

func (a *attendance) tellOfTask(task keeper.TaskState) {
	observer, observes := a.given.(jobstep.TaskObserver)
	switch {
	case !observes:
	case task.Exit == nil:
		observer.TaskStarted(jobstep.TaskStart{Task: task.Task, PID: task.Process.Pid, Program: string(task.Program)})
	default:
		a.toldExit[task.Task] = true
		observer.TaskExited(a.step.exitOf(task.Task, task.Exit))
	}
}

func (a *attendance) tellRunning() {
	if observer, observes := a.given.(jobstep.RunObserver); observes && !a.toldRunning {
		a.toldRunning = true
		observer.Running()
	}
}

func (s *Step) exitOf(task int, exit *keeper.Exit) jobstep.TaskExit {
	if exit == nil || exit.Unknown != "" {
		return jobstep.TaskExit{Task: task}
	}
	var usage jobstep.Usage
	if exit.Status != 0 && s.cgroup != nil {
		_ = s.cgroup.Sample(task, &usage) // the last reading reports any failure
	}
	kills, _ := usage.Get(cgroupacct.OOMKills)
	return jobstep.TaskExit{Task: task, Known: true, Status: exit.Status, OutOfMemory: kills > 0}
}

// closeFeed waits until the attendant has heard everything, or ctx ends. It
// reports false if the attendant is stuck in a call.
func (a *attendance) closeFeed(ctx context.Context) (isIdle bool) {
	defer a.stopListening()
	if a.feed == nil {
		return true
	}
	select {
	case <-a.feed.Done():
		return true
	case <-ctx.Done():
	}
	a.stopListening()
	a.feed.Close()
	select {
	case <-a.feed.Done():
		return true
	case <-time.After(keeperPatience):
		a.step.warn(fmt.Errorf("%s is stuck in a call, and hears no more", a.name))
		return false
	}
}

// tellOfEnd makes up for what the keeper did not tell, so that every task exits once.
func (a *attendance) tellOfEnd(ctx context.Context) {
	if isIdle := a.closeFeed(ctx); !isIdle {
		return
	}
	exits := map[int]*keeper.Exit{}
	for _, task := range a.step.startedTasks() {
		exits[task.Task] = task.Exit
	}
	if observer, observes := a.given.(jobstep.TaskObserver); observes {
		for _, task := range a.step.taskNumbers() {
			if !a.toldExit[task] {
				observer.TaskExited(a.step.exitOf(task, exits[task]))
			}
		}
	}
	a.tellRunning()
}

func (a *attendance) setSuspended(on bool) {
	a.control.Lock()
	changed := a.suspended != on
	a.suspended = on
	a.control.Unlock()
	observer, observes := a.given.(jobstep.SuspendObserver)
	switch {
	case !observes || !changed:
	case on:
		observer.Suspended()
	default:
		observer.Resumed()
	}
}

// stepControl is one attendant's [jobstep.StepControl].
type stepControl struct {
	*Step
	of *attendance
}

func (c stepControl) Stop(state jobstep.StepState, cause string) {
	if state == "" || state == jobstep.StepCompleted {
		state = jobstep.StepCancelled
	}
	<-c.stop(state, cause, syscall.SIGTERM)
}

func (c stepControl) PaceOutput(wait bool) {
	a := c.of
	a.control.Lock()
	defer a.control.Unlock()
	if a.feed != nil && a.paces != wait {
		_ = a.feed.Pace(wait) // a connection that has ended holds up no task
	}
	a.paces = wait
}

// dismiss calls End, or Detach if the step is left to another manager, in the
// reverse of the order of joining.
func (s *Step) dismiss(detach bool) {
	ended, end := context.WithCancel(context.Background())
	end()
	for _, a := range slices.Backward(s.attendances) {
		if a.isDismissed {
			continue
		}
		a.isDismissed = true
		a.closeFeed(ended)
		if !detach {
			ctx, cancel := context.WithTimeout(context.Background(), attendantPatience)
			if err := a.given.End(ctx); err != nil {
				s.warn(fmt.Errorf("%s: %w", a.name, err))
			}
			cancel()
		} else if detacher, ok := a.given.(jobstep.Detacher); ok {
			detacher.Detach()
		}
	}
}
