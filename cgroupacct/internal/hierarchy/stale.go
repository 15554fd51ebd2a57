package hierarchy

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

func inTheWay(step cgroupfs.Cgroup, reason string) error {
	return fmt.Errorf("%w: %s %s", failure.ErrStepExists, step.Dir, reason)
}

// clearStale removes an old cgroup of a new step's name, if an agent would. Its
// job chose its size, so that is done under a claim and not under the lock.
func (d *Driver) clearStale(ctx context.Context, t *tree, step cgroupfs.Cgroup) error {
	if !cgroupfs.Exists(d.sys, step.Dir) {
		return nil
	}
	var release func()
	err := t.lock.Do(ctx, func() (err error) {
		release, err = d.claims.Claim(step)
		return err
	})
	if errors.Is(err, cgroupfs.ErrClaimed) {
		return inTheWay(step, "belongs to a live manager")
	}
	if err != nil {
		return cgroupfs.IgnoreGone(err)
	}
	defer release()

	info, err := d.sys.Stat(step.Dir)
	if err != nil {
		return cgroupfs.IgnoreGone(err)
	}
	if info.Mode&cgroupfs.KeepMode != 0 {
		return inTheWay(step, "is kept for recovery; recover and remove it, or choose another id")
	}
	populated, err := cgroupfs.Populated(d.sys, step)
	if err != nil {
		return err
	}
	if populated {
		return inTheWay(step, "still has processes; recover and remove it, or choose another id")
	}
	return cgroupfs.RemoveTree(ctx, d.sys, step.Dir)
}
