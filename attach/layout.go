package attach

import "slices"

// A Task names one task of a step. The id alone is not enough, because ids
// start again at 0 in each component of a heterogeneous step.
type Task struct {
	Node int // index into Layout.Nodes
	ID   int // the id that labels and filters use
}

// A Layout says which tasks run where.
type Layout struct {
	// Nodes is in the manager's order, which need not be sorted.
	Nodes []Node `json:"nodes"`
	// Hostlist names the nodes in short, such as "n[1-3]".
	Hostlist string `json:"hostlist"`
}

// A Node is one host of a step.
type Node struct {
	Name string `json:"name"`
	// TaskIDs is empty if only the node could have told, and was not reached.
	TaskIDs []int `json:"tasks"`
}

// A Process is one row of the process table.
type Process struct {
	Task       Task
	Host       string
	PID        int
	Executable string
}

// Tasks lists every task, ordered by id and then by node.
func (l Layout) Tasks() []Task {
	var tasks []Task
	for i, node := range l.Nodes {
		for _, id := range node.TaskIDs {
			tasks = append(tasks, Task{Node: i, ID: id})
		}
	}
	slices.SortFunc(tasks, compareTasks)
	return tasks
}

func compareTasks(a, b Task) int {
	if a.ID != b.ID {
		return a.ID - b.ID
	}
	return a.Node - b.Node
}
