package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Start starts cmd in a task's cgroups.
func (g *Group) Start(ctx context.Context, task int, cmd *exec.Cmd) error {
	return g.join(ctx, task, func(in []cgroupfs.Cgroup) error {
		return spawn.WhenReadable(ctx, cmd, func(cmd *exec.Cmd) error {
			if err := g.starts.begin(ctx); err != nil {
				return err
			}
			defer g.starts.end()
			restore, err := g.makeRoomForFork(ctx)
			if err != nil {
				return err
			}
			defer restore()
			process, err := g.kernel.Start(cmd, in, g.oomScore)
			if err == nil {
				g.driver.commands.add(g, command{process, task})
			}
			return err
		})
	})
}

// Attach moves a running process into a task's cgroups.
func (g *Group) Attach(ctx context.Context, task, pid int) error {
	if err := proctree.CheckAdoptable(g.sys, g.kernel.Self(), pid); err != nil {
		return err
	}
	err := g.join(ctx, task, func(in []cgroupfs.Cgroup) error { return g.move(pid, in) })
	if err == nil {
		g.driver.commands.handOver(pid, g, task)
	}
	return err
}

// move puts a process in all the cgroups, or back where it was.
func (g *Group) move(pid int, to []cgroupfs.Cgroup) error {
	var origins []cgroupfs.Cgroup
	for _, c := range to {
		origin, originErr := c.Of(g.sys, pid)
		if err := g.sys.WriteFile(c.File("cgroup.procs"), strconv.Itoa(pid)); err != nil {
			for _, origin := range origins {
				_ = g.sys.WriteFile(origin.File("cgroup.procs"), strconv.Itoa(pid))
			}
			return err
		}
		if originErr == nil {
			origins = append(origins, origin)
		}
	}
	return nil
}

// join makes a task's cgroups and has enter put a process in them. The lock is
// not held for that, because exec can wait on storage: the claim keeps agents away.
func (g *Group) join(ctx context.Context, task int, enter func([]cgroupfs.Cgroup) error) error {
	in, err := g.cgroupsOf(task)
	if err != nil {
		return err
	}

	if err := g.setup.Lock(ctx); err != nil {
		return err
	}
	g.pending[task]++
	made, err := g.makeTask(ctx, in)
	g.setup.Unlock()

	if err == nil {
		err = enter(in)
	}
	if err == nil {
		g.addReader(task)
	}

	// The last join of a task that never got a process takes its cgroups away.
	ctx = context.WithoutCancel(ctx)
	_ = g.setup.Lock(ctx) // only a context can make it fail
	defer g.setup.Unlock()
	g.pending[task]--
	if g.pending[task] > 0 {
		return err
	}
	delete(g.pending, task)
	if err != nil && g.reader(task) == nil {
		err = errors.Join(err, g.unmakeTask(ctx, in[:made]))
	}
	return err
}

// cgroupsOf returns those of a task, which need not exist.
func (g *Group) cgroupsOf(task int) ([]cgroupfs.Cgroup, error) {
	for _, t := range g.driver.joined {
		if _, ok := g.partIn(t); !ok {
			return nil, fmt.Errorf("its cgroup under %s has been removed", t.Mount)
		}
	}
	var in []cgroupfs.Cgroup
	for _, p := range g.allParts() {
		in = append(in, p.step.Child(cgroupfs.TaskName(task)))
	}
	return in, nil
}

// makeTask returns how many of the cgroups it got to.
func (g *Group) makeTask(ctx context.Context, in []cgroupfs.Cgroup) (reached int, err error) {
	for i, c := range in {
		t := g.allParts()[i].tree
		err := t.lock.Do(ctx, func() error {
			reached = i + 1
			return t.makeTask(c, g.uid)
		})
		if err != nil {
			return reached, err
		}
	}
	return reached, nil
}

func (g *Group) unmakeTask(ctx context.Context, in []cgroupfs.Cgroup) error {
	var errs []error
	for i, c := range in {
		errs = append(errs, g.allParts()[i].tree.lock.Do(ctx, func() error {
			err := g.sys.Rmdir(c.Dir)
			if errors.Is(err, syscall.EBUSY) {
				return nil // the failed child is still on its way out; Remove gets it
			}
			return cgroupfs.IgnoreGone(err)
		}))
	}
	return errors.Join(errs...)
}

// makeTask hands a task's cgroup to its user the way the kernel documents
// delegation: the directory and the files that move processes, but no limit.
func (t *tree) makeTask(c cgroupfs.Cgroup, uid uint32) error {
	if t.V2 && !cgroupfs.Exists(t.sys, c.Dir) {
		if err := t.allowTask(c.Parent()); err != nil {
			return err
		}
	}
	if _, err := t.mkdir(c, openMode); err != nil {
		return err
	}
	if t.Has("cpuset") {
		if err := cgroupfs.InheritCpuset(t.sys, c); err != nil {
			return err
		}
	}
	if uid == 0 {
		return nil // root needs no grant, and an unprivileged manager could give none
	}
	paths := []string{c.Dir, c.File("cgroup.procs"), c.File("tasks")}
	if t.V2 {
		paths = append(paths[:2], c.File("cgroup.threads"), c.File(cgroupfs.SubtreeControl))
	}
	for _, path := range paths {
		if err := t.sys.Chown(path, uid); err != nil {
			return err
		}
	}
	return nil
}
