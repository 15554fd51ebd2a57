package slurmwire

import (
	"errors"

	"github.com/jobstep/jobstep/attach/internal/pack"
	"github.com/jobstep/jobstep/internal/errkind"
)

const (
	// MaxID is the highest job or step number without a meaning of its own.
	MaxID = 0xffffffef
	// InteractiveStep is the number of the step in which salloc runs a shell.
	InteractiveStep = 0xfffffffa

	// ExternStep is the number of the step that holds what Slurm did not start.
	ExternStep = 0xfffffffc

	// Unset stands in a request or reply for a number that is not given.
	Unset = 0xfffffffe
)

// A StepID names a step with all its components.
type StepID struct{ Job, Step uint32 }

func (id StepID) appendTo(b pack.Buffer, v Version) pack.Buffer {
	return id.appendWithUnique(b, v, 0)
}

func (id StepID) appendWithUnique(b pack.Buffer, v Version, unique uint64) pack.Buffer {
	if v.dialect().uniqueID {
		b = b.U64(unique)
	}
	return b.U32(id.Job).U32(id.Step).U32(Unset)
}

// readStepID also returns the job's unique id, which is 0 before Slurm 26.05.
func readStepID(r *pack.Reader, v Version) (id StepID, unique uint64) {
	if v.dialect().uniqueID {
		unique = readU64(r)
	}
	id = StepID{Job: r.U32(), Step: r.U32()}
	r.Skip(4) // component
	return id, unique
}

func readU64(r *pack.Reader) uint64 { return uint64(r.U32())<<32 | uint64(r.U32()) }

// A Layout says which tasks of a step run on which node.
type Layout struct {
	FrontEnd string // a host that stands in for all nodes, or ""
	Hostlist string
	Nodes    []string
	Tasks    [][]uint32 // by node; ids repeat in a heterogeneous step
	// StartVersion is the version in which the step was launched, or 0 if unknown.
	StartVersion Version
}

// LayoutRequest asks the controller, or a step manager, for a [Layout].
func LayoutRequest(v Version, id StepID) Message {
	return Message{Version: v, Type: TypeLayoutRequest, Body: id.appendTo(nil, v)}
}

// LayoutRequestByUniqueID asks for step 0 of the job with a unique id.
func LayoutRequestByUniqueID(v Version, unique uint64) Message {
	return Message{Version: v, Type: TypeLayoutRequest, Body: StepID{Job: Unset}.appendWithUnique(nil, v, unique)}
}

// ParseLayout decodes the reply. A step without a layout has no Nodes.
func ParseLayout(m Message) (Layout, error) {
	r := bodyOf(m, TypeLayoutReply)
	present := r.U16()
	if present == 0 {
		return Layout{}, r.Err()
	}
	l := Layout{FrontEnd: r.String(), Hostlist: r.String()}
	l.Nodes = expandNodes(r, l.Hostlist, r.Count(4))
	l.StartVersion = Version(r.U16() >> 8)
	r.Skip(4 + 4) // task count, distribution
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
	otherCluster := r.U8()
	if otherCluster != 0 {
		return "", errkind.New("the job is on another cluster of a federation; use that cluster's slurm.conf", errors.ErrUnsupported)
	}
	node = r.String()
	if node == "" {
		r.Fail("a redirect names no node")
	}
	return node, r.Err()
}
