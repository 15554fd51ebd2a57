// Command oldsupervisor is a manager that uses only the supervisor's first API, so that
// check-upgrade can build it against that release and against this one.
//
//	oldsupervisor leave cgroups|proc DIR     start steps, and die while launching the last
//	oldsupervisor recover cgroups|proc DIR   take them over, end each in its own way, and check the records
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

const halfLaunchedTasks = 30

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	supervisor.KeepIfAsked()
	ctx, isLeaving, hasCgroups := context.Background(), os.Args[1] == "leave", os.Args[2] == "cgroups"
	check(os.Chdir(os.Args[3]))
	open := cgroupacct.OpenLinux
	if hasCgroups {
		open = cgroupacct.Open
	}
	node := must(open(cgroupacct.Config{}))
	sup := must(supervisor.Open(ctx, supervisor.Config{
		Node: node, StateDir: "state", With: []jobstep.Attendant{killer{isLeaving}},
		Store: func(context.Context, supervisor.Record) error {
			if isLeaving {
				return errors.New("the store is down")
			}
			return nil
		},
	}))
	if isLeaving {
		leave(ctx, sup, hasCgroups)
	}
	takeOver(ctx, sup, hasCgroups)
	check(errors.Join(sup.Close(), node.Close()))
}

// killer ends the manager as soon as the half-launched step has a task.
type killer struct{ isArmed bool }

func (killer) Name() string                { return "killer" }
func (killer) End(context.Context) error   { return nil }
func (killer) TaskExited(jobstep.TaskExit) {}

func (k killer) Attend(_ context.Context, step jobstep.AttendedStep) (jobstep.Attendance, error) {
	return killer{k.isArmed && step.ID.Job() == "half"}, nil
}

func (k killer) TaskStarted(jobstep.TaskStart) {
	if k.isArmed {
		check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
}

func leave(ctx context.Context, sup *supervisor.Supervisor, hasCgroups bool) {
	spec := func(job, script string) supervisor.Spec {
		spec := supervisor.Spec{
			ID: jobstep.MustStepID(job + ".0"), User: supervisor.CurrentUser(), Command: []string{"sh", "-c", script},
			Dir: ".", Output: "%j.out", OpenStdin: true, Time: time.Hour,
		}
		if hasCgroups {
			spec.Limits.Memory = 256 << 20
		}
		return spec
	}
	if _, err := sup.Run(ctx, spec("unstored", "exit 2")); err == nil {
		log.Panic("the store did not fail")
	}
	must(sup.Start(ctx, spec("signalled", "exec sleep 600")))
	must(sup.Start(ctx, spec("cancelled", "exec sleep 600")))
	typed := must(sup.Start(ctx, spec("typed", "read status; dd if=/dev/zero of=/dev/null bs=32M count=1; exit $status")))
	if hasCgroups {
		check(typed.Suspend(ctx))
	}
	half := spec("half", "echo $JOBSTEP_TASK")
	half.Tasks = halfLaunchedTasks
	must(sup.Start(ctx, half))
	log.Panic("the launch was not cut short")
}

func takeOver(ctx context.Context, sup *supervisor.Supervisor, hasCgroups bool) {
	steps := map[string]*supervisor.Step{}
	for _, step := range must(sup.Recover(ctx)) {
		steps[step.ID().Job()] = step
	}
	check(steps["signalled"].Signal(ctx, 0, syscall.SIGUSR1))
	steps["cancelled"].Cancel(syscall.SIGTERM, "upgraded")
	if hasCgroups {
		check(steps["typed"].Resume(ctx))
		check(steps["typed"].Suspend(ctx))
		check(steps["typed"].SetLimits(ctx, cgroupacct.Limits{Pids: 100}))
		check(steps["typed"].Resume(ctx))
	}
	check(steps["typed"].WriteInput(ctx, 0, []byte("5\n")))

	for job, want := range map[string]string{
		"unstored": "failed 2 []", "signalled": "failed 138 []", "cancelled": "cancelled 143 []", "typed": "failed 5 []", "half": "completed 0 []",
	} {
		record := must(steps[job].Wait(ctx))
		if got := fmt.Sprint(record.State, " ", record.Status(), " ", record.Incomplete); got != want {
			log.Panicf("step %s is %s, and not %s: %s", job, got, want, record)
		}
		peak, _ := record.Usage.Get(cgroupacct.MemoryPeak)
		isWhole := peak >= 30<<20 && (!hasCgroups || (record.Suspended > 0 && record.Limits.Memory == 256<<20))
		if job == "typed" && !isWhole {
			log.Panicf("step typed lacks its peak, its suspension or its limit: %+v", record)
		}
	}
	if lines := strings.Fields(string(must(os.ReadFile("half.out")))); len(lines) != halfLaunchedTasks {
		log.Panicf("the half-launched step's tasks printed %s", lines)
	}
}
