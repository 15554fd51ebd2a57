package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
	"github.com/jobstep/jobstep/internal/errkind"
)

// MPI makes a step's tasks one MPI job, in which each has the rank of its number.
type MPI struct {
	Protocol MPIProtocol
	// Nodes are all the step's, at most 65,536, in the order of their tasks and the same
	// on each. [Spec.FirstTask] says which is this one. Empty means this node alone,
	// and more than one take a [Config.Exchange].
	Nodes []MPINode
}

// MPINode is one node's part of a step.
type MPINode struct {
	// Host is its own name, of up to 255 letters, digits, dots, dashes and underscores.
	Host  string
	Tasks int
}

// MPIProtocol is how the ranks find each other. It depends on the program's MPI library.
type MPIProtocol string

// The protocols.
const (
	NoMPI MPIProtocol = ""
	PMI   MPIProtocol = "pmi"  // PMI-1, for MPICH
	PMIx  MPIProtocol = "pmix" // for Open MPI; see [Config.PMIx]
)

// ParseMPIProtocol reads none, pmi, pmix, or a site's MpiDefault: pmi2 means [PMI],
// since the libraries that Slurm serves so speak that too, and pmix_v4 means [PMIx].
func ParseMPIProtocol(name string) (MPIProtocol, error) {
	switch short := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(name)), "mpi/"); {
	case short == "" || short == "none":
		return NoMPI, nil
	case short == "pmi" || short == "pmi2":
		return PMI, nil
	case short == "pmix" || strings.HasPrefix(short, "pmix_v"):
		return PMIx, nil
	}
	return NoMPI, fmt.Errorf("%.40q is no MPI protocol; want none, pmi or pmix", name)
}

// FindPMIx returns the step-pmix that a [Config.PMIx] means. Its error says how to
// build one, and matches [errors.ErrUnsupported].
func FindPMIx(path string) (string, error) {
	if own, err := os.Executable(); err == nil && path == "" {
		if beside, err := exec.LookPath(filepath.Join(filepath.Dir(own), "step-pmix")); err == nil {
			return beside, nil
		}
	}
	found, err := exec.LookPath(cmp.Or(path, "step-pmix"))
	if err != nil {
		return "", errkind.New(fmt.Sprintf("PMIx takes step-pmix (%v); %s", err, pmi.HowToBuildPMIx), errors.ErrUnsupported)
	}
	return filepath.Abs(found)
}

const (
	maxMPINodes = 65536
	maxHostSize = 255
)

// checkMPI takes a Spec with its defaults, and gives it the TotalTasks of its layout.
func (s *Spec) checkMPI() error {
	switch protocol := s.MPI.Protocol; {
	case protocol == NoMPI:
		return nil
	case protocol != PMI && protocol != PMIx:
		return fmt.Errorf("%.40q is no MPI protocol; see supervisor.ParseMPIProtocol", protocol)
	case len(s.MPI.Nodes) > maxMPINodes:
		return fmt.Errorf("MPI.Nodes has %d; the limit is %d", len(s.MPI.Nodes), maxMPINodes)
	case len(s.MPI.Nodes) == 0 && (s.FirstTask > 0 || s.TotalTasks > s.Tasks):
		return errors.New("an MPI job with tasks on other nodes needs MPI.Nodes")
	case len(s.MPI.Nodes) == 0:
		return nil
	}
	total, isListed, hosts := 0, false, map[string]bool{}
	for _, node := range s.MPI.Nodes {
		switch {
		case !isHostName(node.Host):
			return fmt.Errorf("MPI.Nodes: %.40q is no host name", node.Host)
		case hosts[node.Host]:
			return fmt.Errorf("MPI.Nodes has %s twice", node.Host)
		case node.Tasks < 1 || node.Tasks > maxTasks || node.Tasks > math.MaxInt32-total:
			return fmt.Errorf("MPI.Nodes: %s has %d tasks; a node has 1 to %d, and a step at most %d", node.Host, node.Tasks, maxTasks, math.MaxInt32)
		}
		isListed = isListed || (total == s.FirstTask && node.Tasks == s.Tasks)
		hosts[node.Host], total = true, total+node.Tasks
	}
	switch {
	case !isListed:
		return fmt.Errorf("none of MPI.Nodes has %d tasks from task %d on, as this node has", s.Tasks, s.FirstTask)
	case s.TotalTasks != 0 && s.TotalTasks != total:
		return fmt.Errorf("MPI.Nodes have %d tasks, and TotalTasks is %d", total, s.TotalTasks)
	}
	s.TotalTasks = total
	return nil
}

func isHostName(host string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
	return host != "" && len(host) <= maxHostSize && strings.Trim(host, allowed) == ""
}

// planMPI takes a checked Spec. It returns nil for a step without MPI.
func (s *Supervisor) planMPI(spec Spec) (*wire.MPI, error) {
	if spec.MPI.Protocol == NoMPI {
		return nil, nil
	}
	// Both protocols bound the name, which need only be the same on all nodes.
	layout := pmi.Layout{Name: fmt.Sprintf("%.200s", spec.ID)}
	first := 0
	for i, node := range spec.MPI.Nodes {
		if first == spec.FirstTask {
			layout.Node = i
		}
		layout.Nodes, first = append(layout.Nodes, pmi.Node{Host: node.Host, Ranks: node.Tasks}), first+node.Tasks
	}
	if len(layout.Nodes) == 0 {
		layout.Nodes = []pmi.Node{{Host: s.cfg.Host, Ranks: spec.Tasks}}
	}
	switch {
	case len(layout.Nodes) > 1 && s.cfg.Exchange == nil:
		return nil, errNoExchange
	case spec.MPI.Protocol == PMI:
		return &wire.MPI{Layout: layout}, nil
	}
	path, err := FindPMIx(s.cfg.PMIx)
	return &wire.MPI{Layout: layout, PMIx: wire.Text(path)}, err
}

var (
	errNoExchange   = errors.New("an MPI job on several nodes needs Config.Exchange")
	errPMIxNoKeeper = errkind.New("PMIx needs a keeper process: call supervisor.KeepIfAsked first in main, and use no driver of your own", errors.ErrUnsupported)
)

// peersOf returns the zero value unless the step is an MPI job on several nodes.
func peersOf(job *wire.MPI) life.Peers {
	if job == nil || len(job.Layout.Nodes) == 1 {
		return life.Peers{}
	}
	return life.Peers{Node: job.Layout.Node, Nodes: len(job.Layout.Nodes)}
}
