package keeper

import (
	"cmp"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/internal/printable"
	"golang.org/x/sys/unix"
)

// noticePatience is how long the line for the job's user may wait for a file or pipe.
const noticePatience = time.Second

// tellUser writes one line to the first task's error output, if we or the kernel have
// ended the step. A job that was killed has no other way to say why.
func (k *Keeper) tellUser() {
	k.mu.Lock()
	plan, stop, trouble := k.plan, k.step.Stop, k.step.Trouble
	hasOpened := len(k.started) > 0
	diedOfWarning := k.hasWarned && slices.ContainsFunc(k.started, func(t *task) bool {
		return t.state.HasStatus() && t.state.Exit.Status.Signal() == plan.Warning
	})
	k.mu.Unlock()
	// This is the order in which the manager judges.
	switch {
	case len(plan.Tasks) == 0: // a job, or a step that was never planned
		return
	case (stop.State == "" || stop.State == "failed") && slices.ContainsFunc(plan.Cgroups, hasOOMKills):
		stop = wire.Stop{State: "out_of_memory", Cause: wire.OutOfMemory}
	case stop.State == "" && trouble != "":
		stop = wire.Stop{State: "failed", Cause: trouble}
	case stop.State == "" && diedOfWarning:
		stop = wire.Stop{State: "failed", Cause: "a task did not handle " + unix.SignalName(plan.Warning) + ", the warning that its time was nearly up"}
	case stop.State == "":
		return
	}
	k.files.tell(plan, stop, hasOpened)
}

// Refuse writes that line for a step that gets no launch. It writes only to a file
// that the plan names, and empties none.
func Refuse(req *wire.Request) error {
	if req.Plan == nil || req.Stop == nil || len(req.Plan.Tasks) == 0 {
		return errors.New("a refusal needs a task and a cause")
	}
	new(taskFiles).tell(req.Plan, *req.Stop, true)
	return nil
}

func (f *taskFiles) tell(plan *wire.Plan, stop wire.Stop, hasOpened bool) {
	line := "jobstep: step " + plan.Step + " ended as " + stop.State + ": " + printable.String(stop.Cause) + "\n"
	written := make(chan struct{})
	go func() {
		defer close(written)
		_ = f.writeToError(plan, line, hasOpened) // the record has the same
	}()
	select {
	case <-written:
	case <-time.After(noticePatience):
	}
}

func (f *taskFiles) writeToError(plan *wire.Plan, line string, hasOpened bool) error {
	task := &plan.Tasks[0]
	name, otherwise := task.Error, f.given.Stderr
	if plan.Terminal && name != nil { // whose output is all stdout
		name = task.Output
	}
	o := opening{plan: plan, task: task, flags: syscall.O_NONBLOCK}
	if !hasOpened {
		o.empties = firstUses(map[string]bool{}, plan, task)
	}
	program := programOf(plan, task)
	return asUser(program.User, int(plan.Settings.Umask), func() error {
		out, err := f.openOutput(o, within(f.startDir, cmp.Or(program.Dir, ".")), name, otherwise)
		if err != nil || out.to == nil {
			return err
		}
		_, err = out.to.WriteString(line)
		return errors.Join(err, out.done())
	})
}
