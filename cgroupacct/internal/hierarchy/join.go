package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/control"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
)

// starter gives a step's tasks their cgroups, and puts processes in them.
//
// A start takes setup and then a tree's lock to make the directories. It lets both
// go before it launches the process and takes forking.
type starter struct {
	*footprint
	meter     *meter
	processes *control.Processes
	oomScore  int

	forking syncx.Mutex // held by a start in a v1 pids cgroup
	setup   syncx.Mutex // held while task directories are made or unmade
	pending map[int]int // joins under way for each task; under setup
}

// Start starts cmd in a task's cgroups.
func (s *starter) Start(ctx context.Context, task int, cmd *exec.Cmd) error {
	return s.join(ctx, task, func(in []cgroupfs.Cgroup) error {
		return spawn.WhenReadable(ctx, cmd, func(cmd *exec.Cmd) error {
			return s.processes.Launch(ctx, task, func() (proc.Process, error) {
				restore, err := s.makeRoomForFork(ctx)
				if err != nil {
					return proc.Process{}, err
				}
				defer restore()
				return s.driver.kernel.Start(cmd, in, s.oomScore)
			})
		})
	})
}

// Attach moves a running process into a task's cgroups.
func (s *starter) Attach(ctx context.Context, task, pid int) error {
	if err := proctree.CheckAdoptable(s.sys, s.driver.kernel.Self(), pid); err != nil {
		return err
	}
	err := s.join(ctx, task, func(in []cgroupfs.Cgroup) error { return s.move(pid, in) })
	if err == nil {
		s.processes.TakeOver(task, pid)
	}
	return err
}

// move puts a process in all the cgroups, or back where it was.
func (s *starter) move(pid int, to []cgroupfs.Cgroup) error {
	var origins []cgroupfs.Cgroup
	for _, c := range to {
		origin, originErr := c.Of(s.sys, pid)
		if err := s.sys.WriteFile(c.File("cgroup.procs"), strconv.Itoa(pid)); err != nil {
			for _, origin := range origins {
				_ = s.sys.WriteFile(origin.File("cgroup.procs"), strconv.Itoa(pid))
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
func (s *starter) join(ctx context.Context, task int, enter func([]cgroupfs.Cgroup) error) error {
	in, err := s.cgroupsOf(task)
	if err != nil {
		return err
	}

	if err := s.setup.Lock(ctx); err != nil {
		return err
	}
	s.pending[task]++
	made, err := s.makeTask(ctx, in)
	s.setup.Unlock()

	if err == nil {
		err = enter(in)
	}
	if err == nil {
		s.meter.addReader(task)
	}

	// The last join of a task that never got a process takes its cgroups away.
	ctx = context.WithoutCancel(ctx)
	_ = s.setup.Lock(ctx) // only a context can make it fail
	defer s.setup.Unlock()
	s.pending[task]--
	if s.pending[task] > 0 {
		return err
	}
	delete(s.pending, task)
	if err != nil && s.meter.reader(task) == nil {
		err = errors.Join(err, s.unmakeTask(ctx, in[:made]))
	}
	return err
}

// cgroupsOf returns those of a task, which need not exist.
func (s *starter) cgroupsOf(task int) ([]cgroupfs.Cgroup, error) {
	for _, t := range s.driver.joined {
		if _, ok := s.partIn(t); !ok {
			return nil, fmt.Errorf("its cgroup under %s has been removed", t.Mount)
		}
	}
	var in []cgroupfs.Cgroup
	for _, p := range s.allParts() {
		in = append(in, p.step.Child(cgroupfs.TaskName(task)))
	}
	return in, nil
}

// makeTask returns how many of the cgroups it got to.
func (s *starter) makeTask(ctx context.Context, in []cgroupfs.Cgroup) (reached int, err error) {
	for i, c := range in {
		t := s.allParts()[i].tree
		err := t.lock.Do(ctx, func() error {
			reached = i + 1
			return t.makeTask(c, s.uid)
		})
		if err != nil {
			return reached, err
		}
	}
	return reached, nil
}

func (s *starter) unmakeTask(ctx context.Context, in []cgroupfs.Cgroup) error {
	var errs []error
	for i, c := range in {
		errs = append(errs, s.allParts()[i].tree.lock.Do(ctx, func() error {
			err := s.sys.Rmdir(c.Dir)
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
