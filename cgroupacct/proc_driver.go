package cgroupacct

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// OpenLinux returns a Node that accounts through /proc and rusage, and needs no
// privilege. Of cfg it uses KillTimeout.
//
// It enforces no limit and measures neither page cache nor OOM kills. Memory is
// the sum of the processes' resident pages, and its peak a sampled one. It
// follows a task's processes by descent and by a variable that it adds to their
// environment, JOBSTEP_TRACK; one that sheds both between two samples escapes.
func OpenLinux(cfg Config) (*Node, error) { return openProcNode(cfg, true) }

func openProcNode(cfg Config, measures bool) (*Node, error) {
	table, err := proctree.Open()
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: %w: %w", unsupported("/proc cannot be read"), err)
	}
	return NewNode(procDriver{table, measures}, cfg), nil
}

type procDriver struct {
	table    *proctree.Table
	measures bool
}

func (d procDriver) Name() string {
	if d.measures {
		return "jobacct_gather/linux"
	}
	return "jobacct_gather/none"
}

func (d procDriver) Create(_ context.Context, _ jobstep.StepID, cfg StepConfig) (Group, error) {
	if cfg.MemoryLimit > 0 {
		return nil, unsupported(d.Name() + " cannot enforce a memory limit; that takes cgroups")
	}
	if cfg.hasCpuset() {
		return nil, unsupported(d.Name() + " cannot confine tasks to CPUs or memory nodes; that takes cgroups")
	}
	return procGroup{d.table.NewStep(), d.measures}, nil
}

func (procDriver) Close() error { return nil }

type procGroup struct {
	step     *proctree.Step
	measures bool
}

func (g procGroup) Start(_ context.Context, task int, cmd *exec.Cmd) error {
	return g.step.Start(task, cmd)
}

func (g procGroup) Attach(_ context.Context, task, pid int) error {
	if err := checkAdoptable(cgroupfs.Host{}, pid); err != nil {
		return err
	}
	return g.step.Attach(task, pid)
}

func (g procGroup) Exited(task int, state *os.ProcessState) { g.step.Exited(task, state) }

func (g procGroup) Sample(task int, usage *jobstep.Usage) error {
	if !g.measures {
		return nil
	}
	totals, err := g.step.Measure(task)
	if err != nil {
		return err
	}
	usage.Set(MemoryCurrent, totals.Resident)
	usage.Set(MemoryPeak, totals.Peak)
	usage.Set(MemoryPeakIsSampled, 1)
	usage.Set(MemoryRSS, totals.Anonymous)
	usage.Set(MemoryShared, totals.Shared)
	usage.Set(MemorySwap, totals.Swap)
	usage.Set(MajorFaults, totals.MajorFaults)
	usage.Set(CPUUser, uint64(totals.User))
	usage.Set(CPUSystem, uint64(totals.System))
	return nil
}

func (g procGroup) Signal(_ context.Context, signal syscall.Signal) error {
	_, err := g.step.Signal(signal)
	return err
}

func (g procGroup) Empty() (bool, error) {
	pids, err := g.step.Signal(0)
	if len(pids) > 0 {
		return false, nil // even one that we may not signal
	}
	return err == nil, err
}

func (g procGroup) Kill(ctx context.Context) error {
	for pause := (cgroupfs.Backoff{Max: 50 * time.Millisecond}); ; {
		pids, err := g.step.Kill()
		if len(pids) == 0 {
			return err
		}
		if waitErr := pause.Wait(ctx); waitErr != nil {
			return survivorsError(pids, os.ReadFile, errors.Join(waitErr, err))
		}
	}
}

func (procGroup) Remove(context.Context) error { return nil }

func (g procGroup) Close() error {
	g.step.Close()
	return nil
}
