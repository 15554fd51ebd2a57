package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

var _ attach.Lister = (*Backend)(nil)

// Steps lists the running steps of a job, or with job "" those of this user,
// leaving out batch and extern steps. The id of an array stands for all its
// elements, and that of a heterogeneous job for all its components.
func (b *Backend) Steps(ctx context.Context, job string) ([]attach.StepInfo, error) {
	if job == "" {
		records, err := b.ownSteps(ctx)
		if err != nil {
			err = fmt.Errorf("slurm: listing steps: %w", err)
		}
		return describeSteps(records, 0), err
	}
	name, err := parseJobName(job)
	if err != nil {
		return nil, fmt.Errorf("slurm: %w", err)
	}
	steps, err := b.namedSteps(ctx, name)
	if err != nil {
		err = fmt.Errorf("slurm: job %s: %w", job, err)
	}
	return steps, err
}

func (b *Backend) namedSteps(ctx context.Context, name jobName) ([]attach.StepInfo, error) {
	id, err := b.resolveJob(ctx, name)
	if err != nil {
		return nil, err
	}
	records, err := b.stepsOf(ctx, id)
	if name.form != rawID {
		// The last element of an array has the array's id, which lists the others too.
		records = slices.DeleteFunc(records, func(s slurmwire.StepRecord) bool { return s.ID.Job != id })
		if name.form == hetComponent {
			return describeSteps(records, name.id), err
		}
		return describeSteps(records, 0), err
	}
	if err != nil {
		return describeSteps(records, 0), err
	}

	jobs, err := b.jobsOf(ctx, id)
	if err != nil {
		return nil, err
	}
	if len(records) == 0 {
		if err := checkRunning(jobs...); err != nil {
			return nil, err
		}
	}
	leader := uint32(0)
	for _, job := range jobs {
		if job.Leader != id || job.ID == id {
			continue
		}
		leader = id
		more, err := b.stepsOf(ctx, job.ID)
		if err != nil {
			return describeSteps(records, leader), err
		}
		records = append(records, more...)
	}
	return describeSteps(records, leader), nil
}

// ownSteps has to fetch every user's steps, since the request has no filter.
func (b *Backend) ownSteps(ctx context.Context) ([]slurmwire.StepRecord, error) {
	all, v, err := b.askSteps(ctx, slurmwire.Unset, 0)
	if err != nil {
		return nil, err
	}
	records := slices.DeleteFunc(all.Records, func(s slurmwire.StepRecord) bool { return s.UID != b.uid })
	if !v.HasStepManagers() {
		return records, nil
	}
	var failures error
	for _, job := range possiblyManaged(records) {
		steps, v, err := b.askSteps(ctx, job, 0)
		if refusedWith(err, slurmwire.CodeNoSuchJob) {
			continue // it has just ended
		}
		if err != nil {
			return records, err
		}
		managed, err := b.managedSteps(ctx, v, steps.Managed)
		records = append(records, managed...)
		failures = cmp.Or(failures, err)
	}
	return records, failures
}

// possiblyManaged returns the jobs and arrays that may have a step manager. Such
// a job has an extern step, and the controller lists no numbered step of it.
func possiblyManaged(records []slurmwire.StepRecord) []uint32 {
	hasNumbered := make(map[uint32]bool)
	for _, s := range records {
		if s.ID.Step <= slurmwire.MaxID {
			hasNumbered[s.ID.Job] = true
		}
	}
	var jobs []uint32
	for _, s := range records {
		if s.ID.Step == slurmwire.ExternStep && !hasNumbered[s.ID.Job] {
			jobs = append(jobs, cmp.Or(s.Array, s.ID.Job))
		}
	}
	slices.Sort(jobs)
	return slices.Compact(jobs)
}

// stepsOf returns every step of a job or a whole array, from the controller and
// from step managers. If one of those fails, the rest come with its error.
func (b *Backend) stepsOf(ctx context.Context, job uint32) ([]slurmwire.StepRecord, error) {
	steps, v, err := b.askSteps(ctx, job, 0)
	if err != nil {
		return nil, err
	}
	managed, err := b.managedSteps(ctx, v, steps.Managed)
	return slices.DeleteFunc(append(steps.Records, managed...), func(s slurmwire.StepRecord) bool {
		return s.ID.Job != job && s.Array != job
	}), err
}

func (b *Backend) askSteps(ctx context.Context, job uint32, unique uint64) (slurmwire.Steps, slurmwire.Version, error) {
	reply, v, err := b.callController(ctx, func(v slurmwire.Version) slurmwire.Message {
		return slurmwire.StepsRequest(v, job, unique)
	})
	if err != nil {
		return slurmwire.Steps{}, v, err
	}
	steps, err := slurmwire.ParseSteps(reply)
	if err != nil {
		return steps, v, fmt.Errorf("reading the list of steps: %w", err)
	}
	return steps, v, nil
}

// managedSteps returns the numbered steps of jobs with a step manager, and the
// first failure.
func (b *Backend) managedSteps(ctx context.Context, v slurmwire.Version, jobs []slurmwire.ManagedJob) (records []slurmwire.StepRecord, failed error) {
	var nodes []string
	for _, job := range jobs {
		nodes = append(nodes, job.Node)
	}
	slices.Sort(nodes)
	book, err := b.newAddressBook(ctx, v, slices.Compact(nodes))
	if err != nil {
		return nil, err
	}
	for _, job := range jobs {
		reply, err := book.callStepManager(ctx, job.Node, v, func(v slurmwire.Version) slurmwire.Message {
			return slurmwire.StepsRequest(v, job.Job, 0)
		})
		var steps slurmwire.Steps
		if err == nil {
			steps, err = slurmwire.ParseSteps(reply)
		}
		// A manager that is starting or ending does not know its job.
		if !errors.Is(err, errUnknownJob) {
			failed = cmp.Or(failed, err)
		}
		for _, s := range steps.Records {
			if s.ID.Job == job.Job && s.ID.Step <= slurmwire.MaxID {
				records = append(records, s)
			}
		}
	}
	return records, failed
}

// describeSteps sorts the steps that can be attached to, and merges the components
// of each. If leader is not 0, the jobs are named as its components.
func describeSteps(records []slurmwire.StepRecord, leader uint32) []attach.StepInfo {
	records = slices.DeleteFunc(records, func(s slurmwire.StepRecord) bool {
		hasStreams := s.ID.Step <= slurmwire.MaxID || s.ID.Step == slurmwire.InteractiveStep
		return !hasStreams || s.State.Pending() || s.State.Ended()
	})
	slices.SortStableFunc(records, func(a, b slurmwire.StepRecord) int {
		return cmp.Or(
			cmp.Compare(cmp.Or(a.Array, a.ID.Job), cmp.Or(b.Array, b.ID.Job)),
			cmp.Compare(a.Index, b.Index),
			cmp.Compare(a.ID.Step, b.ID.Step))
	})
	var steps []attach.StepInfo
	for i, s := range records {
		if i > 0 && records[i-1].ID == s.ID {
			whole := &steps[len(steps)-1]
			whole.Tasks += int(s.Tasks)
			whole.Hostlist += "," + s.Hostlist
			continue
		}
		steps = append(steps, attach.StepInfo{
			ID: printedID(s, leader), Name: s.Name, Tasks: int(s.Tasks), Hostlist: s.Hostlist, Start: s.Start,
		})
	}
	return steps
}

func printedID(s slurmwire.StepRecord, leader uint32) jobstep.StepID {
	job := strconv.FormatUint(uint64(s.ID.Job), 10)
	switch {
	case s.Array != 0:
		job = fmt.Sprintf("%d_%d", s.Array, s.Index)
	case leader != 0:
		job = fmt.Sprintf("%d+%d", leader, s.ID.Job-leader)
	}
	if s.ID.Step == slurmwire.InteractiveStep {
		return jobstep.MustStepID(job + "." + jobstep.InteractiveStep)
	}
	return jobstep.MustStepID(fmt.Sprintf("%s.%d", job, s.ID.Step))
}
