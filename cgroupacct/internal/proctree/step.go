package proctree

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
)

// Step is a set of tasks in a [Table].
type Step struct {
	table *Table
	token string // each task's is this, a dot and its number
	tasks map[int]*task
	peak  uint64

	outcome   proc.Outcome // zero unless a keeper has seen the last process go
	hasOthers bool         // processes that no keeper knows of
}

type task struct {
	step       *Step
	number     int
	token      string
	processes  map[int]*process // alive or zombies, by pid
	started    map[int]*process // given to Start, and without its rusage so far
	wasStarted bool
	retired    proc.Counters
	peak       uint64

	reaped proc.Counters // all that a keeper has reaped of it
	// goneUnclaimed may have the first process, until a keeper says which that was.
	goneUnclaimed map[proc.Process]*process
}

type process struct {
	task  *task
	pid   int
	start uint64 // with pid, identifies the process

	own, reaped    proc.Counters // as last seen in /proc: its own, and its reaped children's
	ofGoneChildren proc.Counters // the least that its departed children used, reaped or not
	final          proc.Counters // from rusage
	before         proc.Counters // what it had used when it was attached
	passedOn       proc.Counters // how much of its use has gone to its parent or task

	proportional Memory // as last read, under CountInProportion

	parent       *process // nil unless that is in the same task
	exited, gone bool

	managerPeak uint64 // just after it started the process, if it did
}

// used covers the process and those of its children that have gone. The kernel
// credits it only with the ones that it waited for.
func (p *process) used() proc.Counters {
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

// Expect returns the variables that make a process part of a task.
func (s *Step) Expect(number int) (env []string) {
	s.table.mu.Lock()
	defer s.table.mu.Unlock()
	tokens := s.task(number).token
	if outer := os.Getenv(trackVariable); outer != "" {
		tokens += "," + outer // this manager is itself somebody's task
	}
	return []string{trackVariable + "=" + tokens}
}

// Start starts cmd as part of a task. Give its state to Exited.
func (s *Step) Start(number int, cmd *exec.Cmd, oomScore int) error {
	if err := spawn.Start(cmd, spawn.Placement{OOMScore: oomScore, Env: s.Expect(number)}); err != nil {
		return err
	}
	err := s.follow(number, cmd.Process.Pid)
	if err != nil { // hidepid hides a set-user-id child
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return fmt.Errorf("the command cannot be followed in /proc: %w", err)
	}
	return nil
}

func (s *Step) follow(number, child int) error {
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	stat, err := t.stat(child)
	if err != nil {
		return err
	}
	owner := s.task(number)
	p := t.add(owner, stat)
	p.managerPeak, s.hasOthers = proc.OwnPeak(), true
	owner.started[child], owner.wasStarted = p, true
	return nil
}

// mayHaveMore reports whether a scan, which reads every process of the host, could
// find one of the step.
func (s *Step) mayHaveMore() bool {
	if s.outcome.NoneLeft && !s.hasOthers {
		return false
	}
	return len(s.tasks) > 0 || s.table.restored[s.token] == s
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
	t.finish(p, proc.RusageOf(rusage, p.managerPeak))
}

// finish replaces what was last seen of a started process with its rusage.
func (t *Table) finish(p *process, usage proc.Rusage) {
	delete(p.task.started, p.pid)
	if t.members[p.pid] == p {
		t.retire(p)
	}
	p.final = usage.Counters
	p.passOn()
	p.task.peak = max(p.task.peak, t.peakIn(usage))
}

// peakIn is 0 unless the table counts RSS, the only thing of which the kernel keeps a peak.
func (t *Table) peakIn(usage proc.Rusage) uint64 {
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
	for _, owner := range s.tasks {
		delete(t.tokens, owner.token)
		for _, p := range owner.processes {
			t.retire(p)
		}
	}
	clear(s.tasks)
}
