package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// chooseMPI applies the site's MpiDefault where -mpi is not given. A site's file must not
// refuse steps that have no use for MPI, so a default that cannot be met is a warning.
func (o *options) chooseMPI() error {
	isPart := o.isGiven("first-task") || o.spec.TotalTasks > o.spec.Tasks
	if o.isGiven("mpi") {
		if o.spec.MPI.Protocol != supervisor.NoMPI && o.isGiven("first-task") && hasPeers() {
			return errors.New("-first-task: with -mpi, the launcher's PMI_RANK numbers the tasks")
		}
		if o.spec.MPI.Protocol != supervisor.NoMPI && (o.spec.FirstTask > 0 || o.spec.TotalTasks > o.spec.Tasks) && !hasPeers() {
			return errors.New("-mpi on several nodes needs a launcher that gives PMI_FD, such as srun --mpi=pmi2")
		}
		return nil
	}
	protocol, err := supervisor.ParseMPIProtocol(o.conf.Get("MpiDefault"))
	switch {
	case protocol != supervisor.NoMPI && (isPart || hasPeers()):
		err = errors.New("a step on several nodes takes -mpi")
	case protocol == supervisor.PMIx:
		_, err = supervisor.FindPMIx("")
	}
	if err != nil {
		log.Printf("going on without MpiDefault: %v", err)
		return nil
	}
	o.spec.MPI.Protocol = protocol
	return nil
}

// hasPeers reports whether a launcher has started steprun as one of several.
func hasPeers() bool { return os.Getenv("PMI_FD") != "" && os.Getenv("PMI_SIZE") != "1" }

// openMPI joins the stepruns that a launcher has started with this one, if there are any.
// Call leave with the step's outcome, once its record is written.
func (p *parts) openMPI(ctx context.Context, signals chan os.Signal) (leave func(supervisor.Record, error), err error) {
	leave = func(supervisor.Record, error) {}
	if p.resume {
		p.Exchange = withoutLauncher
	} else if err := p.prepareMPI(); err != nil {
		return leave, err
	}
	usesMPI := p.spec.MPI.Protocol != supervisor.NoMPI
	if p.resume {
		usesMPI = hasJoined(p.stateDir)
	}
	if !usesMPI || !hasPeers() {
		return leave, nil
	}
	ctx, stop := untilSignal(ctx, signals)
	defer stop()
	peers, err := openLauncher(ctx, p.stateDir, p.resume)
	if err != nil {
		return leave, fmt.Errorf("the launcher's PMI_FD: %w", err)
	}
	host, _ := os.Hostname() // the supervisor refuses an empty one
	p.Host, p.Exchange = cmp.Or(os.Getenv("SLURMD_NODENAME"), host), peers.exchange
	dismiss := func() {}
	if p.stateDir == "" { // so the step dies with steprun
		cause := []byte(p.Host + ": its steprun was killed")
		dismiss, err = startSentinel(peers.conn, publishRequest(failedName, cause), publishRequest(doneName(peers.rank), cause))
		warn(err)
	}
	leave = func(record supervisor.Record, err error) {
		dismiss()
		peers.leave(p.Host, record, err)
	}
	if p.resume {
		return leave, nil
	}
	return leave, p.layOut(ctx, peers)
}

// prepareMPI is for a new step.
func (o *options) prepareMPI() error {
	if o.stateDir != "" {
		_ = os.Remove(enteredPath(o.stateDir)) // that of an earlier step, if any
	}
	err := o.chooseMPI()
	if o.spec.MPI.Protocol != supervisor.NoMPI {
		// The ranks must not find our launcher, nor take themselves for its tasks.
		o.spec.Env = slices.DeleteFunc(o.spec.Env, isLaunchersVariable)
	}
	return err
}

// withoutLauncher lets -resume save the record of a step whose launcher has gone. If that
// still runs, it fails at its next barrier.
func withoutLauncher(ctx context.Context, round supervisor.Round) ([][]byte, error) {
	if round.Number == 0 && round.Need > 0 {
		<-ctx.Done()
	}
	return nil, fmt.Errorf("-resume lacks the PMI_FD that the step was started with: %w", supervisor.ErrNodeLost)
}

// untilSignal returns a context that a signal ends. The signal is then left in the channel for the step.
func untilSignal(parent context.Context, signals chan os.Signal) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	go func() {
		select {
		case first := <-signals:
			cancel(interruption{first.(syscall.Signal)})
			signals <- first
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

func isLaunchersVariable(variable string) bool {
	isSetting := strings.HasPrefix(variable, "PMIX_MCA_")
	return strings.HasPrefix(variable, "PMI_") || (strings.HasPrefix(variable, "PMIX_") && !isSetting)
}

// layOut learns how many tasks each steprun has, and numbers them in the launcher's order.
func (p *parts) layOut(ctx context.Context, peers *launcher) error {
	spec := &p.spec
	own := fmt.Appendf(nil, "%s %d %s %s", p.Host, spec.Tasks, spec.MPI.Protocol, spec.ID)
	all, err := peers.meet(ctx, own)
	if err != nil {
		return fmt.Errorf("join the other stepruns: %w", err)
	}
	isTaken := map[string]bool{}
	for i, text := range all {
		var node supervisor.MPINode
		var protocol supervisor.MPIProtocol
		var id string
		if _, err := fmt.Sscan(string(text), &node.Host, &node.Tasks, &protocol, &id); err != nil {
			return fmt.Errorf("the launcher's task %d says %.80q: %w", i, text, err)
		}
		if protocol != spec.MPI.Protocol || id != spec.ID.String() {
			return fmt.Errorf("%s runs step %s with -mpi %s; give every node the same -id and -mpi", node.Host, id, protocol)
		}
		if isTaken[node.Host] { // the launcher has put several on one node
			node.Host += fmt.Sprint("-", i)
		}
		if i < peers.rank {
			spec.FirstTask += node.Tasks
		}
		isTaken[node.Host], spec.MPI.Nodes = true, append(spec.MPI.Nodes, node)
	}
	return nil
}
