package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/internal/syncx"
)

// spawnKeeper starts the keeper process of a lone step, of a job, or of a step within one.
// A keeper is born in its job's scratch space, so all that it opens and starts is there too.
func (e *effects) spawnKeeper(ctx context.Context, files keeper.Files) (err error) {
	if job := e.spec.within; job != nil {
		if files.Job, err = job.join(ctx, e.step.id); err != nil {
			return err
		}
		defer files.Job.Close()
	}
	b := birth{id: e.step.id, files: files, dir: e.dir, place: e.kept.PlaceKeeper, enter: e.enterScratch()}
	if e.spec.asJob != nil && e.spec.asJob.PrivateTmp && !e.isOnFakeTree() {
		b.enter = makeScratch
	}
	return e.keeper.spawn(ctx, e.sup.keeper, b, e.step)
}

// enterScratch returns nil unless the step is in a job that has scratch space.
func (e *effects) enterScratch() func() error {
	job := e.spec.within
	if job == nil || !job.saved().Job.PrivateTmp || job.whole.effects.isOnFakeTree() {
		return nil
	}
	return func() error { return enterScratch(job.whole.effects.keeper.process, needsWorkDir(e.plan)) }
}

func (e *effects) isOnFakeTree() bool {
	if e.cgroup == nil {
		return false
	}
	_, hasDir := e.cgroup.Dir()
	return e.sup.hasCgroups() && !hasDir
}

// borrowOwnUser lets a test without root run another user's step on a fake tree. Only
// the processes and their files are then the test's own.
func (e *effects) borrowOwnUser(plan *wire.Plan) {
	if e.isOnFakeTree() && os.Geteuid() != 0 {
		own := CurrentUser()
		plan.UID, plan.GID, plan.Groups = own.UID, own.GID, own.Groups
	}
}

// join returns the connection by which the job's keeper will command a step's.
func (j *Job) join(ctx context.Context, step jobstep.StepID) (*os.File, error) {
	conn, err := j.whole.effects.keeper.dial()
	if err == nil {
		err = askToJoin(ctx, conn, step)
	}
	if err != nil && (j.hasEnded() || provesKeeperGone(err) || errors.Is(err, wire.ErrStopping)) {
		return nil, ErrJobEnded
	}
	if err != nil {
		return nil, fmt.Errorf("join its job: %w", err)
	}
	if socket, isSocket := conn.(interface{ File() (*os.File, error) }); isSocket {
		defer conn.Close()
		return socket.File()
	}
	return conn.(*os.File), nil // as it is without a state directory
}

// askToJoin closes conn if it fails.
func askToJoin(ctx context.Context, conn io.ReadWriteCloser, step jobstep.StepID) error {
	ctx, cancel := context.WithTimeout(ctx, keeperPatience)
	defer cancel()
	keepOpen := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := wire.Join(conn, step.Step())
	if isOpen := keepOpen(); !isOpen {
		return context.Cause(ctx)
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

// endJobAfterMainStep is for a main step so short that its keeper was dismissed before the
// job's keeper had heard from it. The job would wait for that step for good.
func (e *effects) endJobAfterMainStep(state life.Saved) {
	job := e.spec.within
	if job == nil || !state.Step.Planned || job.saved().Job.MainStep != state.ID.Step() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
	defer cancel()
	_ = job.whole.effects.keeper.client.Do(ctx, wire.Request{Op: wire.OpEndJob, Data: []byte(state.ID.Step())}) // one that is slow still reads it
}

// stepIDsOf also has those that are being started, and those that no manager has taken over.
func (s *Supervisor) stepIDsOf(job string) (ids []jobstep.StepID, err error) {
	if s.states != nil {
		ids, err = s.states.List()
	}
	s.mu.Lock()
	ids = slices.AppendSeq(ids, maps.Keys(s.steps))
	s.mu.Unlock()
	return slices.DeleteFunc(ids, func(id jobstep.StepID) bool { return id.Job() != job || id.Step() == jobstep.WholeJob }), err
}

// collect returns once the job's steps have been removed. ctx ends when they are left to
// the next manager.
func (e *effects) collect(ctx context.Context, state life.Saved) error {
	if state.Step.Drained {
		// Their grace is over, and only a manager can end one whose keeper does not answer.
		for _, step := range e.step.job.Steps() {
			go step.Cancel(syscall.SIGKILL, "its job ended")
		}
	}
	pause := syncx.Backoff{Max: time.Second / 4}
	for {
		left, err := e.sup.stepIDsOf(state.ID.Job())
		if err != nil || len(left) == 0 {
			return e.warned("look for the job's steps", err)
		}
		if err := pause.Wait(ctx); err != nil {
			return life.ErrClosed
		}
	}
}
