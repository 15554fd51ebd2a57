package cgroupacct

import (
	"context"
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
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
		return nil, fmt.Errorf("cgroupacct: %w: %w", failure.Unsupported("/proc cannot be read"), err)
	}
	table.Sharing = cfg.site.sharing
	table.Budget = cgroupfs.NewBudget(0)
	table.Budget.OpenReserve()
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
	l := cfg.Limits
	if cfg.OOMKillsStep || l.CPUQuota > 0 || l.Pids > 0 || len(l.HugePages)+len(l.AllowDevices)+len(l.DenyDevices) > 0 {
		return nil, lacksCgroups(d)
	}
	if l.Memory > 0 {
		return nil, failure.Unsupported(d.Name() + " cannot enforce a memory limit; that takes cgroups")
	}
	if len(l.CPUs)+len(l.MemoryNodes) > 0 {
		return nil, failure.Unsupported(d.Name() + " cannot confine tasks to CPUs or memory nodes; that takes cgroups")
	}
	return d.table.NewGroup(d.measures, cfg.OOMScoreAdjust), nil
}

func (d procDriver) Close() error {
	d.table.Budget.CloseReserve()
	return nil
}
