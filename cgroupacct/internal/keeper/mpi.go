package keeper

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/pmi"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"golang.org/x/sys/unix"
)

// pmixPatience is how long step-pmix may take to exit before it counts as a leftover.
const pmixPatience = 2 * time.Second

// mpiJob is a step's MPI job. A Keeper has it from the launch on, or never.
type mpiJob struct {
	*pmi.Job
	failure pmi.Failure // that stopped the step; under the Keeper's mu

	// These are for PMIx. The first two are set under forking, and envs before any task starts.
	pmixDir    string
	pmixExited chan struct{}
	envs       [][]string
}

// planMPI needs mu.
func (k *Keeper) planMPI() {
	if k.plan.MPI != nil {
		k.mpi = &mpiJob{Job: pmi.NewJob(k.plan.MPI.Layout, k.failMPI)}
	}
}

// currentMPI returns nil for a step without MPI, or without a plan as yet.
func (k *Keeper) currentMPI() *mpiJob {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.mpi
}

// failMPI kills the ranks without a grace, since they can do nothing but wait. A step
// that is being ended for another reason keeps its cause and its grace.
func (k *Keeper) failMPI(failure pmi.Failure) {
	k.change(func() {
		if k.step.IsStopped() || k.step.EndedAt != 0 {
			return
		}
		if failure.Rank != pmi.NoRank {
			k.step.Culprit = &failure.Rank
		}
		k.mpi.failure = failure
		k.stop(wire.Stop{State: "failed", Cause: failure.Cause}, syscall.SIGKILL, 0)
	})
}

// rankExited comes before the exit counts, which could otherwise complete the step. A
// rank that has aborted waits to be killed, and gets the status that it asked for.
func (k *Keeper) rankExited(t *task, exit *wire.Exit) {
	if k.mpi == nil {
		return
	}
	number := t.plan.Task
	how := wire.TaskState{Task: number, Exit: exit}.DescribeExit()
	k.mpi.Exited(number, strings.TrimPrefix(how, fmt.Sprintf("task %d ", number)))
	k.mu.Lock()
	defer k.mu.Unlock()
	if failure := k.mpi.failure; failure.IsAbort && failure.Rank == number {
		exit.Status = syscall.WaitStatus(failure.Code&0xff) << 8
	}
}

// connectRank gives a task what it needs to find the others.
func (k *Keeper) connectRank(t *task, program *spawn.Program, s *streams) error {
	switch {
	case k.mpi == nil:
		return nil
	case k.plan.MPI.PMIx != nil:
		// The job's own settings of Open MPI win over ours, but not an outer launcher's addresses.
		env := k.mpi.envs[t.plan.Task-k.plan.Tasks[0].Task]
		addresses := slices.DeleteFunc(slices.Clone(env), func(variable string) bool { return strings.HasPrefix(variable, "OMPI_") })
		program.Env = slices.Concat(env, program.Env, addresses)
		return nil
	}
	socket, env, err := k.mpi.Connect(t.plan.Task)
	if err != nil {
		s.closeTaskEnds()
		s.close()
		return fmt.Errorf("connect task %d to PMI: %w", t.plan.Task, err)
	}
	program.Socket, program.Env, s.rank = socket, append(program.Env, env...), socket
	return nil
}

// startPMIx returns once step-pmix serves the ranks, if the step needs that.
func (k *Keeper) startPMIx(ctx context.Context) error {
	if k.mpi == nil || k.plan.MPI.PMIx == nil {
		return nil
	}
	fd, err := unix.MemfdCreate("step-pmix.log", unix.MFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	log := os.NewFile(uintptr(fd), "step-pmix.log")
	defer log.Close()
	child, err := k.forkPMIx(ctx, log)
	if err == nil {
		err = child.AwaitExec()
	}
	if err == nil {
		k.mpi.envs, err = k.mpi.SetUpPMIx(k.mpi.pmixDir)
	}
	if err == nil {
		return nil
	}
	// The loader's complaint about a missing library is only here.
	words := make([]byte, 200)
	if n, _ := log.ReadAt(words, 0); n > 0 {
		err = fmt.Errorf("%w; it printed %q", err, words[:n])
	}
	return fmt.Errorf("start %s: %v", k.plan.MPI.PMIx, err) //nolint:errorlint // an exec.Error stands for a job's program
}

// forkPMIx puts step-pmix in the first task's cgroups. The job's user can make it run
// anything, so it must not be outside the step's limits.
func (k *Keeper) forkPMIx(ctx context.Context, log *os.File) (spawn.Child, error) {
	k.forking.Lock()
	defer k.forking.Unlock()
	socket, err := k.mpi.ConnectPMIx()
	if err != nil {
		return spawn.Child{}, err
	}
	defer socket.Close()
	program := programOf(k.plan, &wire.TaskPlan{Task: k.plan.Tasks[0].Task})
	program.Path, program.Args = string(k.plan.MPI.PMIx), []string{"step-pmix", pmi.PMIxFlag}
	program.Dir, program.Socket, program.Streams[2] = "/", socket, log
	exited := make(chan struct{})
	child, err := k.processes.Start(ctx, wire.WholeStep, program, func(wire.Exit) { close(exited) })
	if err == nil {
		k.mpi.pmixDir, k.mpi.pmixExited = fmt.Sprintf("/dev/shm/jobstep-pmix-%016x", rand.Uint64()), exited
	}
	return child, err
}

// closeMPI lets step-pmix exit once the tasks have ended, so that it is no leftover. Ranks
// that are about to be killed keep their server, or MPICH would return from MPI_Abort.
func (k *Keeper) closeMPI() {
	k.mu.Lock()
	job, isOver := k.mpi, k.tasksHaveEnded() && k.step.SuspendedAt == 0
	k.mu.Unlock()
	if job == nil || !isOver {
		return
	}
	job.Close()
	k.awaitFork()
	if job.pmixExited != nil {
		select {
		case <-job.pmixExited:
		case <-time.After(pmixPatience):
		}
	}
}

// endMPI is for a step without processes. It removes what a step-pmix that was killed could not.
func (k *Keeper) endMPI() {
	job := k.currentMPI()
	if job == nil {
		return
	}
	job.Close()
	k.change(func() { k.step.Rounds = job.Rounds() })
	k.awaitFork()
	if job.pmixDir != "" {
		user := programOf(k.plan, &k.plan.Tasks[0]).User
		_ = asUser(user, int(k.plan.Settings.Umask), func() error { return os.RemoveAll(job.pmixDir) }) // the user may have made that impossible
	}
}

var errNoMPI = errors.New("the step is no MPI job")

// awaitRound may be asked before the launch.
func (k *Keeper) awaitRound(id uint64) wire.Reply {
	k.mu.Lock()
	for !k.step.Planned && !k.step.Launched {
		k.changed.Wait()
	}
	job := k.mpi
	k.mu.Unlock()
	if job == nil {
		return wire.Reply{ID: id, Failure: wire.FailureOf(errNoMPI)}
	}
	round, part, err := job.Await()
	return wire.Reply{ID: id, Round: round, Data: part, Failure: wire.FailureOf(err)}
}

func (k *Keeper) deliverRound(req *wire.Request) error {
	job := k.currentMPI()
	if job == nil {
		return errNoMPI
	}
	job.Deliver(req.Round, req.Parts)
	return nil
}
