package slurmwire

import (
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

const (
	// MaxID is the highest job or step number without a meaning of its own.
	MaxID = 0xffffffef
	// InteractiveStep is the number of the step in which salloc runs a shell.
	InteractiveStep = 0xfffffffa

	unset = 0xfffffffe
)

// A StepID names a step with all its components.
type StepID struct{ Job, Step uint32 }

func (id StepID) appendTo(b pack.Buffer, v Version) pack.Buffer {
	if v.dialect().uniqueID {
		b = b.U64(0)
	}
	return b.U32(id.Job).U32(id.Step).U32(unset)
}

func readStepID(r *pack.Reader, v Version) StepID {
	if v.dialect().uniqueID {
		r.Skip(8)
	}
	id := StepID{Job: r.U32(), Step: r.U32()}
	r.Skip(4) // component
	return id
}

// A Layout says which tasks of a step run on which node.
type Layout struct {
	FrontEnd string // a host that stands in for all nodes, or ""
	Hostlist string
	Nodes    []string
	Tasks    [][]uint32 // by node; ids repeat in a heterogeneous step
}

// LayoutRequest asks the controller, or a step manager, for a [Layout].
func LayoutRequest(v Version, id StepID) Message {
	return Message{Version: v, Type: TypeLayoutRequest, Body: id.appendTo(nil, v)}
}

// ParseLayout decodes the reply. A step without a layout has no Nodes.
func ParseLayout(m Message) (Layout, error) {
	r := bodyOf(m, TypeLayoutReply)
	if present := r.U16(); present == 0 {
		return Layout{}, r.Err()
	}
	l := Layout{FrontEnd: r.String(), Hostlist: r.String()}
	l.Nodes = expandNodes(r, l.Hostlist, r.Count(4))
	r.Skip(2 + 4 + 4) // launcher's version, task count, distribution
	for range l.Nodes {
		l.Tasks = append(l.Tasks, r.U32s())
	}
	if r.Err() != nil {
		return Layout{}, r.Err()
	}
	return l, nil // later fields are of no use here
}

// ParseRedirect returns the node whose slurmd manages a job's steps.
func ParseRedirect(m Message) (node string, err error) {
	r := bodyOf(m, TypeRedirect)
	if otherCluster := r.U8(); otherCluster != 0 {
		return "", fmt.Errorf("the job is on another cluster of a federation; use that cluster's slurm.conf: %w", errors.ErrUnsupported)
	}
	if node = r.String(); node == "" {
		r.Fail("a redirect names no node")
	}
	return node, r.Err()
}
