package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/syncx"
)

// JobSpec describes this node's part of a job. ID and User are required.
type JobSpec struct {
	// ID is the job's part of the ids of its steps.
	ID   string
	User *jobstep.User
	// MainStep names the step, such as [jobstep.BatchStep], with whose end the job ends
	// and whose state and status are the job's. Start it next: if the manager leaves
	// first, the job is lost. Without one the job lasts until [Job.End].
	MainStep string

	// Limits are for all its steps and adopted processes together.
	Limits cgroupacct.Limits
	// Time and Grace are as in a [Spec]. The time counts from when the attendants have joined.
	Time, Grace time.Duration
	// PrivateTmp gives its steps a /tmp, a /dev/shm and System V objects of their own, as
	// [cgroupacct.Node.PrivateTmp] does for every job. They lie in memory, and count
	// against its limit. It takes root, and does nothing on a fake tree.
	PrivateTmp bool

	// With attends the job after [Config.WithJobs], as a step without tasks that is
	// named [jobstep.WholeJob]. See also [Config.WithRecovered].
	With []jobstep.Attendant
	// Note is as in a [Spec].
	Note []byte
}

// Job is a manager's handle on a running job. It is safe for concurrent use. As with a
// [Step], each call has either happened or not, whenever the manager dies.
type Job struct {
	whole *Step

	suspending syncx.Mutex // held for the length of a Suspend or Resume

	mu    sync.Mutex
	ended []endedStep // under this manager
}

// ErrJobEnded is the error of adding a step or a process to a job that is ending, or has.
var ErrJobEnded = errors.New("the job has ended")

// StartJob returns once the job's attendants have joined. ctx bounds that, and nothing
// after it. A failed call leaves nothing behind.
//
// A job needs a keeper process: see [KeepIfAsked]. If the host cannot give what spec
// asks for, the error matches [errors.ErrUnsupported]. If the job or a step of it
// exists, it matches [fs.ErrExist].
func (s *Supervisor) StartJob(ctx context.Context, spec JobSpec) (*Job, error) {
	whole, err := s.wholeJob(spec)
	if err != nil {
		return nil, fmt.Errorf("supervisor: start job %.140q: %w", spec.ID, err)
	}
	step, err := s.Start(ctx, whole)
	if err != nil {
		return nil, err
	}
	return step.job, nil
}

// wholeJob returns the step that stands for a job.
func (s *Supervisor) wholeJob(spec JobSpec) (Spec, error) {
	id, err := jobstep.NewStepID(spec.ID, jobstep.WholeJob)
	if err == nil && spec.MainStep != "" {
		_, err = jobstep.NewStepID(spec.ID, spec.MainStep)
	}
	if err != nil {
		return Spec{}, err
	}
	steps, err := s.stepIDsOf(spec.ID)
	switch {
	case err != nil:
		return Spec{}, err
	case len(steps) > 0:
		return Spec{}, errkind.New(fmt.Sprintf("its step %s exists already", steps[0]), fs.ErrExist)
	case s.keeper == nil:
		return Spec{}, fmt.Errorf("a job needs a keeper process; call supervisor.KeepIfAsked first in main: %w", errors.ErrUnsupported)
	}
	return Spec{
		ID: id, User: spec.User, Limits: spec.Limits, Time: spec.Time, Grace: spec.Grace, Linger: -1, With: spec.With, Note: spec.Note,
		asJob: &life.Job{MainStep: spec.MainStep, PrivateTmp: spec.PrivateTmp || s.cfg.Node.PrivateTmp()},
	}, nil
}

// Jobs returns those that were started or recovered and are not yet removed, in order of id.
func (s *Supervisor) Jobs() (jobs []*Job) {
	for _, step := range s.stepsAndJobs() {
		if step.isJob() {
			jobs = append(jobs, step.job)
		}
	}
	return jobs
}

// Job returns a job that was started or recovered, until it has been removed.
func (s *Supervisor) Job(id string) (*Job, bool) {
	whole, _ := jobstep.NewStepID(id, jobstep.WholeJob) // no job has a bad id
	s.mu.Lock()
	defer s.mu.Unlock()
	if step := s.steps[whole]; step != nil {
		return step.job, true
	}
	return nil, false
}

// ID returns the job's id.
func (j *Job) ID() string { return j.whole.id.Job() }

// Note returns the job's [JobSpec.Note].
func (j *Job) Note() []byte { return j.whole.Note() }

// Status is [Step.Status] for the job, which has no tasks of its own.
func (j *Job) Status() Status { return j.whole.Status() }

// Steps returns the job's part of [Supervisor.Steps].
func (j *Job) Steps() []*Step {
	return slices.DeleteFunc(j.whole.effects.sup.Steps(), func(step *Step) bool { return step.id.Job() != j.ID() })
}

// Start is [Supervisor.Start] for a step of this job, whose user it has by default. Once
// the job is ending, the error matches [ErrJobEnded]. A main step that cannot be started
// fails the job.
func (j *Job) Start(ctx context.Context, spec Spec) (*Step, error) {
	spec.within = j
	return j.whole.effects.sup.Start(ctx, spec)
}

// Wait is [Step.Wait] for the job's record, which comes after those of all its steps.
func (j *Job) Wait(ctx context.Context) (Record, error) { return j.whole.Wait(ctx) }

// End ends a job whose work is done, and cancels any step that still runs. Without a
// main step, the job's state and status are the gravest of its steps'.
func (j *Job) End(ctx context.Context) error {
	return j.whole.ask(ctx, "end", wire.Request{Op: wire.OpEndJob})
}

// Cancel is [Step.Cancel] for every step and adopted process, with the job's grace.
func (j *Job) Cancel(signal syscall.Signal, cause string) { j.whole.Cancel(signal, cause) }

// Signal reaches every process of the job.
func (j *Job) Signal(ctx context.Context, signal syscall.Signal) error {
	return j.whole.Signal(ctx, jobstep.WholeStep, signal)
}

// SetTime is [Step.SetTime] for the job. A step's own [Spec.Time] stays as it is.
func (j *Job) SetTime(ctx context.Context, whole time.Duration) error {
	return j.whole.SetTime(ctx, whole)
}

// Suspend is [Step.Suspend] for every step and adopted process. Until [Job.Resume] the
// job takes no new one, and no step can be resumed by itself.
func (j *Job) Suspend(ctx context.Context) error { return j.changeAll(ctx, (*Step).Suspend) }

// Resume thaws all of the job, also a step that was suspended by itself.
func (j *Job) Resume(ctx context.Context) error { return j.changeAll(ctx, (*Step).Resume) }

func (j *Job) changeAll(ctx context.Context, change func(*Step, context.Context) error) error {
	if err := j.suspending.Lock(ctx); err != nil {
		return j.whole.wrap("wait to change", err)
	}
	defer j.suspending.Unlock()
	if err := change(j.whole, ctx); err != nil {
		return err
	}
	// The keepers have done it all. Asking again waits until each step's handle and
	// attendants have heard.
	for _, step := range j.Steps() {
		if step.Status().Phase == Running {
			_ = change(step, ctx) // it may have begun to end
		}
	}
	return nil
}

// Adopt puts a running process, such as an ssh login, and its future children under the
// job's limits. They count in its usage, and end with it. They keep their own /tmp.
// It needs cgroups; see also [cgroupacct.Step.Attach].
func (j *Job) Adopt(ctx context.Context, pid int) error {
	var err error
	switch cgroup, _ := j.whole.Accounting(); {
	case !j.whole.effects.sup.hasCgroups():
		err = fmt.Errorf("that needs cgroups: %w", errors.ErrUnsupported)
	case cgroup == nil || j.hasEnded():
		err = ErrJobEnded
	default:
		err = cgroup.Attach(ctx, adoptedTask, pid)
	}
	return j.whole.wrap("adopt a process into", err)
}

// adoptedTask is the task of the job's own step that has the adopted processes.
const adoptedTask = 0

func (s *Step) isJob() bool { return s.job != nil }

// nameOf is for an error.
func nameOf(id jobstep.StepID) string {
	if id.Step() == jobstep.WholeJob {
		return "job " + id.Job()
	}
	return "step " + id.String()
}

func (j *Job) saved() life.Saved {
	j.whole.mu.Lock()
	defer j.whole.mu.Unlock()
	return j.whole.life.Saved
}

func (j *Job) hasEnded() bool { return j.saved().Phase >= life.Stopping }

// placed returns spec with the job that it belongs to, if any. A step that has the id of
// a running job is that job's in any case, since it lies in the job's cgroup.
func (s *Supervisor) placed(spec Spec) (Spec, error) {
	if spec.asJob != nil {
		return spec, nil
	}
	if spec.ID.Step() == jobstep.WholeJob {
		return spec, fmt.Errorf("the name %s is for jobs; see Supervisor.StartJob", jobstep.WholeJob)
	}
	if spec.within == nil {
		spec.within, _ = s.Job(spec.ID.Job())
	}
	job := spec.within
	if job == nil {
		return spec, nil
	}
	user := job.Status().User
	if spec.User == nil {
		spec.User = &user
	}
	switch {
	case spec.ID.Job() != job.ID():
		return spec, fmt.Errorf("the ids of job %s's steps begin with %q", job.ID(), job.ID()+".")
	case job.hasEnded():
		return spec, ErrJobEnded
	case job.Status().Suspended:
		return spec, errkind.New("its job is suspended", cgroupacct.ErrSuspended)
	case spec.User.UID != user.UID:
		return spec, fmt.Errorf("its user is %d, and its job's is %d", spec.User.UID, user.UID)
	case spec.LeaderJob != "":
		return spec, errors.New("a LeaderJob would take it out of its job's limits")
	}
	return spec, nil
}

// startFailed ends a job whose main step will never run.
func (j *Job) startFailed(id jobstep.StepID, err error) {
	isMain := id.Job() == j.ID() && id.Step() == j.saved().Job.MainStep
	if !isMain || errors.Is(err, fs.ErrExist) { // an earlier call has started it
		return
	}
	state := jobstep.StepFailed
	if errors.Is(err, context.Canceled) {
		state = jobstep.StepCancelled
	}
	j.whole.stop(state, err.Error(), syscall.SIGTERM)
}

// checkResume keeps a step from running while its job's clock stands still.
func (s *Step) checkResume() error {
	job, has := s.effects.sup.Job(s.id.Job())
	if has && !s.isJob() && job.Status().Suspended {
		return s.wrap("resume", errkind.New("its job is suspended", cgroupacct.ErrSuspended))
	}
	return nil
}
