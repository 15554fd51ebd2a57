package hierarchy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// This file deals with two rules of cgroup v2: a controller reaches a cgroup
// only if its parent hands it down, and a cgroup with processes hands down no
// memory controller. Everything here needs the tree's lock.

// handDown gives a controller to the children of c.
func (t *tree) handDown(c cgroupfs.Cgroup, controller string) error {
	if on, err := cgroupfs.Lists(t.sys, c.File(cgroupfs.SubtreeControl), controller); err != nil || on {
		return err
	}
	available, err := cgroupfs.Lists(t.sys, c.File("cgroup.controllers"), controller)
	if err != nil {
		return err
	}
	if !available {
		return failure.Mendable{
			Problem: fmt.Sprintf("%s does not have the %s controller", c.Dir, controller),
			Remedy:  "it must be enabled in the " + cgroupfs.SubtreeControl + " of every cgroup above (in a systemd unit, set Delegate=yes)",
		}
	}
	if controller == "cpuset" {
		defer t.noteAffinities(c)()
	}
	return t.sys.WriteFile(c.File(cgroupfs.SubtreeControl), "+"+controller)
}

func (t *tree) handDownMemory(c cgroupfs.Cgroup) error {
	if !t.delegates {
		return nil
	}
	err := t.handDown(c, "memory")
	if !errors.Is(err, syscall.EBUSY) {
		return err
	}
	if t.isAloneIn(c) {
		if err := t.enterManagerLeaf(c); err != nil {
			return err
		}
		err = t.handDown(c, "memory")
	}
	if errors.Is(err, syscall.EBUSY) {
		return failure.Mendable{
			Problem: c.Dir + " holds other processes, so it cannot hand the memory controller down",
			Remedy:  "start the manager in a cgroup of its own (systemd-run --scope -p Delegate=yes), or set an absolute prefix",
		}
	}
	return err
}

// handDownCpusetEarly acts before c has jobs, which a later change would disturb:
// see noteAffinities. A failure matters only to a step that asks for CPUs, and
// that one tries again.
func (t *tree) handDownCpusetEarly(c cgroupfs.Cgroup) {
	if t.delegates {
		_ = t.handDown(c, "cpuset")
	}
}

func (t *tree) isAloneIn(c cgroupfs.Cgroup) bool {
	pids, err := cgroupfs.Pids(t.sys, c.Dir)
	return err == nil && len(pids) > 0 && !slices.ContainsFunc(pids, func(pid int) bool { return pid != t.kernel.Self() })
}

// enterManagerLeaf moves the caller from c into a child, so that c has no process left.
func (t *tree) enterManagerLeaf(c cgroupfs.Cgroup) error {
	leaf := c.Child(cgroupfs.ManagerLeaf)
	made, err := t.mkdir(leaf, openMode)
	if err == nil {
		err = t.sys.WriteFile(leaf.File("cgroup.procs"), strconv.Itoa(t.kernel.Self()))
	}
	if err != nil && made {
		_ = t.sys.Rmdir(leaf.Dir)
	}
	return err
}

// managerLeaf returns the manager's leaf, if the caller is in it.
func (t *tree) managerLeaf() (leaf cgroupfs.Cgroup, ok bool) {
	own, ownErr := t.Own(t.sys)
	home, homeErr := Home(t.sys, t.Hierarchy)
	return own, t.delegates && ownErr == nil && homeErr == nil && own.Dir != home.Dir
}

// leaveManagerLeaf undoes enterManagerLeaf, unless something else still depends on it. Another
// Node of this process enters the leaf again for its next step.
func (t *tree) leaveManagerLeaf() error {
	leaf, inLeaf := t.managerLeaf()
	if !inLeaf || !t.isAloneIn(leaf) {
		return nil
	}
	home := leaf.Parent()
	if children, err := t.sys.Subdirs(home.Dir); err != nil || len(children) > 1 {
		return err
	}
	enabled, err := t.sys.ReadFile(home.File(cgroupfs.SubtreeControl))
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(enabled)) {
		if err := t.sys.WriteFile(home.File(cgroupfs.SubtreeControl), "-"+controller); err != nil {
			return err
		}
	}
	err = t.sys.WriteFile(home.File("cgroup.procs"), strconv.Itoa(t.kernel.Self()))
	if err == nil {
		err = t.sys.Rmdir(leaf.Dir)
	}
	if errors.Is(err, syscall.EBUSY) {
		return nil // someone else has enabled a controller, or we forked meanwhile
	}
	return err
}
