package pmi

import (
	"fmt"
	"strings"
)

// Layout says where a job's ranks are. Its JSON form passes between releases.
type Layout struct {
	// Name is the job's, and the same on every node.
	Name string `json:"name"`
	// Nodes are in the order of their ranks, and Node is the index of this one.
	Nodes []Node `json:"nodes"`
	Node  int    `json:"node,omitempty"`
}

// Node has the ranks that follow those of the node before it.
type Node struct {
	Host  string `json:"host"`
	Ranks int    `json:"ranks"`
}

// First returns the first rank of a node.
func (l Layout) First(node int) (rank int) {
	for _, earlier := range l.Nodes[:node] {
		rank += earlier.Ranks
	}
	return rank
}

// Size returns the number of ranks on all nodes.
func (l Layout) Size() int { return l.First(len(l.Nodes)) }

// mapping returns the value of PMI_process_mapping. Each block has the first of some
// nodes, their number, and the ranks on each of them.
func (l Layout) mapping() string {
	var text strings.Builder
	text.WriteString("(vector")
	for first, end := 0, 0; first < len(l.Nodes); first = end {
		for end < len(l.Nodes) && l.Nodes[end].Ranks == l.Nodes[first].Ranks {
			end++
		}
		fmt.Fprintf(&text, ",(%d,%d,%d)", first, end-first, l.Nodes[first].Ranks)
	}
	return text.String() + ")"
}
