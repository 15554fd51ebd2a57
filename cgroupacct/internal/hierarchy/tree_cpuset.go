package hierarchy

import (
	"fmt"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// confine gives a new step its CPUs and memory nodes. It needs the tree's lock.
func (t *tree) confine(step cgroupfs.Cgroup, cfg StepConfig) error {
	job := step.Parent()
	if t.V2 {
		names, _ := cgroupfs.Below(t.base.Dir, job.Dir)
		for depth := range len(names) + 1 {
			if err := t.handDown(t.base.Child(names[:depth]...), "cpuset"); err != nil {
				return err
			}
		}
	}
	if err := t.confineTo(step, cgroupfs.CPUsFile, "CPUs", cfg.CPUs); err != nil {
		return err
	}
	return t.confineTo(step, cgroupfs.MemsFile, "memory nodes", cfg.MemoryNodes)
}

func (t *tree) confineTo(step cgroupfs.Cgroup, file, what string, wanted cgroupfs.Set) error {
	job := step.Parent()
	source := t.prefix.File(file)
	if t.V2 {
		// v2 would accept CPUs that the parent lacks, and silently use others.
		source = job.File(file + ".effective")
	}
	available, err := cgroupfs.ReadSet(t.sys, source)
	if err != nil {
		return err
	}
	if !available.Contains(wanted) {
		return fmt.Errorf("%s %s are wanted, but %s has only %s", what, wanted, source, available)
	}
	if t.V2 {
		return cgroupfs.WriteSet(t.sys, step.File(file), wanted) // empty inherits
	}
	if len(wanted) == 0 {
		wanted = available
	}
	// On v1 a child must lie within its parent, which an agent may have narrowed.
	for _, parent := range []cgroupfs.Cgroup{job.Parent(), job} {
		has, err := cgroupfs.ReadSet(t.sys, parent.File(file))
		if err == nil && !has.Contains(wanted) {
			err = cgroupfs.WriteSet(t.sys, parent.File(file), cgroupfs.Union(has, wanted))
		}
		if err != nil {
			return err
		}
	}
	return cgroupfs.WriteSet(t.sys, step.File(file), wanted)
}
