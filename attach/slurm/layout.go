package slurm

import (
	"context"
	"fmt"
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// Layout asks the controller, or the job's step manager, which tasks run where.
// The job may be a raw id, an array element (123_4), a heterogeneous component
// (123+1) or a SLUID.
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
	name, err := parseJobName(id.Job())
	if err != nil {
		return s, err
	}
	if s.id.Step, err = parseStepNumber(id); err != nil {
		return s, err
	}
	if s.id.Job, err = b.resolveJob(ctx, name); err != nil {
		return s, err
	}
	var reply slurmwire.Message
	reply, s.version, err = b.askLayout(ctx, s.id)
	if refusedWith(err, slurmwire.CodeNoSuchJob) {
		return s, b.explainMissingStep(ctx, s.id)
	}
	if err != nil {
		return s, err
	}
	if s.Layout, err = slurmwire.ParseLayout(reply); err != nil {
		return s, fmt.Errorf("reading the layout: %w", err)
	}
	if len(s.Nodes) == 0 {
		return s, failure(attach.ErrNotYet, "%w: it has no nodes yet", attach.ErrNotRunning)
	}
	return s, nil
}

func (b *Backend) askLayout(ctx context.Context, id slurmwire.StepID) (slurmwire.Message, slurmwire.Version, error) {
	build := func(v slurmwire.Version) slurmwire.Message { return slurmwire.LayoutRequest(v, id) }
	reply, v, err := b.callController(ctx, build)
	if err != nil || reply.Type != slurmwire.TypeRedirect {
		return reply, v, err
	}
	node, err := slurmwire.ParseRedirect(reply)
	if err != nil {
		return reply, v, err
	}
	book, err := b.newAddressBook(ctx, v, []string{node})
	if err != nil {
		return reply, v, err
	}
	reply, err = book.callStepManager(ctx, node, v, build)
	return reply, v, err
}

// explainMissingStep tells apart what the controller answers alike: an unknown
// job, a step that has ended, and one that may still come.
func (b *Backend) explainMissingStep(ctx context.Context, id slurmwire.StepID) error {
	records, err := b.stepsOf(ctx, id.Job)
	if err != nil {
		return err
	}
	if len(records) == 0 {
		jobs, err := b.jobsOf(ctx, id.Job)
		if err != nil {
			return err
		}
		if err := checkRunning(jobs...); err != nil {
			return err
		}
	}
	// A job's steps are numbered in order. This one may have started since it was asked for.
	justStarted := slices.ContainsFunc(records, func(s slurmwire.StepRecord) bool { return s.ID == id })
	overtaken := slices.ContainsFunc(records, func(s slurmwire.StepRecord) bool {
		return s.ID.Job == id.Job && id.Step < s.ID.Step && s.ID.Step <= slurmwire.MaxID
	})
	if overtaken && !justStarted {
		return fmt.Errorf("%w: it has ended, and the job has gone on to later steps", attach.ErrNoStep)
	}
	return failure(attach.ErrNotYet, "%w: the job is running, but this step has ended or not started", attach.ErrNoStep)
}
