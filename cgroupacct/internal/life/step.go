package life

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
)

// ErrClosed is the error of a step that its manager has left to the next one.
var ErrClosed = fmt.Errorf("the supervisor has let go of it: %w", fs.ErrClosed)

// Saved is what one manager passes to the next, and a stored format. The commands
// and their environments are not in it: only the keeper has those.
type Saved struct {
	ID         jobstep.StepID    `json:"id"`
	User       jobstep.User      `json:"user"`
	FirstTask  int               `json:"first_task"`
	Tasks      int               `json:"tasks"`
	TotalTasks int               `json:"total_tasks,omitempty"`
	Terminal   bool              `json:"terminal,omitempty"`
	Limits     cgroupacct.Limits `json:"limits,omitzero"`
	Time       time.Duration     `json:"time,omitempty"`
	Grace      time.Duration     `json:"grace,omitempty"`
	Note       []byte            `json:"note,omitempty"`
	Peers      Peers             `json:"peers,omitzero"`

	Boot      string     `json:"boot"` // the kernel's id for it
	Clock     proc.Clock `json:"clock,omitempty"`
	Cgroups   bool       `json:"cgroups"`
	CgroupDir wire.Text  `json:"cgroup_dir,omitempty"`
	Start     time.Time  `json:"start"`
	SavedAt   time.Time  `json:"saved_at"`

	Phase Phase `json:"phase,omitempty"`
	// Serial tells which of two copies is the newer.
	Serial uint64 `json:"serial,omitempty"`
	// NewLimits is a change that may be only partly in force.
	NewLimits *cgroupacct.Limits `json:"new_limits,omitempty"`

	Job Job `json:"job,omitzero"`

	// Attendants has each one that joined, and its state if it saves any.
	Attendants map[string][]byte `json:"attendants,omitempty"`
	// Incomplete lists what has been lost so far.
	Incomplete []string `json:"incomplete,omitempty"`
	// Accounting is the cgroupacct step's state.
	Accounting []byte `json:"accounting,omitempty"`

	// What the keeper last said, in case it dies while no manager is there.
	Keeper     proc.Process     `json:"keeper"`
	Step       wire.StepState   `json:"step"`
	TaskStates []wire.TaskState `json:"task_states,omitempty"`

	Record json.RawMessage `json:"record,omitempty"`
}

// WallTime returns the limit as it was last heard of.
func (s Saved) WallTime() time.Duration {
	if s.Step.StartedAt != 0 {
		return s.Step.Time
	}
	return s.Time
}

// Numbers returns those of the step's tasks on this node.
func (s Saved) Numbers() []int {
	numbers := make([]int, s.Tasks)
	for i := range numbers {
		numbers[i] = s.FirstTask + i
	}
	return numbers
}

// Step is all that a manager knows of a step. Begin with the exported fields.
type Step struct {
	Saved
	// Outlives is false without a state directory. Nothing is saved then.
	Outlives     bool
	SaveInterval time.Duration

	IsRecovered, HasRebooted bool
	disk                     Disk
	awaitsLaunch             bool

	course  course
	todo    []Action // never changed in place
	doing   Action
	effects []Effect

	isKeeperGone bool // or as good as gone
	tasks        map[int]wire.TaskState
	unaccounted  []wire.TaskState
	accounted    accountable

	changes   []Wish // that wait for their turn
	change    Wish   // whose turn it is
	changeErr error
	isPaused  bool // as the attendants were last told

	isAsleep, isSaveDue bool
	pause               time.Duration // before the last retry
	isClosing           bool

	wasNeverLaunched, wasSilent bool
	death                       Death
	oomKills                    uint64
	readAt                      time.Time

	startErr, endErr, interruption  error
	isAnnounced, isSettled, isLetGo bool
}

// accountable is what the accounting wants to know of the step as a whole.
type accountable struct {
	isLaunched bool
	outcome    proc.Outcome
}

func (s *Step) accountable() accountable {
	return accountable{s.Step.Launched || s.isKeeperGone, s.Step.Outcome}
}

// StartedTasks returns what the keeper has said of each task, in order.
func (s *Step) StartedTasks() []wire.TaskState {
	return slices.SortedFunc(maps.Values(s.tasks), func(a, b wire.TaskState) int { return a.Task - b.Task })
}

func (s *Step) hasEnded() bool {
	return s.Step.EndedAt != 0 || s.Record != nil || s.isKeeperGone
}

// isSuspended is false once the step has been killed, since on cgroup v1 it must
// be thawed to die.
func (s *Step) isSuspended() bool { return s.Step.SuspendedAt != 0 && !s.Step.Killed }

func (s *Step) heardOfTask(task wire.TaskState) {
	if s.tasks == nil {
		s.tasks = map[int]wire.TaskState{}
	}
	// A new connection begins again with each task's start.
	if task.Exit != nil || s.tasks[task.Task].Exit == nil {
		s.tasks[task.Task] = task
		s.unaccounted = append(s.unaccounted, task)
	}
}

func (s *Step) heardOfStep(step wire.StepState) {
	s.Step = step
	s.raiseAsHeard()
}

func (s *Step) raiseAsHeard() {
	switch {
	case s.Phase == Preparing:
	case s.Step.EndedAt != 0:
		s.raise(Draining)
	case s.Step.IsStopped():
		s.raise(Stopping)
	case s.Step.Launched:
		s.raise(Running)
	}
}

func (s *Step) raise(phase Phase) { s.Phase = max(s.Phase, phase) }

// learn keeps what an action has found out, whether or not it failed.
func (s *Step) learn(d Done) {
	s.Keeper = cmp.Or(d.Keeper, s.Keeper)
	s.death = cmp.Or(s.death, d.Death)
	s.oomKills = max(s.oomKills, d.OOMKills)
	s.readAt = d.At
	if d.KeeperGone {
		s.isKeeperGone = true
	}
	if d.CgroupDir != "" {
		s.CgroupDir = wire.Text(d.CgroupDir)
	}
	if d.Attendants != nil {
		s.Attendants = d.Attendants
	}
	if d.Accounting != nil {
		s.Accounting = d.Accounting
	}
	if d.Record != nil {
		s.Record = d.Record
	}
	if len(d.Incomplete) > 0 {
		s.Incomplete = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.Incomplete, d.Incomplete))))
	}
}

// begin turns an action into effects.
func (s *Step) begin(action Action) {
	effect := Effect{Action: action, Wish: s.change}
	switch action {
	case Save, Deposit, SaveRecord:
		s.beginSaving(action)
		return
	case Announce:
		s.announce()
		return
	case Answer:
		s.answer(s.change, s.changeErr)
		s.change = Wish{}
		return
	case LetGo:
		s.isLetGo = true
		s.emit(effect)
		s.announce()
		s.settle(s.endErr)
		return
	case Collect:
		if !s.IsJob() {
			return
		}
	case Attend:
		effect.Again = s.attendsAgain()
	case Launch:
		s.course = courseFollowing
	case Reclaim, Dismiss:
		effect.KeeperLives = !s.isKeeperGone
	case Account:
		effect.News, effect.Launched = s.unaccounted, s.accountable().isLaunched
		s.unaccounted, s.accounted = nil, s.accountable()
	case Pause, MatchPause:
		s.isPaused = action == Pause || s.isSuspended()
		effect.Suspend = s.isPaused
	case Summarize:
		effect.Verdict = s.verdict()
	}
	effect.State = s.Saved
	if action == Conclude || action == Summarize {
		effect.State.TaskStates = s.StartedTasks()
	}
	s.doing = action
	s.emit(effect)
}

func (s *Step) beginSaving(action Action) {
	if action == Save && s.isSaveDue {
		s.isSaveDue = false
		s.sleep(s.SaveInterval)
	}
	if !s.Outlives {
		s.succeeded(action, Done{})
		return
	}
	s.Serial++
	effect := Effect{Action: action, State: s.Saved, Durable: s.course != courseStarting}
	if action != Deposit {
		effect.State.TaskStates = s.StartedTasks()
	}
	if action == SaveRecord {
		effect.State.Phase = Recorded
	}
	s.doing = action
	s.emit(effect)
}

// announce lets Start or Recover return.
func (s *Step) announce() {
	if s.isAnnounced {
		return
	}
	err := s.startErr
	switch {
	case err != nil || s.IsRecovered:
	case s.interruption != nil && len(s.tasks) < s.Tasks:
		// A task that was between its fork and its exec may yet be reported.
		err = fmt.Errorf("the launch was cut short when %d of %d tasks were known to have started: %w", len(s.tasks), s.Tasks, s.interruption)
	case s.Step.Failure != nil:
		err = s.Step.Failure
	case !s.Step.Launched:
		err = wire.ErrGone
	}
	s.isAnnounced = true
	s.emit(Effect{Action: Announce, Err: err})
	if s.course == courseTakingOver {
		s.course = courseFollowing
	}
	if s.Outlives && !s.isLetGo {
		// The first save is soon, for the tasks' pids, but spares the shortest steps.
		s.sleep(min(s.SaveInterval, 100*time.Millisecond))
	}
}

func (s *Step) settle(err error) {
	if !s.isSettled {
		s.isSettled = true
		s.emit(Effect{Action: Settle, Err: err})
	}
}

func (s *Step) sleep(d time.Duration) {
	s.isAsleep = true
	s.emit(Effect{Action: Sleep, For: d})
}

func (s *Step) emit(effect Effect) { s.effects = append(s.effects, effect) }
