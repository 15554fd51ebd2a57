package proctree

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
)

// Step is a set of tasks in a [Table].
type Step struct {
	table *Table
	token string // each task's is this, a dot and its number
	tasks map[int]*task
	peak  uint64

	reaper    launch.Reaper // nil unless another process starts the tasks
	hasOthers bool          // processes that the reaper knows nothing of
}

type task struct {
	step       *Step
	number     int
	token      string
	processes  map[int]*process // alive or zombies, by pid
	started    map[int]*process // given to Start, and without its rusage so far
	wasStarted bool
	retired    launch.Counters
	peak       uint64
}

type process struct {
	task  *task
	pid   int
	start uint64 // with pid, identifies the process

	own, reaped    launch.Counters // as last seen in /proc: its own, and its reaped children's
	ofGoneChildren launch.Counters // the least that its departed children used, reaped or not
	final          launch.Counters // from rusage
	before         launch.Counters // what it had used when it was attached
	passedOn       launch.Counters // how much of its use has gone to its parent or task

	proportional Memory // as last read, under CountInProportion

	parent       *process // nil unless that is in the same task
	exited, gone bool

	managerPeak uint64 // just after it started the process, if it did
}

// used covers the process and those of its children that have gone. The kernel
// credits it only with the ones that it waited for.
func (p *process) used() launch.Counters {
	return p.own.Plus(p.reaped.AtLeast(p.ofGoneChildren)).AtLeast(p.final).Minus(p.before)
}

// passOn credits a parent or the task with what a process that has gone is newly known to have used.
func (p *process) passOn() {
	for ; p != nil && p.gone; p = p.parent {
		more := p.used().Minus(p.passedOn)
		p.passedOn = p.passedOn.Plus(more)
		if p.parent != nil {
			p.parent.ofGoneChildren = p.parent.ofGoneChildren.Plus(more)
		} else {
			p.task.retired = p.task.retired.Plus(more)
		}
	}
}

// NewStep returns a step without tasks.
func (t *Table) NewStep() *Step { return &Step{table: t, token: rand.Text(), tasks: map[int]*task{}} }

func (s *Step) task(number int) *task {
	if s.tasks[number] == nil {
		token := s.token + "." + strconv.Itoa(number)
		s.tasks[number] = &task{step: s, number: number, token: token, processes: map[int]*process{}, started: map[int]*process{}}
		s.table.tokens[token] = s.tasks[number]
	}
	return s.tasks[number]
}

var errCannotFollow = errors.New("the command cannot be followed in /proc")

// Start has a command started as part of a task. The process may also be one that
// an earlier manager started, and then all that it has used since birth counts.
// reaper is nil for the manager's own child, which is given to Exited.
func (s *Step) Start(number int, start launch.Starter, oomScore int, reaper launch.Reaper) (pid int, err error) {
	t := s.table
	t.mu.Lock()
	owner := s.task(number)
	t.mu.Unlock()

	tokens := owner.token
	if outer := os.Getenv(trackVariable); outer != "" {
		tokens += "," + outer // this manager is itself somebody's task
	}
	pid, err = start(launch.Placement{OOMScore: oomScore, Env: []string{trackVariable + "=" + tokens}})
	if err != nil {
		return 0, err
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if reaper != nil {
		s.reaper = reaper
	}
	if pid == launch.Ended {
		owner.awaitRusage()
		return pid, nil
	}
	stat, err := t.stat(pid)
	if err != nil { // hidepid hides a set-user-id child
		return 0, fmt.Errorf("%w: %w", errCannotFollow, err)
	}
	p := t.add(owner, stat)
	if reaper == nil {
		p.managerPeak, s.hasOthers = launch.OwnPeak(), true
	}
	owner.started[pid], owner.wasStarted = p, true
	return pid, nil
}

// awaitRusage is for a task whose first process has ended, perhaps unseen.
func (owner *task) awaitRusage() {
	if !owner.wasStarted {
		owner.started[launch.Ended], owner.wasStarted = &process{task: owner, pid: launch.Ended, gone: true}, true
	}
}

// mayHaveMore reports whether a scan, which reads every process of the host, could
// find one of the step.
func (s *Step) mayHaveMore() bool {
	if s.reaper != nil && !s.hasOthers {
		return !s.reaper.Outcome().NoneLeft
	}
	return len(s.tasks) > 0 || s.table.restored[s.token] == s
}

// Inherit takes over the processes of another step into task 0, and closes it.
func (s *Step) Inherit(other *Step) {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	first := s.task(0)
	for _, owner := range other.tasks {
		for pid, p := range owner.processes {
			p.task, first.processes[pid] = first, p
		}
		for token, holder := range t.tokens {
			if holder == owner {
				t.tokens[token] = first
			}
		}
	}
	clear(other.tasks)
}

// Attach makes a running process part of a task, with its present children.
func (s *Step) Attach(number, pid int) error {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	stat, err := t.stat(pid)
	if err == nil {
		err = syscall.Kill(pid, 0) // a step must be able to kill what it holds
	}
	if err != nil {
		return fmt.Errorf("pid %d: %w", pid, err)
	}
	s.hasOthers = true
	if p := t.members[pid]; p == nil || p.task != s.tasks[number] {
		p = t.add(s.task(number), stat)
		p.before = p.own.Plus(p.reaped)
	}
	return nil
}

// Exited takes the rusage of a child that the manager has waited for.
func (s *Step) Exited(number int, state *os.ProcessState) {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	owner := s.tasks[number]
	rusage, ok := state.SysUsage().(*syscall.Rusage)
	if !ok || owner == nil || owner.started[state.Pid()] == nil {
		return
	}
	p := owner.started[state.Pid()]
	t.finish(p, launch.RusageOf(rusage, p.managerPeak))
}

// finish replaces what was last seen of a started process with its rusage.
func (t *Table) finish(p *process, usage launch.Rusage) {
	delete(p.task.started, p.pid)
	if t.members[p.pid] == p {
		t.retire(p)
	}
	p.final = usage.Counters
	p.passOn()
	p.task.peak = max(p.task.peak, t.peakIn(usage))
}

// peakIn is 0 unless the table counts RSS, the only thing of which the kernel keeps a peak.
func (t *Table) peakIn(usage launch.Rusage) uint64 {
	if t.Sharing != CountForEach {
		return 0
	}
	return usage.Peak
}

// Signal signals every process once, and returns their pids.
func (s *Step) Signal(signal syscall.Signal) ([]int, error) {
	s.table.mu.Lock()
	defer s.table.mu.Unlock()
	return s.signal(signal)
}

// Kill sends SIGKILL to every process, and returns their pids. It first stops
// them until no new one appears, so that no child loses its parent unseen, and
// measures them, since no rusage will cover a child that dies with its parent.
func (s *Step) Kill() ([]int, error) {
	s.table.mu.Lock()
	defer s.table.mu.Unlock()
	var stopped []int
	for range 16 {
		pids, err := s.signal(syscall.SIGSTOP)
		if len(pids) == 0 {
			return nil, err
		}
		if slices.Equal(pids, stopped) {
			break
		}
		stopped = pids
	}
	s.measure()
	return s.signal(syscall.SIGKILL)
}

func (s *Step) signal(signal syscall.Signal) (pids []int, err error) {
	return s.signalTask(jobstep.WholeStep, signal)
}

// Close forgets the step's processes.
func (s *Step) Close() {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.restored, s.token)
	maps.DeleteFunc(t.tokens, func(_ string, holder *task) bool { return holder.step == s })
	for _, owner := range s.tasks {
		for _, p := range owner.processes {
			t.retire(p)
		}
	}
	clear(s.tasks)
}
