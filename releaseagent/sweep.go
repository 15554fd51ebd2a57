package releaseagent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jobstep/jobstep"
)

// SweepConfig configures [Agent.Sweep]. The zero value removes all that is stale.
type SweepConfig struct {
	// DryRun reports what would be removed, and changes nothing.
	DryRun bool
	// MinAge keeps a cgroup whose directory was made or changed more recently.
	// Unless it has had a chmod or chown, as cgroupacct's steps have, the kernel
	// dates it from when it last entered the inode cache, so it can seem younger.
	MinAge time.Duration
	// Keep protects a cgroup and all below it by returning true. step is zero
	// above the level of steps. It may run with the lock held, so it must be
	// quick and must not create, start or remove anything.
	Keep func(dir string, step jobstep.StepID) bool
	// IgnoreRecovery also removes the empty steps that are kept for recovery, and
	// with them their usage. It is for a manager that will never come back. The
	// steps of a live manager still stay.
	IgnoreRecovery bool
}

// Sweep removes every stale cgroup at or below dir, those that were never used
// included. dir may lie above the job hierarchies, up to the directory that holds
// the mount points; nothing outside them is touched. A dir that is gone is a
// success. Sweep carries on past a failure, and the report beside an error is true.
//
// Sweep lets go of the lock every 200 ms, and removes a job's own sub-cgroups
// without it. Past 128 levels or 4,096 bytes of path, a subtree goes or stays as a
// whole, and only its top is judged and reported.
//
// Jobs under a prefix that the agent does not know are kept as [UnknownPrefix]. If
// dir is such a prefix, or inside one, the error also matches [ErrRefused].
func (a *Agent) Sweep(ctx context.Context, dir string, cfg SweepConfig) (Report, error) {
	if cfg.MinAge < 0 {
		return Report{}, wrap("sweep", dir, fmt.Errorf("the minimum age %v is negative", cfg.MinAge))
	}
	var report Report
	targets, err := a.cgroupsAt(dir)
	for _, target := range targets {
		p := a.newPass(ctx, cfg, &report)
		route, arrived := p.reach(target)
		if arrived {
			last := route[len(route)-1]
			p.clear(last)
			p.reportUnknownPrefixes(last)
		}
		err = errors.Join(err, p.finish())
	}
	return report, wrap("sweep", dir, err)
}
