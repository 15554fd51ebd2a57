package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// resolveJob returns the raw id of a job. The controller readily answers with
// some other job, so each way checks that the answer is the job that was named.
func (b *Backend) resolveJob(ctx context.Context, name jobName) (uint32, error) {
	switch name.form {
	case arrayElement:
		return b.resolveElement(ctx, name.id, name.suffix)
	case hetComponent:
		return b.resolveComponent(ctx, name.id, name.suffix)
	case sluid:
		return b.resolveSLUID(ctx, name.unique)
	}
	return name.id, nil
}

func (b *Backend) resolveElement(ctx context.Context, array, index uint32) (uint32, error) {
	reply, v, err := b.callController(ctx, func(v slurmwire.Version) slurmwire.Message {
		if v.HasJobStates() {
			return slurmwire.JobStateRequest(v, array, index, slurmwire.Unset)
		}
		return slurmwire.StepsRequest(v, array, 0)
	})
	if err != nil {
		return 0, err
	}
	if !v.HasJobStates() {
		return b.resolveElementBySteps(ctx, reply, array, index)
	}
	jobs, err := slurmwire.ParseJobStates(reply)
	if err != nil {
		return 0, fmt.Errorf("reading the job's state: %w", err)
	}
	for _, job := range jobs {
		switch {
		case job.Array != array:
		case job.Index == index:
			return job.ID, checkRunning(job)
		case job.Waiting.Has(index) && job.State.Ended():
			return 0, errJobFinished
		case job.Waiting.Has(index):
			// The element has no id yet. The record's will go to the last one.
			return 0, errJobPending
		}
	}
	return 0, fmt.Errorf("%w: job %d has no array element %d", attach.ErrNoStep, array, index)
}

// resolveElementBySteps is for releases before 23.11, which show an element only
// through its steps. A running element always has its batch step.
func (b *Backend) resolveElementBySteps(ctx context.Context, reply slurmwire.Message, array, index uint32) (uint32, error) {
	find := func(steps []slurmwire.StepRecord) int {
		return slices.IndexFunc(steps, func(s slurmwire.StepRecord) bool { return s.Array == array && s.Index == index })
	}
	steps, err := slurmwire.ParseSteps(reply)
	if err != nil {
		return 0, fmt.Errorf("reading the list of steps: %w", err)
	}
	if i := find(steps.Records); i >= 0 {
		return steps.Records[i].ID.Job, nil
	}
	// The array's own id stays pending until its last element starts.
	jobs, err := b.jobsOf(ctx, array)
	if err != nil {
		return 0, err
	}
	if len(jobs) > 0 && jobs[0].State.Pending() {
		return 0, failure(errJobPending, "the array is pending, and element %d is not running", index)
	}
	// The element may have started between the two requests.
	records, err := b.stepsOf(ctx, array)
	if err != nil {
		return 0, err
	}
	if i := find(records); i >= 0 {
		return records[i].ID.Job, nil
	}
	return 0, fmt.Errorf("%w: job %d has no running array element %d", attach.ErrNoStep, array, index)
}

func (b *Backend) resolveComponent(ctx context.Context, leader, offset uint32) (uint32, error) {
	jobs, err := b.jobsOf(ctx, leader)
	if err != nil {
		return 0, err
	}
	for _, job := range jobs {
		if job.Leader == leader && job.ID == leader+offset {
			return job.ID, checkRunning(job)
		}
		// Before 23.11 a job shows its components only while it runs.
		if job.Leader == slurmwire.Unset {
			return 0, checkRunning(job)
		}
	}
	return 0, fmt.Errorf("%w: job %d has no heterogeneous component %d", attach.ErrNoStep, leader, offset)
}

func (b *Backend) resolveSLUID(ctx context.Context, unique uint64) (uint32, error) {
	steps, v, err := b.askSteps(ctx, slurmwire.Unset, unique)
	if err != nil {
		return 0, err
	}
	for _, s := range steps.Records {
		if s.Unique == unique {
			return s.ID.Job, nil
		}
	}
	// A release that ignores the unique id has listed every job.
	if len(steps.Records) > 0 || !v.HasSLUIDs() {
		return 0, fmt.Errorf("%w: no running job has this SLUID, which takes Slurm 26.05 or later", attach.ErrNoStep)
	}
	// A controller that holds no job at all answers so for any id, even this one.
	_, _, err = b.askSteps(ctx, slurmwire.MaxID, 0)
	if !refusedWith(err, slurmwire.CodeNoSuchJob) {
		return 0, cmp.Or(err, errUnknownJob)
	}
	// The job is known and has no steps. Only a layout request tells why.
	_, _, err = b.callController(ctx, func(v slurmwire.Version) slurmwire.Message {
		return slurmwire.LayoutRequestByUniqueID(v, unique)
	})
	if err != nil && !refusedWith(err, slurmwire.CodeNoSuchJob) {
		return 0, err
	}
	return 0, failure(attach.ErrNotYet, "%w: the job has no running step", attach.ErrNoStep)
}

// jobsOf returns the job with a raw id, together with the elements or components
// that it leads. An unknown job has none.
func (b *Backend) jobsOf(ctx context.Context, id uint32) ([]slurmwire.JobRecord, error) {
	reply, v, err := b.callController(ctx, func(v slurmwire.Version) slurmwire.Message {
		if v.HasJobStates() {
			return slurmwire.JobStateRequest(v, id, slurmwire.Unset, slurmwire.Unset)
		}
		return slurmwire.ComponentsRequest(v, id)
	})
	if v != 0 && !v.HasJobStates() {
		return jobsFromComponents(id, reply, err)
	}
	if err != nil {
		return nil, err
	}
	jobs, err := slurmwire.ParseJobStates(reply)
	if err != nil {
		return nil, fmt.Errorf("reading the job's state: %w", err)
	}
	return slices.DeleteFunc(jobs, func(job slurmwire.JobRecord) bool {
		return job.ID != id && job.Array != id && job.Leader != id
	}), nil
}

// jobsFromComponents makes records of what a release before 23.11 tells. Their
// Leader is Unset where it does not tell whether the job is heterogeneous.
func jobsFromComponents(id uint32, reply slurmwire.Message, err error) ([]slurmwire.JobRecord, error) {
	alone := slurmwire.JobRecord{ID: id, State: slurmwire.StateRunning}
	switch {
	case refusedWith(err, slurmwire.CodeNoSuchJob):
		return nil, nil
	case refusedWith(err, slurmwire.CodeJobPending):
		return []slurmwire.JobRecord{{ID: id, Leader: slurmwire.Unset, State: slurmwire.StatePending}}, nil
	case refusedWith(err, slurmwire.CodeJobFinished):
		return []slurmwire.JobRecord{{ID: id, Leader: slurmwire.Unset, State: slurmwire.StateComplete}}, nil
	case refusedWith(err, slurmwire.CodeNotHetLeader), errors.Is(err, errNotOwner):
		return []slurmwire.JobRecord{alone}, nil
	case err != nil:
		return nil, err
	}
	count, err := slurmwire.ParseComponents(reply)
	if err != nil {
		return nil, fmt.Errorf("reading the job's components: %w", err)
	}
	if count <= 1 {
		return []slurmwire.JobRecord{alone}, nil
	}
	var jobs []slurmwire.JobRecord
	for offset := range count {
		jobs = append(jobs, slurmwire.JobRecord{ID: id + offset, Leader: id, State: slurmwire.StateRunning})
	}
	return jobs, nil
}

// checkRunning returns nil if one of the jobs runs, and otherwise why none does.
func checkRunning(jobs ...slurmwire.JobRecord) error {
	if len(jobs) == 0 {
		return errUnknownJob
	}
	err := errJobFinished
	for _, job := range jobs {
		switch {
		case job.State.Pending():
			err = errJobPending
		case !job.State.Ended():
			return nil
		}
	}
	return err
}
