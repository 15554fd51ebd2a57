package releaseagent

import (
	"path/filepath"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// slurmProtection stands in for the claim that Slurm does not make on v1. Its daemon
// reads a task's usage some time after the task has ended, so ended tasks stay for as
// long as their step has a process in any hierarchy. A running task is still entered,
// since a job hierarchy may be nested in it.
//
// The hook is not held back: the kernel calls it once, and only for a cgroup that asks.
func (p *pass) slurmProtection(c *place) (Reason, error) {
	if c.role == taskRole && c.inLiveSlurmStep {
		running, err := p.populated(c.Cgroup)
		if err != nil || running {
			return "", err
		}
		return Claimed, nil
	}
	if !p.isSweep || !p.isSlurmV1Step(*c) {
		return "", nil
	}
	names, _ := cgroupfs.Below(c.Mount, c.Dir)
	for _, h := range p.mounts {
		if h.V2 {
			continue
		}
		running, err := p.hasDaemonOrTask(h.Top().Child(names...))
		if err != nil || running {
			c.inLiveSlurmStep = running
			return "", err
		}
	}
	return "", nil
}

// hasDaemonOrTask looks only where Slurm puts processes, and not into what the job has nested.
func (p *pass) hasDaemonOrTask(step cgroupfs.Cgroup) (bool, error) {
	p.endTurn() // the job's user owns the step, and so chooses how long the list is
	children, err := p.sys.Subdirs(step.Dir)
	if err != nil {
		return false, cgroupfs.IgnoreGone(err)
	}
	for _, name := range append([]string{"."}, children...) {
		pids, err := cgroupfs.Pids(p.sys, filepath.Join(step.Dir, name))
		if err := cgroupfs.IgnoreGone(err); err != nil || len(pids) > 0 {
			return err == nil, err
		}
	}
	return false, nil
}

func (p *pass) isSlurmV1Step(c place) bool {
	if c.V2 || !c.inJobs || !c.claimable() {
		return false
	}
	return filepath.Base(c.user.Parent().Dir) != cgroupfs.DefaultPrefix && !p.madeByManager(c)
}
