package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"reflect"
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/attend"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/statedir"
)

// effects carries out what package life decides. Nothing else touches a step's
// cgroups, its state, its keeper or the store.
//
// It needs no lock. The actions that block take turns, and what others read of it is
// set before the step is published or its attendants join.
type effects struct {
	sup  *Supervisor
	step *Step

	spec Spec       // zero for a step that was taken over
	plan *wire.Plan // until it is sent

	dir        *statedir.Dir    // nil without a state directory
	cgroup     *cgroupacct.Step // nil if it had gone when the step was taken over
	kept       kept.Step        // nil then too, and for a user's driver
	keeper     keeperLink
	attendants *attend.Group
	peers      peerLink

	report cgroupacct.Report
	record Record
}

// do carries out an action that blocks.
func (e *effects) do(setUp, storing context.Context, effect life.Effect) (d life.Done) {
	state := effect.State
	switch effect.Action {
	case life.Save:
		d = e.save(state, effect.Durable)
	case life.Contain:
		d = e.contain(setUp)
		e.tellOfRefusal(setUp, d.Err)
	case life.StartKeeper:
		d = e.startKeeper(setUp)
		e.tellOfRefusal(setUp, d.Err)
	case life.Attend:
		d.Err = e.attend(setUp, state, effect.Again)
		e.tellOfRefusal(setUp, d.Err)
	case life.Listen:
		if d.Err = e.listen(setUp); d.Err == nil {
			d.Err = e.joinPeers(state)
		}
	case life.Launch:
		d.Err = e.launch(state)
	case life.Connect:
		d = e.connect(setUp, state)
	case life.Reclaim:
		d = e.reclaim(setUp, state, effect.KeeperLives)
	case life.Account:
		e.account(effect.News, state, effect.Launched)
	case life.Pause:
		d.Err = e.pause(e.step.contextOf(effect.Wish), state, true)
	case life.MatchPause:
		d.Err = e.pause(context.Background(), state, effect.Suspend)
	case life.Freeze:
		d.Err = e.freeze(effect.Wish)
	case life.Limit:
		d = e.limit(effect.Wish, state)
	case life.Deposit:
		d.Err = e.deposit(state)
	case life.Collect:
		d.Err = e.collect(storing, state)
	case life.Read:
		d = e.read(state)
	case life.Conclude:
		e.leavePeers(state)
		d.Err = e.conclude(state)
	case life.Summarize:
		d = e.summarize(state, effect.Verdict)
	case life.SaveRecord:
		d = e.saveRecord(state)
	case life.Dismiss:
		d.Death = e.keeper.dismiss(!effect.KeeperLives, e.dir)
		e.endJobAfterMainStep(state)
	case life.Store:
		d.Err = e.store(storing)
	case life.End:
		e.peers.telling.Wait()
		d.Err = e.dismissAttendants(false)
	case life.Remove:
		d.Err = e.remove()
	case life.Detach:
		d.Err = e.dismissAttendants(true)
	}
	d.At, d.Incomplete = e.timeOf(state), append(d.Incomplete, e.attendants.Incomplete()...)
	return d
}

// tellOfRefusal spares the files of a step that exists already, and those of one whose caller has left.
//
// It starts a keeper for this alone, since the step may have none. The manager itself
// must not wait on a job's storage, and sees another /tmp than some jobs.
func (e *effects) tellOfRefusal(ctx context.Context, why error) {
	if why == nil || e.plan == nil || len(e.plan.Tasks) == 0 || e.plan.Tasks[0].Error == nil || ctx.Err() != nil || errors.Is(why, fs.ErrExist) {
		return
	}
	plan, stop := *e.plan, wire.FailedStart(why)
	plan.Tasks = plan.Tasks[:1]
	refusal := wire.Request{Op: wire.OpRefuse, Plan: &plan, Stop: &stop}
	if e.sup.keeper == nil {
		_ = keeper.Refuse(&refusal) // the caller gets the same words
		return
	}
	ctx, cancel := context.WithTimeout(ctx, keeperPatience)
	defer cancel()
	var teller keeperLink
	defer teller.close() // which ends it
	if err := teller.spawn(ctx, e.sup.keeper, birth{id: e.step.id, enter: e.enterScratch()}, nil); err == nil {
		_ = teller.client.Do(ctx, refusal)
	}
}

func (e *effects) timeOf(state life.Saved) time.Time {
	if state.Boot != e.sup.boot {
		return time.Now().UTC()
	}
	return time.Unix(0, state.Clock.Now()).UTC()
}

func (e *effects) warn(err error) {
	if err != nil {
		e.sup.cfg.Logger.Warn(err.Error(), "step", e.step.id)
	}
}

// warned is for a failure that perhaps no caller will see.
func (e *effects) warned(action string, err error) error {
	if err != nil {
		err = fmt.Errorf("%s: %w", action, err)
		e.warn(err)
	}
	return err
}

func (e *effects) save(state life.Saved, durable bool) (d life.Done) {
	if e.dir == nil {
		if e.dir, d.Err = e.sup.states.Create(state.ID); d.Err != nil {
			return d
		}
	}
	d.Attendants, d.Accounting = e.attendants.States(state.Attendants), e.accounting(state)
	state.Attendants, state.Accounting, state.SavedAt = d.Attendants, d.Accounting, e.timeOf(state)
	d.Err = e.warned("save the state", e.dir.Write(state, durable))
	return d
}

// accounting returns the state of the cgroups, or else the earlier one.
func (e *effects) accounting(state life.Saved) []byte {
	if e.cgroup == nil {
		return state.Accounting
	}
	data, err := e.cgroup.State()
	if e.warn(err); err != nil {
		return state.Accounting
	}
	return data
}

func (e *effects) contain(ctx context.Context) (d life.Done) {
	step, err := e.sup.cfg.Node.Create(ctx, e.spec.ID, cgroupacct.StepConfig{
		UID: e.spec.User.UID, LeaderJob: e.spec.LeaderJob, Limits: e.spec.Limits, OOMKillsStep: e.spec.OOMKillsStep,
		OOMScoreAdjust: e.spec.OOMScoreAdjust,
	})
	if err != nil {
		return life.Done{Err: err}
	}
	d.CgroupDir, _ = step.Dir()
	d.Err = e.use(step)
	return d
}

func (e *effects) use(step *cgroupacct.Step) error {
	e.cgroup, e.kept = step, kept.Of(step)
	switch {
	case e.dir == nil:
		return nil
	case e.kept == nil:
		return fmt.Errorf("a driver of your own cannot have a keeper, so no StateDir: %w", errors.ErrUnsupported)
	}
	return e.kept.KeepForRecovery()
}

func (e *effects) startKeeper(ctx context.Context) (d life.Done) {
	files := keeper.Files{Stdin: e.spec.Stdin, Stdout: e.spec.Stdout, Stderr: e.spec.Stderr}
	var err error
	if e.spec.asJob != nil && e.kept == nil {
		return life.Done{Err: fmt.Errorf("a driver of your own cannot have a keeper, so no job: %w", errors.ErrUnsupported)}
	}
	if e.sup.keeper == nil || e.kept == nil {
		if e.spec.MPI.Protocol == PMIx {
			return life.Done{Err: errPMIxNoKeeper}
		}
		err = e.keeper.startInProcess(&ownChildren{step: e.cgroup, hasCgroups: e.sup.hasCgroups()}, files, e.step)
	} else {
		err = e.spawnKeeper(ctx, files)
		e.kept.LeaveFreezingTo(e.keeper.freezeBriefly)
	}
	if d.Keeper, d.Err = e.keeper.process, err; err == nil {
		e.sup.publish(e.step)
	}
	return d
}

func (e *effects) attend(ctx context.Context, state life.Saved, again bool) error {
	cfg, own := e.sup.cfg, e.spec.With
	if state.IsJob() {
		cfg.With = cfg.WithJobs
	}
	if e.plan == nil && cfg.WithRecovered != nil {
		own = cfg.WithRecovered(publicOf(state))
	}
	step := jobstep.AttendedStep{
		ID: state.ID, User: publicOf(state).User, Host: cfg.Host, Tasks: state.Numbers(), Terminal: state.Terminal,
		Start: state.Start, Accounting: cfg.Node, Recovered: again,
		Pids: func(int) ([]int, error) { return nil, nil },
	}
	if e.cgroup != nil {
		step.CgroupDir, _ = e.cgroup.Dir()
		step.Pids = e.cgroup.Pids
	}
	saved := attend.Saved{States: state.Attendants}
	if e.dir != nil {
		saved.WriteCheckpoint = e.dir.WriteCheckpoint
	}
	if again && state.Boot == e.sup.boot {
		saved.ReadCheckpoint = e.dir.ReadCheckpoint
	}
	err := e.attendants.Join(ctx, slices.Concat(cfg.With, own), step, control{e.step}, saved)
	if err == nil && e.plan != nil {
		var size planSize
		err = e.attendants.PrepareTasks(ctx, step.Tasks, func(i int, env []string) error {
			err := size.add(env...)
			e.plan.Tasks[i].Env = append(e.plan.Tasks[i].Env, texts(env)...)
			return err
		})
	}
	if failure, ok := errors.AsType[*attend.Error](err); ok {
		return (*AttendantError)(failure)
	}
	return err
}

func (e *effects) listen(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 6*keeperPatience) // as for its start, since a failure ends the step
	defer cancel()
	if e.keeper.isGone() {
		return nil
	}
	err := e.attendants.Listen(ctx, e.source())
	if errors.Is(err, wire.ErrGone) || provesKeeperGone(err) {
		return nil // the step is lost, and they are told so
	}
	return err
}

func (e *effects) source() attend.Source {
	return attend.Source{Dial: e.keeper.dial, Started: e.tell, Exit: e.exitOf}
}

func (e *effects) exitOf(task wire.TaskState) jobstep.TaskExit {
	if !task.HasStatus() {
		return jobstep.TaskExit{Task: task.Task}
	}
	var usage jobstep.Usage
	if task.Exit.Status != 0 && e.cgroup != nil {
		_ = e.cgroup.Sample(task.Task, &usage) // the last reading reports any failure
	}
	kills, _ := usage.Get(cgroupacct.OOMKills)
	return jobstep.TaskExit{Task: task.Task, Known: true, Status: task.Exit.Status, OutOfMemory: kills > 0}
}

// launch cannot be cut short by its caller, since nobody could tell whether the plan had arrived.
func (e *effects) launch(state life.Saved) (err error) {
	ctx, plan := context.Background(), e.plan
	if plan == nil {
		plan = e.restOfPlan(state)
	}
	e.plan = nil
	if e.cgroup == nil {
		return errors.New("its cgroups were removed before its tasks had started")
	}
	plan.Observed, plan.Clock, plan.KillTimeout = e.attendants.ObservesOutput(), state.Clock, time.Minute
	e.borrowOwnUser(plan)
	if e.kept != nil {
		if err := e.place(ctx, plan); err != nil {
			return err
		}
	}
	if e.dir != nil {
		if plan.Deposit, err = statedir.Encode(state); err != nil {
			return err
		}
	}
	if !e.keeper.client.IsVersion1() { // which answers only when its tasks have started
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, 6*keeperPatience, life.ErrKeeperSilent)
		defer cancel()
	}
	err = e.keeper.client.Do(ctx, wire.Request{Op: wire.OpLaunch, Plan: plan})
	return cmp.Or(context.Cause(ctx), err)
}

// restOfPlan names the tasks that a keeper of version 1 has yet to start.
func (e *effects) restOfPlan(state life.Saved) *wire.Plan {
	started := map[int]bool{}
	for _, task := range e.step.Status().Tasks {
		started[task.Task] = true
	}
	plan := new(wire.Plan)
	for _, task := range state.Numbers() {
		if !started[task] {
			plan.Tasks = append(plan.Tasks, wire.TaskPlan{Task: task})
		}
	}
	return plan
}

func (e *effects) place(ctx context.Context, plan *wire.Plan) error {
	numbers := make([]int, len(plan.Tasks))
	for i, task := range plan.Tasks {
		numbers[i] = task.Task
	}
	places, err := e.kept.Place(ctx, numbers)
	plan.Cgroups, plan.Freezer, plan.KillTimeout = places.Cgroups, places.Freezer, e.kept.KillTimeout()
	for i := range plan.Tasks {
		plan.Tasks[i].Env = append(plan.Tasks[i].Env, texts(places.Env[numbers[i]])...)
	}
	return err
}

func (e *effects) account(news []wire.TaskState, state life.Saved, isLaunched bool) {
	if e.kept == nil {
		return
	}
	for _, task := range news {
		if state.Boot != e.sup.boot { // where its pid and start time may be another's
			task.Process = proc.Process{}
		}
		e.tell(task)
	}
	e.kept.Emptied(state.Step.Outcome)
	if isLaunched {
		e.kept.Launched()
	}
}

func (e *effects) tell(task wire.TaskState) {
	news := kept.Task{Number: task.Task, First: task.Process, Orphans: task.Orphans}
	if task.Exit != nil {
		news.Rusage = &task.Exit.Rusage
	}
	if e.kept != nil {
		e.kept.Tell(news)
	}
}

// pause freezes in the place of a keeper that cannot: one of version 1, or
// one on a fake tree.
func (e *effects) pause(ctx context.Context, state life.Saved, on bool) error {
	if !state.Step.Freezes && e.cgroup != nil {
		isFrozen, err := e.cgroup.Suspended()
		switch {
		case err != nil || isFrozen == on:
		case on:
			err = e.cgroup.Suspend(ctx)
		default:
			err = e.cgroup.Resume(ctx)
		}
		if err != nil {
			return err
		}
	}
	e.attendants.SetSuspended(on)
	return nil
}

func (e *effects) freeze(wish life.Wish) error {
	ctx := e.step.contextOf(wish)
	if err := ctx.Err(); err != nil {
		return err
	}
	wish.Request.Time = time.Minute
	if deadline, has := ctx.Deadline(); has {
		wish.Request.Time = time.Until(deadline)
	}
	// The keeper gives up by itself, and the step must know which way it went.
	ctx, cancel := context.WithTimeout(context.Background(), min(wish.Request.Time, time.Hour)+keeperPatience)
	defer cancel()
	return e.keeper.client.Do(ctx, wish.Request)
}

func (e *effects) limit(wish life.Wish, state life.Saved) (d life.Done) {
	ctx := e.step.contextOf(wish)
	if err := ctx.Err(); err != nil || e.cgroup == nil {
		return life.Done{Err: errors.Join(err, wire.ErrStopping)}
	}
	// The accounting of a state of version 1 lacks its limits.
	if none := (cgroupacct.Limits{}); reflect.DeepEqual(e.cgroup.Limits(), none) && !reflect.DeepEqual(state.Limits, none) {
		e.warn(e.cgroup.SetLimits(ctx, state.Limits))
	}
	d.Err = e.cgroup.SetLimits(ctx, *wish.Limits)
	d.Limits = e.cgroup.Limits()
	return d
}

func (e *effects) deposit(state life.Saved) error {
	data, err := statedir.Encode(state)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
	defer cancel()
	return e.keeper.client.Do(ctx, wire.Request{Op: wire.OpDeposit, Data: data})
}

// ask makes a request that needs nothing of the manager.
func (e *effects) ask(wish life.Wish) error {
	ctx, request := e.step.contextOf(wish), wish.Request
	if request.Op == wire.OpStop {
		// A keeper that is only slow must not cost the job its grace.
		ctx, cancel := context.WithTimeoutCause(context.Background(), min(request.Grace, 24*time.Hour)+keeperPatience, life.ErrKeeperSilent)
		defer cancel()
		return errors.Join(e.keeper.client.Do(ctx, request), context.Cause(ctx))
	}
	if request.Op == wire.OpSignal && !request.FirstOnly && e.keeper.client.IsVersion1() && e.cgroup != nil {
		return e.cgroup.SignalTask(ctx, request.Task, request.Signal)
	}
	return e.keeper.client.Do(ctx, request)
}
