package cgroupacct

import (
	"context"
	"fmt"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Open returns a Node that accounts with cgroups, in whichever layout the mount
// table shows. Where they are missing or cannot be written, the error says why
// and matches [errors.ErrUnsupported]. If we know a remedy, it is a [HostError].
//
// On v2 a cgroup that has processes cannot hand controllers down. If the caller
// is alone in the cgroup above the prefix, it moves itself into a leaf named
// "jobstep.manager" until Close. It never moves another process.
//
// It refuses a prefix inside a unit that systemd has not delegated, even as
// root; see [Config.SystemdScope].
func Open(cfg Config) (*Node, error) { return OpenContext(context.Background(), cfg) }

// OpenContext is [Open] with a context for its waits: for systemd, and for the
// lock on each hierarchy. The Node outlives ctx.
func OpenContext(ctx context.Context, cfg Config) (*Node, error) {
	driver, err := hierarchy.Open(ctx, cfg.forHierarchy())
	if err != nil {
		return nil, fmt.Errorf("cgroupacct: %w", typed(err))
	}
	node := NewNode(cgroupDriver{driver}, cfg)
	node.cgroups = driver
	return node, nil
}

func (c Config) forHierarchy() hierarchy.Config {
	return hierarchy.Config{
		Prefix: c.Prefix, KeepForRecovery: c.KeepForRecovery, SystemdScope: c.SystemdScope,
		Controllers: strings.Fields(c.Controllers), LockTimeout: c.LockTimeout, MaxOpenFiles: c.MaxOpenFiles, FS: c.FS, Logger: c.Logger,
		Details: c.Details, Reclaim: limit.Reclaim{SoftLimits: c.site.constrainRAM == yes, Swappiness: c.site.swappinessInForce()},
	}
}

// cgroupGroup is a [Group] with what only cgroups can do, by what each caller needs.
type cgroupGroup interface {
	Dir() (dir string, ok bool)
	freezer
	limiter
	oomWatcher
	hierarchy.JobMember
}

type freezer interface {
	Suspend(ctx context.Context) error
	Resume() error
	Suspended() (bool, error)
}

type limiter interface {
	SetLimits(ctx context.Context, limits limit.Limits) error
	ReadControl(name string) (string, error)
	WriteControl(name, value string) error
}

type oomWatcher interface {
	NotifyOOM(wake syncx.Wakeup) (stop func())
	OOMKillsStep() bool
}

// A step asks for these at run time, so a missing method would go unnoticed.
var _ interface {
	cgroupGroup
	detailedGroup
	TaskSignaller
	ExitObserver
	EmptyChecker
} = (*hierarchy.Group)(nil)

// cgroupDriver makes the job hierarchy a [Driver] and a [Recoverer].
type cgroupDriver struct{ hierarchy *hierarchy.Driver }

func (d cgroupDriver) Name() string { return "jobacct_gather/cgroup" }

func (d cgroupDriver) Create(ctx context.Context, id jobstep.StepID, cfg StepConfig) (Group, error) {
	group, err := d.hierarchy.Create(ctx, id, hierarchy.StepConfig{
		UID: cfg.UID, LeaderJob: cfg.LeaderJob, Limits: cfg.Limits.forHierarchy(),
		OOMKillsStep: cfg.OOMKillsStep, OOMScoreAdjust: cfg.OOMScoreAdjust,
	})
	if err != nil {
		return nil, err
	}
	return group, nil
}

func (d cgroupDriver) Recover(ctx context.Context) ([]RecoverableGroup, error) {
	return d.recoverWhere(ctx, func(jobstep.StepID) bool { return true })
}

func (d cgroupDriver) recoverWhere(ctx context.Context, wanted func(jobstep.StepID) bool) ([]RecoverableGroup, error) {
	found, err := d.hierarchy.Recover(ctx, wanted)
	groups := make([]RecoverableGroup, len(found))
	for i, group := range found {
		groups[i] = group
	}
	return groups, err
}

func (d cgroupDriver) Close() error { return d.hierarchy.Close() }
