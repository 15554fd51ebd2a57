package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// A job's cgroup goes with its last step. To keep it, a manager holds the job: it
// makes a step that never gets a task, named jobstep-hold-N. That step is claimed,
// kept for recovery and removed like any other, so every release of the release
// agent respects it, and several managers can each hold one job.
const holdPrefix = "jobstep-hold-"

func isHold(id jobstep.StepID) bool { return strings.HasPrefix(id.Step(), holdPrefix) }

// A step named jobstep.WholeJob holds its job too. It may have tasks, and is measured as the job.
func (f *footprint) isWholeJob() bool { return f.id.Step() == jobstep.WholeJob }

func (f *footprint) holdsJob() bool { return isHold(f.id) || f.isWholeJob() }

// measured returns the cgroup that has the usage of a task or of the whole step.
func (f *footprint) measured(step cgroupfs.Cgroup, task int) cgroupfs.Cgroup {
	switch {
	case task != jobstep.WholeStep:
		return step.Child(cgroupfs.TaskName(task))
	case f.isWholeJob():
		return step.Parent()
	}
	return step
}

// isHeld reports whether c is a job that somebody holds in this tree.
func (t *tree) isHeld(c cgroupfs.Cgroup) bool {
	names, err := t.sys.Subdirs(c.Dir)
	if err != nil {
		return !cgroupfs.IsGone(err) // in doubt, a step must not miss its job's limits
	}
	return slices.ContainsFunc(names, func(name string) bool {
		return strings.HasPrefix(name, cgroupfs.StepPrefix+holdPrefix) || name == cgroupfs.StepPrefix+jobstep.WholeJob
	})
}

// treesOfJob returns the further trees in which a job has limits for its steps.
func (d *Driver) treesOfJob(uid uint32, job string) []*tree {
	return slices.DeleteFunc(d.allTrees(), func(t *tree) bool {
		return slices.Contains(d.joined, t) || !t.isHeld(t.prefix.Child(cgroupfs.UIDName(uid), job))
	})
}

// Job is one hold on a job. Only Sample is safe for concurrent use.
type Job struct {
	hold   *Group
	reader *stat.Reader
}

// Joiner runs change on the running step of that id, while no process joins it.
// It reports false if the step is not the caller's.
type Joiner func(id jobstep.StepID, change func(JobMember) error) (own bool, err error)

// JobMember is a step's group as its job sees it.
type JobMember interface {
	MissesJobLimits() bool
	FollowJob(ctx context.Context) error
	extendInto(ctx context.Context, trees []*tree) error
}

// OpenJob makes a job or joins it. Limits that are absent stay as they are.
func (d *Driver) OpenJob(ctx context.Context, id string, uid uint32, limits limit.Limits, steps Joiner) (*Job, error) {
	p, err := d.newPlan(limits)
	if err != nil {
		return nil, err
	}
	if err := d.extendSteps(ctx, uid, id, p, steps); err != nil {
		return nil, err
	}
	for n := 0; ; n++ {
		holdID, err := jobstep.NewStepID(id, fmt.Sprint(holdPrefix, n))
		if err != nil {
			return nil, err
		}
		hold, adopted, err := d.takeHold(ctx, holdID, uid, p)
		if errors.Is(err, cgroupfs.ErrClaimed) || errors.Is(err, failure.ErrStepExists) {
			continue
		} else if err != nil {
			return nil, err
		}
		err = hold.change(ctx, p)
		if err == nil {
			return newJob(hold), nil
		}
		if !adopted {
			err = errors.Join(err, hold.removeParts(context.WithoutCancel(ctx)))
		}
		return nil, errors.Join(err, hold.Close())
	}
}

// takeHold adopts a hold that a dead manager left, or else makes it.
func (d *Driver) takeHold(ctx context.Context, id jobstep.StepID, uid uint32, p plan) (hold *Group, adopted bool, err error) {
	job, step := cgroupfs.StepNames(id, "")
	left := newGroup(d, id, uid)
	whole, err := left.recover(ctx, foundStep{id, uid, job, step})
	if err == nil && whole {
		return left, true, nil
	}
	if err := errors.Join(err, left.Close()); err != nil {
		return nil, false, err
	}
	hold, err = d.create(ctx, id, StepConfig{UID: uid}, p)
	return hold, false, err
}

// extendSteps puts a job's running steps in the trees that its new limits need. On
// v1 a limit would otherwise miss them. Only a step's own manager can move it.
func (d *Driver) extendSteps(ctx context.Context, uid uint32, id string, p plan, steps Joiner) error {
	in := func(t *tree) cgroupfs.Cgroup { return t.prefix.Child(cgroupfs.UIDName(uid), cgroupfs.JobPrefix+id) }
	names, err := d.sys.Subdirs(in(d.memory).Dir)
	if err != nil {
		return cgroupfs.IgnoreGone(err)
	}
	for _, name := range names {
		stepID, isStep := cgroupfs.ParseStepNames(filepath.Base(in(d.memory).Dir), name)
		if !isStep || isHold(stepID) {
			continue
		}
		missing := slices.DeleteFunc(slices.Clone(p.trees), func(t *tree) bool {
			return slices.Contains(d.joined, t) || cgroupfs.Exists(d.sys, in(t).Child(name).Dir)
		})
		if len(missing) == 0 {
			continue
		}
		own, err := steps(stepID, func(g JobMember) error { return g.extendInto(ctx, missing) })
		if err != nil {
			return err
		}
		if own {
			continue
		}
		// A step that has no process follows the job before it gets one; see FollowJob.
		populated, err := cgroupfs.Populated(d.sys, in(d.memory).Child(name))
		if err != nil {
			return err
		}
		if populated {
			return failure.Mendable{
				Problem: fmt.Sprintf("step %s of another manager is not in %s, so the job's limit would miss it", stepID, missing[0].Mount),
				Remedy:  "give the job that limit before its first step, or name the controller in Config.Controllers",
			}
		}
	}
	return nil
}

// checkJobLimits refuses limits for a whole job that would miss a step which runs already.
func (d *Driver) checkJobLimits(ctx context.Context, id jobstep.StepID, uid uint32, p plan) error {
	if id.Step() != jobstep.WholeJob {
		return nil
	}
	return d.extendSteps(ctx, uid, id.Job(), p, func(jobstep.StepID, func(JobMember) error) (bool, error) { return false, nil })
}

// extendInto makes the step in further trees, and moves its processes there.
func (l *limiter) extendInto(ctx context.Context, trees []*tree) error {
	if err := l.addParts(ctx, plan{trees: trees}); err != nil {
		return err
	}
	return l.moveInto(ctx, trees)
}

// missedTrees returns the trees in which the job has limits and the step is not.
func (f *footprint) missedTrees() []*tree {
	parts := f.liveParts()
	if len(parts) == 0 {
		return nil
	}
	job := filepath.Base(parts[0].step.Parent().Dir)
	return slices.DeleteFunc(f.driver.treesOfJob(f.uid, job), func(t *tree) bool {
		_, has := f.partIn(t)
		return has
	})
}

// MissesJobLimits reports whether the job has got a new kind of limit, on v1, while
// the step was being made or had no process.
func (f *footprint) MissesJobLimits() bool { return len(f.missedTrees()) > 0 }

// FollowJob puts the step under those limits. No process may be joining it.
func (l *limiter) FollowJob(ctx context.Context) error { return l.extendInto(ctx, l.missedTrees()) }

// RecoverJobs takes over the holds that no live manager has.
func (d *Driver) RecoverJobs(ctx context.Context) ([]*Job, error) {
	holds, err := d.recoverWhere(ctx, isHold)
	jobs := make([]*Job, len(holds))
	for i, hold := range holds {
		jobs[i] = newJob(hold)
	}
	return jobs, err
}

func newJob(hold *Group) *Job {
	in := func(t *tree) *cgroupfs.Cgroup {
		c, has := hold.partIn(t)
		if !has {
			return nil
		}
		return new(c.Parent())
	}
	d := hold.driver
	return &Job{hold, stat.NewReader(d.sys, in(d.memory), in(d.cpu), d.budget)}
}

// ID returns the job's id.
func (j *Job) ID() string { return j.hold.id.Job() }

// UID returns the job's user.
func (j *Job) UID() uint32 { return j.hold.uid }

// SetLimits changes the job's limits.
func (j *Job) SetLimits(ctx context.Context, limits limit.Limits, steps Joiner) error {
	d := j.hold.driver
	p, err := d.newPlan(limits)
	if err != nil {
		return err
	}
	if err := d.extendSteps(ctx, j.UID(), j.ID(), p, steps); err != nil {
		return err
	}
	// Another holder may have set limits in further trees.
	p.trees = distinctTrees(append(p.trees, d.treesOfJob(j.UID(), cgroupfs.JobPrefix+j.ID())...)...)
	return j.hold.change(ctx, p)
}

// Sample sets the usage of all the job's steps, past and present.
func (j *Job) Sample(usage *jobstep.Usage) error {
	var read jobstep.Usage
	err := j.reader.Sample(&read)
	memory := j.hold.driver.memory
	// Elsewhere the kernel forgets a step's OOM kills when the step is removed.
	keepsOOMKills := memory.V2 && !slices.Contains(memory.Options, "memory_localevents")
	for m, value := range read.All() {
		if m != stat.OOMKills || keepsOOMKills {
			usage.Set(m, value)
		}
	}
	return err
}

// Release removes the hold, and the job if nothing else is in it.
func (j *Job) Release(ctx context.Context) error { return j.hold.removeParts(ctx) }

// Close is the last call, with or without Release.
func (j *Job) Close() error { return errors.Join(j.reader.Close(), j.hold.Close()) }
