package cgroupacct

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/syncx"
)

// JobConfig configures a [Job].
type JobConfig struct {
	// UID is the [StepConfig.UID] of the job's steps.
	UID uint32
	// Limits are for all the job's steps together.
	Limits Limits
}

// Job holds a job's cgroups open, so that its limits and usage last through
// moments with no step. Every step of the same job id, UID and prefix is inside
// it, whichever process runs that step. It is safe for concurrent use.
type Job struct {
	node *Node
	job  *hierarchy.Job

	mu       syncx.Mutex // held for the length of any call that uses job
	limits   knownLimits // of this holder
	latest   jobstep.Usage
	released bool
}

var errJobReleased = errkind.New("the job is released, or its node is closed", fs.ErrClosed)

// OpenJob makes a job, or joins one that exists. Call it before [Node.Create], and
// [Job.Release] when the job ends. For a heterogeneous job, id is the leader's.
//
// It sets the limits that cfg has, and leaves any others that the job has already.
// Without cgroups, or if the host cannot enforce a limit, the error matches
// [errors.ErrUnsupported].
func (n *Node) OpenJob(ctx context.Context, id string, cfg JobConfig) (*Job, error) {
	job, err := n.openJob(ctx, id, cfg)
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: open job %.80q: %w", id, err)
	}
	return job, nil
}

func (n *Node) openJob(ctx context.Context, id string, cfg JobConfig) (*Job, error) {
	if _, err := jobstep.NewStepID(id, "0"); err != nil {
		return nil, err
	}
	if cfg.UID == math.MaxUint32 {
		return nil, fmt.Errorf("UID %d means no user", cfg.UID)
	}
	limits, err := n.enforceable(cfg.Limits)
	if err != nil {
		return nil, err
	}
	limits = limits.without(cfg.Limits.untouched()) // a site's default must not replace another holder's limit
	n.life.RLock()
	defer n.life.RUnlock()
	driver, err := n.openHierarchy()
	if err != nil {
		return nil, err
	}
	write := limits.forHierarchy()
	write.Keep.Swap = limits.Swap == 0
	job, err := driver.OpenJob(ctx, id, cfg.UID, write, n.stepsOf(ctx, cfg.UID))
	if err != nil {
		return nil, err
	}
	return n.adoptJob(job, newKnownLimits(cfg.Limits, limits)), nil
}

// PrivateTmp reports whether the site's JobContainerType or NamespaceType wants a /tmp
// and a /dev/shm for each job. A supervisor then gives those to its jobs.
func (n *Node) PrivateTmp() bool { return n.site.privateTmp }

func wantsPrivateTmp(conf *jobstep.Conf) bool {
	container, namespace := strings.ToLower(conf.Get("JobContainerType")), strings.ToLower(conf.Get("NamespaceType"))
	return strings.TrimPrefix(container, "job_container/") == "tmpfs" || strings.TrimPrefix(namespace, "namespace/") == "tmpfs"
}

// RecoverJobs is [Node.Recover] for the jobs that an earlier manager did not
// release. Their limits are still in force. Jobs returned beside an error are good.
func (n *Node) RecoverJobs(ctx context.Context) ([]*Job, error) {
	n.life.RLock()
	defer n.life.RUnlock()
	driver, err := n.openHierarchy()
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: recover jobs: %w", err)
	}
	found, err := driver.RecoverJobs(ctx)
	var jobs []*Job
	for _, job := range found {
		jobs = append(jobs, n.adoptJob(job, knownLimits{}))
	}
	slices.SortFunc(jobs, func(a, b *Job) int { return cmp.Compare(a.ID(), b.ID()) })
	if err != nil {
		err = fmt.Errorf("cgroupacct: recover jobs: %w", err)
	}
	return jobs, err
}

// openHierarchy returns the driver of a node that is open and has cgroups. The
// caller read-holds n.life.
func (n *Node) openHierarchy() (*hierarchy.Driver, error) {
	switch {
	case n.closed:
		return nil, fs.ErrClosed
	case n.cgroups == nil:
		return nil, lacksCgroups(n.driver)
	}
	return n.cgroups, nil
}

// stepsOf lets a job reach the running steps of this node.
func (n *Node) stepsOf(ctx context.Context, uid uint32) hierarchy.Joiner {
	return func(id jobstep.StepID, change func(hierarchy.JobMember) error) (bool, error) {
		step, own := n.Step(id)
		if !own || step.uid != uid {
			return false, nil
		}
		err := step.change(ctx, func(_ context.Context, group cgroupGroup) error { return change(group) })
		if errors.Is(err, ErrKilled) || errors.Is(err, errRemoved) {
			return true, nil // nothing is left to limit
		}
		return true, err
	}
}

func (n *Node) adoptJob(held *hierarchy.Job, limits knownLimits) *Job {
	job := &Job{node: n, job: held, limits: limits}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.jobs == nil {
		n.jobs = map[*Job]struct{}{}
	}
	n.jobs[job] = struct{}{}
	return job
}

// closeJobs is the jobs' part of [Node.Close].
func (n *Node) closeJobs() error {
	n.mu.RLock()
	jobs := slices.Collect(maps.Keys(n.jobs))
	n.mu.RUnlock()
	var errs []error
	for _, job := range jobs {
		if !n.keepsFinished {
			errs = append(errs, job.Release(context.Background()))
		}
		errs = append(errs, job.locked(context.Background(), "close", job.close))
	}
	return errors.Join(errs...)
}

// ID returns the job's id.
func (j *Job) ID() string { return j.job.ID() }

// UID returns the job's [JobConfig.UID].
func (j *Job) UID() uint32 { return j.job.UID() }

// SetLimits is [Step.SetLimits] for the job. Where another holder or an earlier manager
// has set other device rules, a list of devices adds to them, and only [Lift] gives a
// device back.
func (j *Job) SetLimits(ctx context.Context, change Limits) error {
	return j.locked(ctx, "set the limits of", func() error {
		if j.released {
			return errJobReleased
		}
		next, write, err := j.node.planChange(j.limits, change)
		if err != nil {
			return err
		}
		if err := j.job.SetLimits(ctx, write, j.node.stepsOf(ctx, j.UID())); err != nil {
			return err
		}
		j.limits = next
		return nil
	})
}

// Sample replaces usage with that of all the job's steps, those that have been
// removed included. After [Job.Release] that is the last reading. OOMKills is
// absent on cgroup v1, which forgets them with each step.
func (j *Job) Sample(usage *jobstep.Usage) error {
	return j.locked(context.Background(), "sample", func() error {
		var err error
		if !j.released {
			err = j.read()
		}
		usage.Reset()
		usage.Merge(j.latest)
		return err
	})
}

func (j *Job) read() error {
	var usage jobstep.Usage
	err := j.job.Sample(&usage)
	keepHighest(&usage, j.latest)
	j.latest = usage
	return err
}

// Release ends this hold on the job, and harms no step. The job's cgroups go, with
// its limits and usage, once it has no holder and no step. Like [Step.Remove],
// Release may be called again, after a failure or not.
func (j *Job) Release(ctx context.Context) error {
	return j.locked(ctx, "release", func() error {
		if j.released {
			return nil
		}
		_ = j.read() // a reading that fails is no reason to leak the cgroup
		var details jobstep.Usage
		_ = j.job.SampleDetails(&details)
		if err := j.job.Release(context.WithoutCancel(ctx)); err != nil {
			return err
		}
		j.latest.Merge(details)
		return j.close()
	})
}

func (j *Job) close() error {
	if j.released {
		return nil
	}
	j.released = true
	j.node.mu.Lock()
	delete(j.node.jobs, j)
	j.node.mu.Unlock()
	return j.job.Close()
}

func (j *Job) locked(ctx context.Context, action string, work func() error) error {
	err := j.mu.Lock(ctx)
	if err == nil {
		err = work()
		j.mu.Unlock()
	}
	if err != nil {
		return fmt.Errorf("cgroupacct: %s job %s: %w", action, j.ID(), err)
	}
	return nil
}
