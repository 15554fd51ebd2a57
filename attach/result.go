package attach

import (
	"errors"
	"fmt"
)

// Errors that [Result.Err] matches, besides the reasons why nodes were lost.
var (
	// ErrMissedOutput means that some output never reached the viewer.
	ErrMissedOutput = errors.New("output was missed")
	// ErrUnknownStatus means that nobody told how some task ended.
	ErrUnknownStatus = errors.New("exit status unknown")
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

// ExitCode returns the highest known [Status.ExitCode], or 0 if none is known.
// It is the step's true status only if Err is nil.
func (r Result) ExitCode() int {
	highest := 0
	for _, task := range r.Tasks {
		highest = max(highest, task.Status.ExitCode())
	}
	return highest
}

// Err returns nil if the viewer saw all output and every task's end, whatever
// the statuses were. Otherwise it has a line for each lost node, one for the
// missed output and one that names the tasks whose status is unknown.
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
