package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Signal freezes the step, so that nothing forks or exits between the listing
// and the signals. A step that does not freeze is signalled all the same.
func (g *Group) Signal(_ context.Context, signal syscall.Signal) (err error) {
	g.signalling.Lock()
	defer g.signalling.Unlock()
	if step, ok := g.partIn(g.driver.freezer); ok && g.starting.TryLock() {
		defer g.starting.Unlock()
		freezeErr := g.sys.Freeze(step)
		if freezeErr != nil {
			g.driver.cfg.Logger.Debug("cgroupacct: signalling without freezing", "step", g.id, "reason", freezeErr)
		}
		defer func() { err = errors.Join(err, cgroupfs.IgnoreGone(g.sys.Thaw(step))) }()
	}
	pids, err := g.pids()
	for _, pid := range pids {
		if pid == 0 {
			continue
		}
		if signalErr := g.sys.Signal(pid, signal); signalErr != nil && !errors.Is(signalErr, syscall.ESRCH) && err == nil {
			err = fmt.Errorf("pid %d: %w", pid, signalErr)
		}
	}
	return err
}

// pids looks in every tree: on v1 a job can leave one and stay in another.
func (g *Group) pids() ([]int, error) {
	var all []int
	var errs []error
	for _, p := range g.liveParts() {
		pids, err := cgroupfs.TreePids(g.sys, p.step.Dir)
		all, errs = append(all, pids...), append(errs, err)
	}
	slices.Sort(all)
	// We are listed while a thread of ours visits to start a task.
	all = slices.DeleteFunc(slices.Compact(all), func(pid int) bool { return pid == g.sys.Self() })
	return all, errors.Join(errs...)
}

// Empty trusts cgroup.events first: a listing can miss a process that moves.
func (g *Group) Empty() (bool, error) {
	for _, p := range g.liveParts() {
		if !p.step.V2 {
			continue
		}
		if populated, err := cgroupfs.Populated(g.sys, p.step); err != nil || populated {
			return false, err
		}
	}
	pids, err := g.pids()
	return len(pids) == 0 && err == nil, err
}

func (g *Group) Kill(ctx context.Context) error {
	g.lastLook.Do(g.notePeaks)
	for pause := (cgroupfs.Backoff{Max: 50 * time.Millisecond}); ; {
		populated, err := g.killOnce(ctx)
		if err != nil || !populated {
			return err
		}
		if err := pause.Wait(ctx); err != nil {
			pids, _ := g.pids()
			return failure.Survivors(pids, g.sys.ReadFile, err)
		}
	}
}

// notePeaks samples while there is memory to see, if the kernel tracks no peak.
func (g *Group) notePeaks() {
	var usage jobstep.Usage
	for _, task := range append(g.Tasks(), jobstep.WholeStep) {
		if r := g.reader(task); r != nil && r.SamplesPeak() {
			_ = r.Sample(&usage) // the last reading reports any failure
		}
	}
}

// killOnce reports whether there was anything to kill.
func (g *Group) killOnce(ctx context.Context) (populated bool, err error) {
	parts := g.liveParts()
	for _, p := range parts {
		if !p.step.V2 {
			continue
		}
		if populated, err = cgroupfs.Populated(g.sys, p.step); err != nil || !populated && len(parts) == 1 {
			return false, err
		}
		if populated && g.sys.WriteFile(p.step.File("cgroup.kill"), "1") == nil { // Linux 5.14
			return true, nil
		}
	}
	if pids, err := g.pids(); len(pids) == 0 {
		return populated, err
	}
	return true, errors.Join(g.Signal(ctx, syscall.SIGKILL), g.thawBelow())
}

// thawBelow frees what the job froze itself: on v1 that outlasts SIGKILL.
func (g *Group) thawBelow() error {
	step, ok := g.partIn(g.driver.freezer)
	if !ok || step.V2 {
		return nil
	}
	return cgroupfs.WalkUp(g.sys, step.Dir, func(dir string) error {
		return g.sys.Thaw(cgroupfs.Cgroup{Hierarchy: step.Hierarchy, Dir: dir})
	})
}
