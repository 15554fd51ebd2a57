package control

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Kill returns once no process is left, or names them when ctx ends.
func (ps *Processes) Kill(ctx context.Context) error {
	pause := syncx.Backoff{Max: 50 * time.Millisecond}
	for {
		populated, err := ps.killOnce(ctx)
		if errkind.OutOfDescriptors(err) {
			// Others have borrowed the whole reserve, and will give it back.
			if waitErr := pause.Wait(ctx); waitErr != nil {
				return errors.Join(err, waitErr)
			}
			continue
		}
		if err != nil || !populated {
			return err
		}
		if err := pause.Wait(ctx); err != nil {
			found, _ := ps.list()
			return failure.Survivors(found.pids(), ps.sys.ReadFile, err)
		}
	}
}

// killOnce reports whether there was anything to kill.
func (ps *Processes) killOnce(ctx context.Context) (populated bool, err error) {
	cgroups := ps.step.Cgroups()
	for _, c := range cgroups {
		if !c.V2 {
			continue
		}
		populated, err = cgroupfs.Populated(ps.sys, c)
		if err != nil {
			return false, err
		}
		if !populated && len(cgroups) == 1 {
			return ps.killEscaped()
		}
		// Linux 5.14 has this file, which misses no process that is forking.
		if populated && ps.sys.WriteFile(c.File("cgroup.kill"), "1") == nil {
			_, _ = ps.killEscaped() // the round that finds the cgroups empty reports any failure
			return true, nil
		}
	}
	found, err := ps.list()
	if len(found.pids()) == 0 {
		return populated, err
	}
	return true, errors.Join(ps.Signal(ctx, syscall.SIGKILL), ps.freezer.thawBelow())
}

// killEscaped is for cgroups that are empty or have been killed. It does not list
// them, since a second SIGKILL does no harm to a command that is inside.
func (ps *Processes) killEscaped() (found bool, err error) {
	escaped, err := ps.escapedCommands(nil)
	return len(escaped) > 0, cmp.Or(err, ps.send(listing{escaped: escaped}, syscall.SIGKILL))
}
