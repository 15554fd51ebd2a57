package attach

import (
	"errors"
	"fmt"
	"slices"
)

// Errors that [Result.Err] matches, besides the reasons why nodes were lost.
var (
	// ErrMissedOutput means that some output never reached the viewer.
	ErrMissedOutput = errors.New("output was missed")
	// ErrUnknownStatus means that nobody told how some task ended.
	ErrUnknownStatus = errors.New("exit status unknown")
	// ErrInputLost means that some input may never have reached the tasks.
	ErrInputLost = errors.New("input may have been lost")
)

// A Result says how a step ended, as far as the viewer could tell.
type Result struct {
	// Tasks is in the order of [Layout.Tasks].
	Tasks []TaskResult
	// Lost lists the nodes that died or were never reached.
	Lost []LostNode
	// Missed counts the bytes of output that were dropped while attached.
	Missed int64
	// MissedMore is set if there were also gaps of unknown size.
	MissedMore bool
	// InputLost is set if there was an event of that kind.
	InputLost bool
}

// A TaskResult says how one task ended.
type TaskResult struct {
	Task   Task
	Status Status
}

// A LostNode is a node from which nothing more will come.
type LostNode struct {
	Node int // index into Layout.Nodes
	Name string
	Err  error
}

// Status returns the highest [Status.ExitCode] of any task. It is 0 only if every
// task is known to have succeeded, and otherwise [Unknown] if none is known to
// have failed.
func (r Result) Status() int {
	highest := 0
	for _, task := range r.Tasks {
		highest = max(highest, task.Status.ExitCode())
	}
	isUnknown := func(task TaskResult) bool { return !task.Status.Known }
	// A node that was never reached may have tasks that are not listed.
	isIncomplete := len(r.Tasks) == 0 || slices.ContainsFunc(r.Tasks, isUnknown) || r.hasUnlistedNode()
	if highest == 0 && isIncomplete {
		return Unknown
	}
	return highest
}

func (r Result) hasUnlistedNode() bool {
	listed := map[int]bool{}
	for _, task := range r.Tasks {
		listed[task.Task.Node] = true
	}
	return slices.ContainsFunc(r.Lost, func(node LostNode) bool { return !listed[node.Node] })
}

// ExitCode is [Result.Status] as a process can exit with it: 1 stands for [Unknown].
func (r Result) ExitCode() int {
	if status := r.Status(); status != Unknown {
		return status
	}
	return 1
}

// Err returns nil if the viewer saw all output and every task's end, whatever
// the statuses were. Otherwise it has a line for each lost node, one each for
// missed output and lost input, and one that names the tasks whose status is unknown.
func (r Result) Err() error {
	var errs []error
	for _, node := range r.Lost {
		errs = append(errs, fmt.Errorf("attach: lost node %s: %w", node.Name, node.Err))
	}
	switch {
	case r.MissedMore && r.Missed > 0:
		errs = append(errs, fmt.Errorf("attach: %w: more than %d bytes in all", ErrMissedOutput, r.Missed))
	case r.MissedMore:
		errs = append(errs, fmt.Errorf("attach: %w: the amount is unknown", ErrMissedOutput))
	case r.Missed > 0:
		errs = append(errs, fmt.Errorf("attach: %w: %d bytes in all", ErrMissedOutput, r.Missed))
	}
	if r.InputLost {
		errs = append(errs, fmt.Errorf("attach: %w", ErrInputLost))
	}
	var unknown []int
	for _, task := range r.Tasks {
		if !task.Status.Known {
			unknown = append(unknown, task.Task.ID)
		}
	}
	switch {
	case len(unknown) == 1:
		errs = append(errs, fmt.Errorf("attach: %w for task %d", ErrUnknownStatus, unknown[0]))
	case len(unknown) > 1:
		errs = append(errs, fmt.Errorf("attach: %w for tasks %s", ErrUnknownStatus, TaskIDs(unknown...)))
	}
	return errors.Join(errs...)
}

// A tally builds a Result from events.
type tally struct {
	Result
	layout Layout
	index  map[Task]int // into Tasks
	exited []bool
	lost   []bool
}

func newTally(layout Layout) *tally {
	tasks := layout.Tasks()
	t := &tally{
		Result: Result{Tasks: make([]TaskResult, len(tasks))},
		layout: layout,
		index:  make(map[Task]int, len(tasks)),
		exited: make([]bool, len(tasks)),
		lost:   make([]bool, len(layout.Nodes)),
	}
	for i, task := range tasks {
		t.Tasks[i].Task = task
		t.index[task] = i
	}
	return t
}

// add counts an event, and reports whether it is news to the viewer.
func (t *tally) add(e *Event) bool {
	switch e.Kind {
	case Gap:
		switch {
		case e.BeforeAttach:
		case e.Missed == Unknown:
			t.MissedMore = true
		default:
			t.Missed += e.Missed
		}
	case InputLost:
		t.InputLost = true
	case TaskExit:
		i, ok := t.index[e.Task]
		if !ok || t.exited[i] {
			return false
		}
		t.exited[i], t.Tasks[i].Status = true, e.Status
	case NodeLost:
		node := e.Task.Node
		if t.lost[node] {
			return false
		}
		if e.Err == nil {
			e.Err = ErrUnreachable
		}
		t.lost[node] = true
		t.Lost = append(t.Lost, LostNode{node, t.layout.Nodes[node].Name, e.Err})
	}
	return true
}
