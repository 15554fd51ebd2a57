package keeper

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
)

// job is what only a job's keeper uses; wire/job.go has the flow. The Keeper's mu guards it.
//
// Each step counts as a running task, and so does the job itself for as long as it takes
// new steps. The rest of its life is then a step's, with the adopted processes as leftovers.
type job struct {
	isOpen  bool
	members map[*member]bool
	// Only the manager that launched a job knows the command of its main step.
	launcher *connection // nil once that has ended
	hadMain  bool
}

// member is one step of a job.
type member struct {
	isMain    bool
	jobThen   wire.StepState // when the step was admitted
	client    *wire.Client   // set before connected is closed
	connected chan struct{}  // closed when its keeper has answered, or never will
	launched  chan struct{}  // closed when its tasks have started, or never will
}

// openJob follows a launch, and needs mu.
func (k *Keeper) openJob(launcher *connection) {
	if k.plan.Job != nil {
		k.job = job{isOpen: true, members: map[*member]bool{}, launcher: launcher}
		k.running++
	}
}

// closeJob stops every step, and takes no new one. It needs mu.
func (k *Keeper) closeJob(why wire.Stop, signal syscall.Signal, grace time.Duration) {
	if k.job.isOpen {
		k.job.isOpen = false
		k.running--
	}
	why.Cause = "its job ended: " + why.Cause
	for m := range k.job.members {
		go func() {
			// This fails only for a keeper that has gone.
			_ = m.ask(context.Background(), wire.Request{Op: wire.OpStop, Stop: &why, Signal: signal, Grace: grace})
		}()
	}
}

// endJob is for a job whose work is done. It needs mu.
func (k *Keeper) endJob(cause string) {
	if k.job.isOpen {
		k.step.EndedAt, k.killAt = k.now(), k.after(k.plan.Grace)
		k.closeJob(wire.Stop{State: "cancelled", Cause: cause}, syscall.SIGTERM, k.plan.Grace)
	}
}

// connectionEnded notes that a manager may have died.
func (k *Keeper) connectionEnded(c *connection) {
	k.change(func() {
		if k.job.launcher == c {
			k.job.launcher = nil
			k.checkMainStep()
		}
	})
}

// checkMainStep ends a job that would wait for its main step in vain. It needs mu.
func (k *Keeper) checkMainStep() {
	if !k.job.isOpen || k.plan.Job.MainStep == "" || k.job.hadMain || k.job.launcher != nil {
		return
	}
	for m := range k.job.members {
		if m.isMain {
			return // its plan may be on the way
		}
	}
	k.stop(wire.Stop{State: "lost", Cause: "the manager left before the job's main step started"}, syscall.SIGTERM, k.plan.Grace)
}

// serveMember takes a step into the job, and returns when that has left it.
func (k *Keeper) serveMember(conn io.ReadWriteCloser, req *wire.Request) {
	m, err := k.admit(string(req.Data))
	// If the manager has gone, the requests below fail too.
	_ = wire.NewConn(conn).WriteReply(wire.Reply{ID: req.ID, Failure: wire.FailureOf(err)})
	if err != nil {
		return
	}
	var last wire.StepState // the client's goroutine has it until that is done
	noteLaunch := sync.OnceFunc(func() { close(m.launched) })
	m.client, _ = wire.Dial(func() (io.ReadWriteCloser, error) { return conn, nil }, wire.Follower{
		Task: func(wire.TaskState) {},
		Step: func(step wire.StepState) {
			last = step
			if step.Launched {
				noteLaunch()
			}
			if step.Drained {
				_ = conn.Close()
			}
		},
	})
	_, _ = m.client.Follow(context.Background(), 0)
	close(m.connected)
	go k.tellOfTime(m)
	<-m.client.Done()
	noteLaunch()
	k.change(func() { k.removeMember(m, last) })
}

// tellOfTime lets a step warn its tasks before the job's time runs out. It begins with
// the time at admission, or a cut that came soon after would look as if it had come before.
func (k *Keeper) tellOfTime(m *member) {
	told := wire.StepState{Time: -1} // that there is no limit is news too
	k.mu.Lock()
	defer k.mu.Unlock()
	for now := m.jobThen; k.job.members[m]; now = k.step {
		if now.Time == told.Time && now.SuspendedAt == told.SuspendedAt && now.SuspendedFor == told.SuspendedFor {
			k.changed.Wait()
			continue
		}
		told = now
		req := wire.Request{Op: wire.OpJobTime, On: now.SuspendedAt == 0}
		if now.Time != 0 {
			req.Time = max(now.TimeLeft(k.now()), 1)
		}
		k.mu.Unlock()
		_ = m.client.Do(context.Background(), req) // fails only for a keeper that has gone
		k.mu.Lock()
	}
}

// jobTime is what a step's keeper has heard of its job's wall time.
type jobTime struct {
	left  time.Duration // 0 for no limit
	since time.Time     // zero while the job is suspended
	most  time.Duration // that was ever left
}

// heardOfJobTime needs mu.
func (k *Keeper) heardOfJobTime(req *wire.Request) {
	k.jobTime = jobTime{left: req.Time, most: max(k.jobTime.most, cmp.Or(req.Time, never))}
	if req.On {
		k.jobTime.since = time.Now()
	}
	k.rearmWarning()
}

func (k *Keeper) admit(name string) (*member, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.plan.Job == nil && !k.step.Launched:
		return nil, errors.New("its job's attendants are still joining")
	case !k.job.isOpen:
		return nil, wire.ErrStopping
	case k.step.SuspendedAt != 0:
		return nil, errors.New("its job is suspended")
	}
	m := &member{isMain: name == k.plan.Job.MainStep, jobThen: k.step, connected: make(chan struct{}), launched: make(chan struct{})}
	k.job.members[m] = true
	k.running++
	return m, nil
}

const mainStepIsOver = "its main step is over"

// removeMember needs mu.
func (k *Keeper) removeMember(m *member, last wire.StepState) {
	delete(k.job.members, m)
	k.running--
	if last.Planned {
		k.step.EndedSteps++
	}
	if m.isMain && (last.Planned || last.Drained) {
		k.job.hadMain = true
		k.endJob(mainStepIsOver)
	}
	k.checkMainStep()
}

// ask takes a step that is ending for one that has done as it was asked.
func (m *member) ask(ctx context.Context, req wire.Request) error {
	ready, giveUp := m.connected, ctx.Done()
	if req.Op == wire.OpSuspend && req.On {
		// Any later, the job would be frozen after its manager's caller was told otherwise.
		patience, cancel := context.WithTimeout(ctx, req.Time)
		defer cancel()
		ready, giveUp = m.launched, patience.Done()
	}
	select {
	case <-ready:
	case <-giveUp:
		return errors.New("a step of the job is still being started")
	}
	<-m.connected
	err := m.client.Do(ctx, req)
	if errors.Is(err, wire.ErrGone) || errors.Is(err, wire.ErrStopping) {
		return nil
	}
	return err
}

// askMembers makes a request of every step at once, and returns the first failure.
func (k *Keeper) askMembers(req wire.Request) error {
	k.mu.Lock()
	members := slices.Collect(maps.Keys(k.job.members))
	k.mu.Unlock()
	if len(members) == 0 {
		return nil
	}
	// A step gives up a freeze by itself, within about a second of the request's time.
	const margin = 4 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), min(max(req.Time, 0), time.Hour)+margin)
	defer cancel()
	errs := make([]error, len(members))
	var all sync.WaitGroup
	for i, m := range members {
		all.Go(func() { errs[i] = m.ask(ctx, req) })
	}
	all.Wait()
	return cmp.Or(errs...)
}

// suspendAll freezes a job with all its steps, or else leaves all of them running.
func (k *Keeper) suspendAll(patience time.Duration) error {
	if err := k.suspend(patience); err != nil {
		return err
	}
	if err := k.askMembers(wire.Request{Op: wire.OpSuspend, On: true, Time: patience}); err != nil {
		return errors.Join(err, k.resumeAll())
	}
	return nil
}

func (k *Keeper) resumeAll() error {
	return errors.Join(k.askMembers(wire.Request{Op: wire.OpSuspend}), k.resume())
}

// serveJob is a step's end of its connection to the keeper of its job.
func (k *Keeper) serveJob(conn io.ReadWriteCloser) {
	k.Serve(conn)
	k.change(func() {
		if !k.step.IsStopped() && k.step.EndedAt == 0 {
			k.stop(wire.Stop{State: "lost", Cause: "its job's keeper died"}, syscall.SIGTERM, k.plan.Grace)
		}
	})
}
