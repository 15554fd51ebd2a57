package slurm

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// Layout asks the controller, or the job's step manager, which tasks run where.
// The job must be given by its raw id, without an array or heterogeneous suffix.
func (b *Backend) Layout(ctx context.Context, id jobstep.StepID) (attach.Layout, error) {
	s, err := b.findStep(ctx, id)
	if err != nil {
		return attach.Layout{}, fmt.Errorf("slurm: step %s: %w", id, err)
	}
	return s.layout(), nil
}

// A step is what the controller knows of one.
type step struct {
	slurmwire.Layout
	id      slurmwire.StepID
	version slurmwire.Version // that the controller speaks
}

func (s step) layout() attach.Layout {
	layout := attach.Layout{Hostlist: s.Hostlist, Nodes: make([]attach.Node, len(s.Nodes))}
	for i, name := range s.Nodes {
		ids := make([]int, len(s.Tasks[i]))
		for j, id := range s.Tasks[i] {
			ids[j] = int(id)
		}
		layout.Nodes[i] = attach.Node{Name: name, TaskIDs: ids}
	}
	return layout
}

func (b *Backend) findStep(ctx context.Context, id jobstep.StepID) (s step, err error) {
	if s.id, err = rawStepID(id); err != nil {
		return s, err
	}
	build := func(v slurmwire.Version) slurmwire.Message { return slurmwire.LayoutRequest(v, s.id) }
	var reply slurmwire.Message
	if reply, s.version, err = b.callController(ctx, build); err != nil {
		return s, err
	}
	if reply.Type == slurmwire.TypeRedirect {
		if reply, err = b.callStepManager(ctx, reply, s.version, build); err != nil {
			return s, err
		}
	}
	if s.Layout, err = slurmwire.ParseLayout(reply); err != nil {
		return s, fmt.Errorf("reading the layout: %w", err)
	}
	if len(s.Nodes) == 0 {
		return s, fmt.Errorf("%w: it has no nodes yet", attach.ErrNotRunning)
	}
	return s, nil
}

func (b *Backend) callStepManager(ctx context.Context, redirect slurmwire.Message, v slurmwire.Version, build request) (reply slurmwire.Message, err error) {
	node, err := slurmwire.ParseRedirect(redirect)
	if err != nil {
		return reply, err
	}
	found, err := b.locate(ctx, v, []string{node})
	if err != nil {
		return reply, err
	}
	address, err := b.slurmdAddress(ctx, node, found[node])
	if err != nil {
		return reply, err
	}
	if reply, _, err = b.negotiate(ctx, address, v, build); err != nil {
		return reply, fmt.Errorf("step manager on %s: %w", node, err)
	}
	return reply, nil
}

var (
	suffixedJob  = regexp.MustCompile(`^[0-9]+[_+][0-9]+$`)
	suffixedStep = regexp.MustCompile(`^([0-9]+)\+[0-9]+$`)
)

// rawStepID refuses suffixes: the number before one is another job's id.
func rawStepID(id jobstep.StepID) (raw slurmwire.StepID, err error) {
	if suffixedJob.MatchString(id.Job()) {
		return raw, fmt.Errorf("an array element or heterogeneous component needs its raw job id, which \"scontrol show job %s\" prints as JobId: %w",
			id.Job(), errors.ErrUnsupported)
	}
	job, err := strconv.ParseUint(id.Job(), 10, 32)
	if err != nil || job == 0 || job > slurmwire.MaxID {
		return raw, fmt.Errorf("%w: %q is not a Slurm job id, which is a number from 1 up", attach.ErrNoStep, id.Job())
	}
	raw.Job = uint32(job)

	switch id.Step() {
	case jobstep.InteractiveStep:
		raw.Step = slurmwire.InteractiveStep
		return raw, nil
	case jobstep.BatchStep, jobstep.ExternStep:
		return raw, fmt.Errorf("batch and extern steps have no streams to attach to; read the job's output file, or attach to a step that srun started: %w", errors.ErrUnsupported)
	}
	if m := suffixedStep.FindStringSubmatch(id.Step()); m != nil {
		return raw, fmt.Errorf("the components of a heterogeneous step are attached together, as %d.%s: %w", job, m[1], errors.ErrUnsupported)
	}
	number, err := strconv.ParseUint(id.Step(), 10, 32)
	if err != nil || number > slurmwire.MaxID {
		return raw, fmt.Errorf("%w: %q is not a Slurm step id, which is a number or \"interactive\"", attach.ErrNoStep, id.Step())
	}
	raw.Step = uint32(number)
	return raw, nil
}
