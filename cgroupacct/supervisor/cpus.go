package supervisor

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
)

// CPUDeal asks for CPUs to be dealt out to tasks.
type CPUDeal struct {
	// CPUs are the step's, as the kernel numbers them.
	CPUs           []int
	Tasks, PerTask int
	// FS is a tree that holds sys/devices/system/cpu; nil means the host's.
	FS fs.FS
}

// DealCPUs returns PerTask CPUs for each task, for its [Task.CPUs]. No two tasks
// share a CPU. As far as there is room, they share no core either, and each has all
// its CPUs in one memory node.
func DealCPUs(deal CPUDeal) ([][]int, error) {
	cpus := slices.Compact(slices.Sorted(slices.Values(deal.CPUs)))
	if deal.Tasks < 1 || deal.PerTask < 1 || deal.Tasks > len(cpus)/deal.PerTask {
		return nil, fmt.Errorf("supervisor: %d tasks cannot have %d of the step's %d CPUs each", deal.Tasks, deal.PerTask, len(cpus))
	}
	if deal.FS == nil {
		deal.FS = os.DirFS("/")
	}
	nodes, err := readCores(deal.FS, cpus)
	if err != nil {
		return nil, fmt.Errorf("supervisor: deal CPUs: %w", err)
	}
	if dealt, fits := deal.from(slices.Clone(nodes)); fits {
		return dealt, nil
	}
	// Each thread now stands for a core, and those of one core still follow each other.
	for i, cores := range nodes {
		nodes[i] = slices.Collect(slices.Chunk(slices.Concat(cores...), 1))
	}
	dealt, _ := deal.from(nodes)
	return dealt, nil
}

// cores are those of one memory node, each with its CPUs.
type cores [][]int

// readCores groups CPUs by memory node and by core, in the order of their lowest numbers.
func readCores(tree fs.FS, cpus []int) (nodes []cores, err error) {
	nodeIndex, coreIndex := map[string]int{}, map[string]int{}
	for _, cpu := range cpus {
		dir := fmt.Sprint("sys/devices/system/cpu/cpu", cpu)
		siblings, err := fs.ReadFile(tree, dir+"/topology/thread_siblings_list")
		if err != nil {
			return nil, fmt.Errorf("CPU %d is absent or offline: %w", cpu, err)
		}
		links, _ := fs.Glob(tree, dir+"/node[0-9]*") // a kernel without NUMA has none
		node, core := path.Base(strings.Join(links, "")), string(siblings)
		if _, known := nodeIndex[node]; !known {
			nodeIndex[node], nodes = len(nodes), append(nodes, nil)
		}
		n := nodeIndex[node]
		if _, known := coreIndex[node+core]; !known {
			coreIndex[node+core], nodes[n] = len(nodes[n]), append(nodes[n], nil)
		}
		c := coreIndex[node+core]
		nodes[n][c] = append(nodes[n][c], cpu)
	}
	return nodes, nil
}

// from gives each task whole cores, and takes them out of nodes.
func (d CPUDeal) from(nodes []cores) (dealt [][]int, fits bool) {
	for range d.Tasks {
		// If no node has enough left, the task gets the remains of several.
		first := max(slices.IndexFunc(nodes, func(c cores) bool { return len(slices.Concat(c...)) >= d.PerTask }), 0)
		var own []int
		for n := first; n < len(nodes); n++ {
			for len(own) < d.PerTask && len(nodes[n]) > 0 {
				own, nodes[n] = append(own, nodes[n][0]...), nodes[n][1:]
			}
		}
		if len(own) < d.PerTask {
			return nil, false
		}
		dealt = append(dealt, slices.Sorted(slices.Values(own[:d.PerTask])))
	}
	return dealt, true
}
