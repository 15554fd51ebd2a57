package hierarchy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

// Signal sends a signal once to every process of the step.
func (g *Group) Signal(ctx context.Context, signal syscall.Signal) error {
	err := g.signalWith(ctx, signal, func() error { return g.signalAll(signal) })
	if signal == syscall.SIGKILL && g.suspended.Load() {
		// On v1 a frozen process dies only once it is thawed.
		return errors.Join(err, g.Resume())
	}
	return err
}

// signalWith calls send, with the step frozen if it can be.
func (g *Group) signalWith(ctx context.Context, signal syscall.Signal, send func() error) error {
	// A signal that stops must wait for the starts under way. No other does, since
	// it may be meant to end a start that hangs.
	if isStop(signal) {
		if err := g.starts.exclude(ctx); err != nil {
			return err
		}
		defer g.starts.readmit()
	}
	g.signalling.Lock()
	defer g.signalling.Unlock()
	if !isStop(signal) {
		excluded := g.starts.tryExclude()
		if !excluded {
			return send()
		}
		defer g.starts.readmit()
	}
	return g.whileFrozen(send)
}

func isStop(signal syscall.Signal) bool {
	return slices.Contains([]syscall.Signal{syscall.SIGSTOP, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU}, signal)
}

func (g *Group) signalAll(signal syscall.Signal) error {
	found, err := g.processes()
	return cmp.Or(err, g.send(found, signal))
}

// processes is what a step has running.
type processes struct {
	inside  []int // in its cgroups, sorted; 0 stands for those of another pid namespace
	escaped []command
}

func (p processes) pids() []int {
	pids := slices.Clone(p.inside)
	for _, cmd := range p.escaped {
		pids = append(pids, cmd.Pid)
	}
	return pids
}

// processes returns what it could find beside an error.
func (g *Group) processes() (processes, error) {
	inside, insideErr := g.pids()
	escaped, escapedErr := g.escapedCommands(inside)
	return processes{inside, escaped}, errors.Join(insideErr, escapedErr)
}

// send tries every process, and returns the first failure.
func (g *Group) send(to processes, signal syscall.Signal) error {
	var first error
	note := func(pid int, err error) {
		if first == nil && err != nil && !errors.Is(err, syscall.ESRCH) {
			first = fmt.Errorf("pid %d: %w", pid, err)
		}
	}
	for _, pid := range to.inside {
		if pid != 0 {
			note(pid, g.kernel.Signal(pid, signal))
		}
	}
	for _, cmd := range to.escaped {
		note(cmd.Pid, g.kernel.SignalProcess(cmd.Process, signal))
	}
	return first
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
	all = slices.DeleteFunc(slices.Compact(all), func(pid int) bool { return pid == g.kernel.Self() })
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
	found, err := g.processes()
	return len(found.pids()) == 0 && err == nil, err
}

// Kill returns once no process is left, or names them when ctx ends.
func (g *Group) Kill(ctx context.Context) error {
	g.lastLook.Do(g.notePeaks)
	pause := syncx.Backoff{Max: 50 * time.Millisecond}
	for {
		populated, err := g.killOnce(ctx)
		if cgroupfs.OutOfDescriptors(err) {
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
			found, _ := g.processes()
			return failure.Survivors(found.pids(), g.sys.ReadFile, err)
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
		populated, err = cgroupfs.Populated(g.sys, p.step)
		if err != nil {
			return false, err
		}
		if !populated && len(parts) == 1 {
			return g.killEscaped()
		}
		// Linux 5.14 has this file, which misses no process that is forking.
		if populated && g.sys.WriteFile(p.step.File("cgroup.kill"), "1") == nil {
			_, _ = g.killEscaped() // the round that finds the cgroups empty reports any failure
			return true, nil
		}
	}
	found, err := g.processes()
	if len(found.pids()) == 0 {
		return populated, err
	}
	return true, errors.Join(g.Signal(ctx, syscall.SIGKILL), g.thawBelow())
}

// killEscaped is for cgroups that are empty or have been killed. It does not list
// them, since a second SIGKILL does no harm to a command that is inside.
func (g *Group) killEscaped() (found bool, err error) {
	escaped, err := g.escapedCommands(nil)
	return len(escaped) > 0, cmp.Or(err, g.send(processes{escaped: escaped}, syscall.SIGKILL))
}

// thawBelow frees what the job froze itself: on v1 that outlasts SIGKILL.
func (g *Group) thawBelow() error {
	step, ok := g.partIn(g.driver.freezer)
	if !ok || step.V2 {
		return nil
	}
	return cgroupfs.ThawTree(g.sys, step.Dir)
}
