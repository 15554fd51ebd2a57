package life_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each scenario is run once without a fault, and then with each fault before and after
// each effect. The recovery from a fault is then struck again, at each of its own effects.

type scenario struct {
	programs       []program
	time           time.Duration
	wishes         []timedWish
	storeDownFor   time.Duration
	managerFreezes bool // as for a keeper of the first release
	killsOnBadExit bool
	// stepsStayFor makes it a job, whose programs are its steps. They are removed that long after its start.
	stepsStayFor time.Duration
	want         string
}

func (s *scenario) isJob() bool { return s.stepsStayFor > 0 }

var jobID = jobstep.MustStepID("7." + jobstep.WholeJob)

type timedWish struct {
	at int64
	life.Wish
}

func wishAt(seconds int64, request wire.Request) timedWish {
	return timedWish{origin + seconds*second, life.Wish{Request: request}}
}

var (
	quick    = program{runs: time.Second}
	slow     = program{runs: 6 * time.Second}
	stubborn = program{runs: time.Minute, ignoresTerm: true}
	cancel   = wire.Request{Op: wire.OpStop, Stop: &wire.Stop{State: "cancelled", Cause: "by the user"}, Signal: syscall.SIGTERM}
	suspend  = wire.Request{Op: wire.OpSuspend, On: true}
	resume   = wire.Request{Op: wire.OpSuspend}
)

var scenarios = map[string]*scenario{
	"success":   {programs: []program{quick, slow}, time: 8 * time.Second, want: "completed [0 0] after 6s"},
	"failure":   {programs: []program{quick, {runs: 2 * time.Second, status: 3}}, want: "failed [0 768] after 2s"},
	"wall time": {programs: []program{slow, stubborn}, time: 3 * time.Second, want: "timeout [15 9] after 5s"},
	"cancel":    {programs: []program{slow, stubborn}, wishes: []timedWish{wishAt(2, cancel)}, want: "cancelled [15 9] after 4s"},
	"suspend and resume": {
		programs: []program{slow}, time: 8 * time.Second, wishes: []timedWish{wishAt(1, suspend), wishAt(11, resume)},
		want: "completed [0] after 16s",
	},
	"suspend by the manager": {
		programs: []program{slow}, wishes: []timedWish{wishAt(1, suspend), wishAt(3, resume)}, managerFreezes: true,
		want: "completed [0] after 8s",
	},
	"cancel while suspended": {
		programs: []program{slow}, wishes: []timedWish{wishAt(1, suspend), wishAt(3, cancel)}, want: "cancelled [9] after 3s",
	},
	"change of limits": {
		programs: []program{slow}, wishes: []timedWish{{origin + second, life.Wish{Limits: &cgroupacct.Limits{Memory: 7}}}},
		want: "completed [0] after 6s",
	},
	"more time, and a warning": {
		programs: []program{slow}, time: 3 * time.Second, want: "completed [0] after 6s",
		wishes: []timedWish{wishAt(1, wire.Request{Op: wire.OpSetTime, Time: time.Hour}), wishAt(2, wire.Request{Op: wire.OpSignal, FirstOnly: true})},
	},
	"less time": {
		programs: []program{slow}, wishes: []timedWish{wishAt(2, wire.Request{Op: wire.OpSetTime, Time: time.Second})}, want: "timeout [15] after 2s",
	},
	"bad exit":     {programs: []program{stubborn, {runs: time.Second, status: 3}}, killsOnBadExit: true, want: "failed [9 768] after 3s"},
	"failed start": {programs: []program{slow, {isMissing: true}}, want: "failed [9] after 0s"},
	"job":          {programs: []program{slow}, time: 3 * time.Second, stepsStayFor: 5 * time.Second, want: "timeout [] after 3s"},
	"failed store": {programs: []program{quick}, storeDownFor: 3 * time.Second, want: "completed [0] after 1s"},
}

type faultKind string

const (
	killManager faultKind = "kill the manager"
	killKeeper  faultKind = "kill the keeper"
	killBoth    faultKind = "kill both"
	reboot      faultKind = "reboot"
	failEffect  faultKind = "fail the effect"
	closeIt     faultKind = "close the supervisor"
	interrupt   faultKind = "end the caller's context"
	loseState   faultKind = "kill the manager and delete the state"
	tearState   faultKind = "kill the manager and empty the state"
	readOnly    faultKind = "make the disk read-only"
	fillDisk    faultKind = "fill the disk"
)

// fault strikes at a point: 2n is before the nth effect of the run, and 2n+1 after it.
type fault struct {
	kind  faultKind
	point int
	gap   time.Duration // until the next manager comes, or the disk is mended
}

const (
	aLittle       = 1500 * time.Millisecond
	wholeWallTime = 20 * time.Second
)

// manager is one process's part in the step.
type manager struct {
	step        life.Step
	inbox       []life.Event
	alarm       int64
	isConnected bool
	toldStep    wire.StepState
	toldTasks   []wire.TaskState
	isAttended  bool
	record      string

	isInterrupted, isReady, hasWish, isGone, endFailed bool
}

// run is one simulation.
type run struct {
	node
	scenario *scenario
	faults   []fault
	points   int
	manager  *manager // nil while there is none
	returnAt int64    // of the next manager
	mendAt   int64    // of the disk
	wishes   []timedWish

	lostKeeper, lostState bool
	problems              []string
}

func simulate(s *scenario, wishes []timedWish, faults ...fault) *run {
	r := &run{scenario: s, faults: faults, wishes: wishes}
	r.node = node{now: origin, running: map[int]bool{}, starts: map[int]int{}, storeFailsUntil: origin + int64(s.storeDownFor)}
	saved := life.Saved{Tasks: len(s.programs), Time: s.time, Grace: grace, Boot: "0", Start: time.Unix(0, origin)}
	if s.isJob() {
		saved.Tasks, r.stepsStayUntil = 0, origin+int64(s.stepsStayFor)
	}
	r.begin(saved, life.Begun{})
	for r.manager != nil || r.hasDir {
		if r.now > origin+3600*second {
			r.problem("the step never ends")
			break
		}
		r.turn()
	}
	return r
}

func (r *run) problem(format string, args ...any) {
	r.problems = append(r.problems, fmt.Sprintf(format, args...))
}

func (r *run) begin(saved life.Saved, first life.Event) {
	if r.scenario.isJob() {
		saved.ID = jobID
	}
	r.manager = &manager{step: life.Step{Saved: saved, Outlives: true, SaveInterval: 4 * time.Second}, inbox: []life.Event{first}}
}

// turn gives the manager one event, or else lets time pass.
func (r *run) turn() {
	m := r.manager
	wishIsNext := m != nil && m.isReady && !m.hasWish && len(r.wishes) > 0
	switch {
	case r.mendAt != 0 && r.now >= r.mendAt:
		r.isReadOnly, r.isFull, r.mendAt = false, false, 0
	case m == nil && r.now >= r.returnAt:
		saved, disk := r.read()
		boot := fmt.Sprint(r.boot)
		saved.Boot = cmp.Or(saved.Boot, boot)
		r.begin(saved, life.Found{Disk: disk, HasRebooted: saved.Boot != boot})
	case m == nil:
		r.pass(soonest(r.returnAt, r.mendAt))
	case len(m.inbox) > 0:
		event := m.inbox[0]
		m.inbox = m.inbox[1:]
		r.handle(m, event)
	case m.alarm != 0 && r.now >= m.alarm:
		m.alarm, m.inbox = 0, append(m.inbox, life.Woke{})
	case wishIsNext && r.now >= r.wishes[0].at:
		wish := r.wishes[0].Wish
		wish.ID, m.hasWish = 1, true
		m.inbox = append(m.inbox, wish)
	default:
		next := soonest(r.keeperAlarm(), m.alarm, r.mendAt, r.now+3600*second)
		if wishIsNext {
			next = min(next, r.wishes[0].at)
		}
		r.pass(next)
		r.tell(m)
	}
}

// tell queues the keeper's news.
func (r *run) tell(m *manager) {
	switch k := r.keeper; {
	case !m.isConnected:
	case k == nil:
		m.isConnected, m.inbox = false, append(m.inbox, life.KeeperGone{})
	default:
		for i, task := range k.tasks {
			if r.scenario.isJob() {
				break // its keeper tells of no step
			}
			if i >= len(m.toldTasks) {
				m.inbox = append(m.inbox, life.TaskNews{Task: task.Task, Process: task.Process})
			}
			if task.Exit != nil && (i >= len(m.toldTasks) || m.toldTasks[i].Exit == nil) {
				m.inbox = append(m.inbox, life.TaskNews(task))
			}
		}
		if k.step != m.toldStep {
			m.inbox = append(m.inbox, life.StepNews(k.step))
		}
		m.toldStep, m.toldTasks = k.step, slices.Clone(k.tasks)
	}
}

func (r *run) handle(m *manager, event life.Event) {
	phase := m.step.Phase
	var effects []life.Effect
	m.step, effects = life.Next(m.step, event)
	if m.step.Phase < phase {
		r.problem("the phase fell from %d to %d", phase, m.step.Phase)
	}
	for _, effect := range effects {
		switch effect.Action {
		case life.Sleep:
			m.alarm = r.now + int64(effect.For)
		case life.Announce:
			m.isReady = effect.Err == nil
		case life.Answer:
			// A caller that gets an error asks again, as one does whose manager died.
			m.hasWish = false
			if effect.Err == nil || errors.Is(effect.Err, wire.ErrStopping) || (r.keeper == nil && errors.Is(effect.Err, wire.ErrGone)) {
				r.wishes = r.wishes[1:]
			}
		case life.Settle:
			if m.endFailed && effect.Err == nil {
				r.problem("nobody is told that End failed")
			}
		case life.LetGo:
			r.endManager(time.Second)
		default:
			r.perform(m, effect)
		}
		if m.isGone && effect.Action != life.LetGo && effect.Action != life.Announce {
			return
		}
	}
}

var errInjected = errors.New("injected")

func (r *run) perform(m *manager, effect life.Effect) {
	fails := r.strike(m)
	if m.isGone {
		return
	}
	canBeCutShort := slices.Contains([]life.Action{life.Contain, life.StartKeeper, life.Attend, life.Connect, life.Reclaim}, effect.Action)
	cannotFail := slices.Contains([]life.Action{life.Ask, life.Account, life.Read, life.Conclude, life.Summarize, life.Dismiss, life.Detach}, effect.Action)
	var result life.Event
	switch {
	case effect.Action == life.Ask:
		result = life.Answered{Wish: effect.Wish, Err: r.request(effect.Wish.Request)}
	case fails && effect.Action == life.End:
		r.do(r.scenario, m, effect)
		result, m.endFailed = life.Done{Err: errInjected}, m.isReady
	case (fails && !cannotFail) || (m.isInterrupted && canBeCutShort):
		result = life.Done{Err: errInjected}
	default:
		done := r.do(r.scenario, m, effect)
		done.At = time.Unix(0, r.now)
		result = done
	}
	r.noteWhatReachedTheStep(effect, result)
	r.tell(m)
	m.inbox = append(m.inbox, result)
	r.strike(m)
}

// noteWhatReachedTheStep keeps the wishes that a run without faults is to be given.
func (r *run) noteWhatReachedTheStep(effect life.Effect, result life.Event) {
	done, _ := result.(life.Done)
	isRequest := effect.Action == life.Ask || effect.Action == life.Freeze || effect.Action == life.Limit
	if isRequest && done.Err == nil {
		r.reached = append(r.reached, timedWish{r.now, effect.Wish})
	}
}

func (r *run) endManager(gap time.Duration) {
	r.manager.isGone = true
	r.manager, r.returnAt = nil, max(r.returnAt, r.now+int64(gap))
	r.managerLeft()
}

// strike passes a point, and reports whether the effect that follows is to fail.
func (r *run) strike(m *manager) (fails bool) {
	r.points++
	i := slices.IndexFunc(r.faults, func(f fault) bool { return f.point == r.points-1 })
	if i < 0 {
		return false
	}
	f := r.faults[i]
	switch f.kind {
	case killKeeper, killBoth:
		r.lostKeeper = r.lostKeeper || r.keeper != nil
		r.killKeeper()
		r.tell(m)
	case reboot:
		r.lostKeeper = true
		r.reboot()
	case loseState, tearState:
		r.lostState, r.state, r.isStateTorn = true, nil, f.kind == tearState && r.hasDir
	case readOnly, fillDisk:
		r.isReadOnly, r.isFull, r.mendAt = f.kind == readOnly, f.kind == fillDisk, r.now+int64(f.gap)+1
	case closeIt:
		m.isInterrupted, m.inbox = true, append(m.inbox, life.Closed{})
		r.returnAt = r.now + int64(f.gap)
	case interrupt:
		m.isInterrupted, m.inbox = true, append(m.inbox, life.Interrupted{Cause: errInjected})
	}
	if slices.Contains([]faultKind{killManager, killBoth, reboot, loseState, tearState}, f.kind) {
		r.endManager(f.gap)
	}
	return f.kind == failEffect
}

func (r *run) outcome() (o outcome) {
	_ = json.Unmarshal([]byte(r.stored[0]), &o) // the model wrote it
	return o
}

// check returns what is wrong after a run. undisturbed caches runs without faults.
func (r *run) check(undisturbed map[string]outcome) []string {
	for task, starts := range r.starts {
		if starts > 1 {
			r.problem("task %d started %d times", task, starts)
		}
	}
	if len(slices.Compact(slices.Clone(r.stored))) > 1 {
		r.problem("different records were stored: %s", r.stored)
	}
	if r.isFrozen || r.hasCgroups || r.keeper != nil || len(r.running) > 0 {
		r.problem("something is left: frozen %v, cgroups %v, keeper %v, tasks %v", r.isFrozen, r.hasCgroups, r.keeper != nil, r.running)
	}
	if r.storeSawProcess {
		r.problem("a process waited for the store")
	}
	// With neither the disk's state nor the keeper's copy, nothing is known of the step.
	lostBoth := r.lostState && (r.lostKeeper || !r.wasPlanned)
	if r.overtookSteps && !lostBoth {
		r.problem("the job was read, stored or removed before its steps")
	}
	if r.owesEnd && !lostBoth {
		r.problem("an Attend has had no End")
	}
	lostItsOnlyRecord := r.lostKeeper && slices.ContainsFunc(r.faults, func(f fault) bool { return f.kind == fillDisk })
	switch {
	case len(r.stored) == 0 && r.wasPlanned && !lostBoth && !lostItsOnlyRecord:
		r.problem("its tasks ran, and it has no record")
	case len(r.stored) == 0:
	case r.wasPlanned && r.outcome().Cause == wire.NeverPlanned:
		r.problem("its tasks ran, and its record says that none did")
	case !r.wasPlanned && r.outcome().State == "completed":
		r.problem("it ran nothing, and is completed")
	case r.wasPlanned && !r.lostKeeper:
		r.compare(undisturbed)
	}
	return r.problems
}

// compare is with a run without faults, in which the same wishes reach the step at the same times.
func (r *run) compare(undisturbed map[string]outcome) {
	key := ""
	for _, wish := range r.reached {
		key += fmt.Sprint(wish.at, wish.Request.Op, wish.Request.On, wish.Request.Time, wish.Request.Stop, wish.Limits != nil)
	}
	want, isKnown := undisturbed[key]
	if !isKnown {
		want = simulate(r.scenario, r.reached).outcome()
		undisturbed[key] = want
	}
	got := r.outcome()
	if r.lostState { // the samples since the launch went with it, and the record may say so
		got.Incomplete = slices.DeleteFunc(got.Incomplete, func(name string) bool { return name == "sampler" })
	}
	same := got.State == want.State && got.Cause == want.Cause && got.End == want.End && got.Time == want.Time &&
		slices.Equal(got.Statuses, want.Statuses) && slices.Equal(got.Incomplete, want.Incomplete)
	if !same {
		r.problem("the record is %+v, and without faults %+v", got, want)
	}
	if got.MemoryLimit != r.memoryLimit {
		r.problem("the record has a limit of %d, and the cgroups had %d", got.MemoryLimit, r.memoryLimit)
	}
}

// recoveryPoints reaches past the end of a takeover. From there on it is a run like any other.
const recoveryPoints = 16

func TestEveryCrashPoint(t *testing.T) {
	var firsts []fault
	for _, kind := range []faultKind{killManager, killBoth, reboot, closeIt, loseState, tearState, readOnly, fillDisk} {
		for _, gap := range []time.Duration{0, aLittle, wholeWallTime} {
			firsts = append(firsts, fault{kind: kind, gap: gap})
		}
	}
	firsts = append(firsts, fault{kind: killKeeper}, fault{kind: failEffect}, fault{kind: interrupt})

	for name, s := range scenarios {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			undisturbed, runs := map[string]outcome{}, 0
			try := func(faults ...fault) *run {
				runs++
				r := simulate(s, s.wishes, faults...)
				if problems := r.check(undisturbed); len(problems) > 0 {
					require.Empty(t, problems, "after %+v", faults)
				}
				return r
			}
			plain := try()
			o := plain.outcome()
			assert.Equal(t, s.want, fmt.Sprint(o.State, " ", o.Statuses, " after ", time.Duration(o.End-origin)))

			for _, first := range firsts {
				for first.point = range plain.points {
					points := try(first).points
					if first.kind != readOnly && first.kind != fillDisk { // those show only later
						points = min(points, first.point+recoveryPoints)
					}
					for _, kind := range secondFaults(first) {
						for point := first.point + 1; point < points; point++ {
							try(first, fault{kind, point, 0})
						}
					}
				}
			}
			t.Logf("%d points, %d runs", plain.points, runs)
		})
	}
}

// secondFaults returns those that strike what follows a first.
func secondFaults(first fault) []faultKind {
	switch {
	case raceDetector: // which finds nothing in one goroutine, and is ten times slower
		return nil
	case first.kind == killManager && first.gap == 0:
		return []faultKind{killManager, killKeeper, reboot, failEffect, interrupt, closeIt}
	case first.kind == readOnly && first.gap == wholeWallTime, first.kind == fillDisk && first.gap == wholeWallTime:
		return []faultKind{killManager, reboot}
	case first.kind == killManager, first.gap == 0 && first.kind != readOnly && first.kind != fillDisk:
		return []faultKind{killManager}
	}
	return nil
}
