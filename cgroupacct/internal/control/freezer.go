package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Freezer freezes and thaws one step.
//
// A step is frozen for one of two reasons: it is suspended, or its processes are
// being listed to signal or move them. If the manager dies, the next one must thaw
// the second kind and leave the first. So for the length of a brief freeze, the
// freezer's control file carries the sticky bit.
type Freezer struct {
	sys    cgroupfs.Files
	kernel kernel.Freezer
	step   Step
	logger *slog.Logger

	suspended atomic.Bool
	mu        sync.Mutex   // held from a brief freeze until its thaw
	keeper    kept.Freezer // nil unless a keeper has the freezer; under mu
}

// NewFreezer changes nothing.
func NewFreezer(sys cgroupfs.Files, k kernel.Freezer, step Step, logger *slog.Logger) *Freezer {
	return &Freezer{sys: sys, kernel: k, step: step, logger: logger}
}

// CanFreeze reports whether c, in the hierarchy that freezes, has the file for it.
func CanFreeze(sys cgroupfs.Files, c cgroupfs.Cgroup) bool {
	return cgroupfs.Exists(sys, freezerFile(c))
}

func freezerFile(step cgroupfs.Cgroup) string {
	if step.V2 {
		return step.File("cgroup.freeze")
	}
	return step.File("freezer.state")
}

// isFrozen asks about the step itself, and not about a cgroup above it.
func (f *Freezer) isFrozen(step cgroupfs.Cgroup) (bool, error) {
	path := step.File("freezer.self_freezing")
	if step.V2 {
		path = freezerFile(step)
	}
	state, err := f.sys.ReadFile(path)
	return strings.TrimSpace(string(state)) == "1", cgroupfs.IgnoreGone(err)
}

// WhileFrozen is whileFrozen for a change of limits, which no start overlaps.
func (f *Freezer) WhileFrozen(work func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.whileFrozen(work)
}

// whileFrozen runs work while no process of the step forks or exits, and leaves a
// suspended step so. If the step does not freeze, work runs all the same. The
// caller holds f.mu, and no start may be under way.
func (f *Freezer) whileFrozen(work func() error) error {
	step, has := f.step.FreezerCgroup()
	if !has {
		return work()
	}
	if f.keeper != nil {
		if thaw, ok := f.keeper(); ok {
			defer thaw()
			return work()
		}
	}
	if frozen, err := f.isFrozen(step); frozen || err != nil {
		f.suspended.Store(frozen || f.suspended.Load())
		return work()
	}
	err := f.sys.Chmod(freezerFile(step), cgroupfs.MarkedMode)
	if err == nil {
		err = f.kernel.Freeze(step)
	}
	if err != nil {
		f.logger.Debug("cgroupacct: carrying on without freezing", "step", f.step.ID(), "reason", err)
	}
	err = work()
	return errors.Join(err, f.thaw(step))
}

// thaw ends a freeze of either kind.
func (f *Freezer) thaw(step cgroupfs.Cgroup) error {
	if err := f.kernel.Thaw(step); err != nil {
		return cgroupfs.IgnoreGone(err)
	}
	f.suspended.Store(false)
	return cgroupfs.IgnoreGone(f.sys.Chmod(freezerFile(step), cgroupfs.UnmarkedMode))
}

// RecoverFreeze ends a brief freeze that the last manager did not live to end.
func (f *Freezer) RecoverFreeze() error {
	step, has := f.step.FreezerCgroup()
	if !has {
		return nil
	}
	brief, err := cgroupfs.IsMarked(f.sys, freezerFile(step))
	if err != nil {
		return err
	}
	if brief {
		return f.thaw(step)
	}
	frozen, err := f.isFrozen(step)
	f.suspended.Store(frozen)
	return err
}

// Suspend freezes the step, or leaves it running if ctx ends first. No process
// may be joining it.
func (f *Freezer) Suspend(ctx context.Context) error {
	step, has := f.step.FreezerCgroup()
	if !has || !CanFreeze(f.sys, step) {
		return failure.Unsupported("suspension needs a freezer controller that this process may write, or cgroup v2 on Linux 5.2")
	}
	if already, err := f.Suspended(); already || err != nil {
		return err
	}
	pause := syncx.Backoff{Max: 100 * time.Millisecond}
	for {
		// Each try takes the lock anew, so that the step can be killed meanwhile.
		err := f.trySuspend(step)
		if err == nil {
			return nil
		}
		if _, refused := errors.AsType[*fs.PathError](err); refused {
			return errors.Join(err, f.Resume())
		}
		if cause := pause.Wait(ctx); cause != nil {
			return errors.Join(fmt.Errorf("%w (a process may be waiting for storage): %w", err, cause), f.Resume())
		}
	}
}

func (f *Freezer) trySuspend(step cgroupfs.Cgroup) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.sys.Chmod(freezerFile(step), cgroupfs.UnmarkedMode); err != nil {
		return err
	}
	f.suspended.Store(true)
	return f.kernel.Freeze(step)
}

// Resume thaws the step.
func (f *Freezer) Resume() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if step, has := f.step.FreezerCgroup(); has {
		return f.thaw(step)
	}
	return nil
}

// Suspended asks the kernel.
func (f *Freezer) Suspended() (bool, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	step, has := f.step.FreezerCgroup()
	if !has {
		return false, nil
	}
	frozen, err := f.isFrozen(step)
	if err == nil {
		f.suspended.Store(frozen)
	}
	return frozen, err
}

// LeaveFreezingTo implements [kept.Group].
func (f *Freezer) LeaveFreezingTo(freeze kept.Freezer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.keeper = freeze
}

// thawBelow frees what the job froze itself: on v1 that outlasts SIGKILL.
func (f *Freezer) thawBelow() error {
	step, ok := f.step.FreezerCgroup()
	if !ok || step.V2 {
		return nil
	}
	return cgroupfs.Walk(f.sys, step.Dir, func(c cgroupfs.Cursor) error { return c.WriteFile("freezer.state", "THAWED") })
}
