package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

// A step is frozen for one of two reasons: it is suspended, or its processes are
// being listed to signal or move them. If the manager dies, the next one must thaw
// the second kind and leave the first. So for the length of a brief freeze, the
// freezer's control file carries the sticky bit.
const (
	controlFileMode fs.FileMode = 0o644
	markedFileMode              = controlFileMode | fs.ModeSticky
)

func freezerFile(step cgroupfs.Cgroup) string {
	if step.V2 {
		return step.File("cgroup.freeze")
	}
	return step.File("freezer.state")
}

// isMarked reports whether a control file carries the sticky bit.
func (g *Group) isMarked(path string) (bool, error) {
	info, err := g.sys.Stat(path)
	return info.Mode&fs.ModeSticky != 0, cgroupfs.IgnoreGone(err)
}

// isFrozen asks about the step itself, and not about a cgroup above it.
func (g *Group) isFrozen(step cgroupfs.Cgroup) (bool, error) {
	path := step.File("freezer.self_freezing")
	if step.V2 {
		path = freezerFile(step)
	}
	state, err := g.sys.ReadFile(path)
	return strings.TrimSpace(string(state)) == "1", cgroupfs.IgnoreGone(err)
}

// frozenForChange is whileFrozen for a change of limits, which no start overlaps.
func (g *Group) frozenForChange(work func() error) error {
	g.signalling.Lock()
	defer g.signalling.Unlock()
	return g.whileFrozen(work)
}

// whileFrozen runs work while no process of the step forks or exits, and leaves a
// suspended step so. If the step does not freeze, work runs all the same. The
// caller holds g.signalling, and no start may be under way.
func (g *Group) whileFrozen(work func() error) error {
	step, has := g.partIn(g.driver.freezer)
	if !has {
		return work()
	}
	if g.otherFreezer != nil {
		if thaw, ok := g.otherFreezer(); ok {
			defer thaw()
			return work()
		}
	}
	if frozen, err := g.isFrozen(step); frozen || err != nil {
		g.suspended.Store(frozen || g.suspended.Load())
		return work()
	}
	err := g.sys.Chmod(freezerFile(step), markedFileMode)
	if err == nil {
		err = g.kernel.Freeze(step)
	}
	if err != nil {
		g.driver.cfg.Logger.Debug("cgroupacct: carrying on without freezing", "step", g.id, "reason", err)
	}
	err = work()
	return errors.Join(err, g.thaw(step))
}

// thaw ends a freeze of either kind.
func (g *Group) thaw(step cgroupfs.Cgroup) error {
	if err := g.kernel.Thaw(step); err != nil {
		return cgroupfs.IgnoreGone(err)
	}
	g.suspended.Store(false)
	return cgroupfs.IgnoreGone(g.sys.Chmod(freezerFile(step), controlFileMode))
}

// recoverFreeze ends a brief freeze that the last manager did not live to end.
func (g *Group) recoverFreeze() error {
	step, has := g.partIn(g.driver.freezer)
	if !has {
		return nil
	}
	brief, err := g.isMarked(freezerFile(step))
	if err != nil {
		return err
	}
	if brief {
		return g.thaw(step)
	}
	frozen, err := g.isFrozen(step)
	g.suspended.Store(frozen)
	return err
}

// Suspend freezes the step, or leaves it running if ctx ends first. No process
// may be joining it.
func (g *Group) Suspend(ctx context.Context) error {
	step, has := g.partIn(g.driver.freezer)
	if !has || !cgroupfs.Exists(g.sys, freezerFile(step)) {
		return failure.Unsupported("suspension needs a freezer controller that this process may write, or cgroup v2 on Linux 5.2")
	}
	if already, err := g.Suspended(); already || err != nil {
		return err
	}
	pause := syncx.Backoff{Max: 100 * time.Millisecond}
	for {
		// Each try takes the lock anew, so that the step can be killed meanwhile.
		err := g.trySuspend(step)
		if err == nil {
			return nil
		}
		if _, refused := errors.AsType[*fs.PathError](err); refused {
			return errors.Join(err, g.Resume())
		}
		if cause := pause.Wait(ctx); cause != nil {
			return errors.Join(fmt.Errorf("%w (a process may be waiting for storage): %w", err, cause), g.Resume())
		}
	}
}

func (g *Group) trySuspend(step cgroupfs.Cgroup) error {
	g.signalling.Lock()
	defer g.signalling.Unlock()
	if err := g.sys.Chmod(freezerFile(step), controlFileMode); err != nil {
		return err
	}
	g.suspended.Store(true)
	return g.kernel.Freeze(step)
}

// Resume thaws the step.
func (g *Group) Resume() error {
	g.signalling.Lock()
	defer g.signalling.Unlock()
	if step, has := g.partIn(g.driver.freezer); has {
		return g.thaw(step)
	}
	return nil
}

// Suspended asks the kernel.
func (g *Group) Suspended() (bool, error) {
	g.signalling.Lock()
	defer g.signalling.Unlock()
	step, has := g.partIn(g.driver.freezer)
	if !has {
		return false, nil
	}
	frozen, err := g.isFrozen(step)
	if err == nil {
		g.suspended.Store(frozen)
	}
	return frozen, err
}
