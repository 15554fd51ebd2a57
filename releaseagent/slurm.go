package releaseagent

import (
	"path/filepath"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// slurmProtection stands in for the claim that Slurm does not make on v1. Its daemon
// reads a task's usage some time after the task has ended, so ended tasks stay for as
// long as their step has a process in any hierarchy. A running task is still entered,
// since a job hierarchy may be nested in it.
func (p *pass) slurmProtection(c *place) (Reason, error) {
	if c.role == taskRole && c.inLiveSlurmStep {
		running, err := p.populated(c.Cgroup)
		if err != nil || running {
			return "", err
		}
		return Claimed, nil
	}
	if !p.isSlurmV1Step(*c) {
		return "", nil
	}
	names, _ := cgroupfs.Below(c.Mount, c.Dir)
	for _, h := range p.mounts {
		if h.V2 {
			continue
		}
		running, err := p.populated(h.Top().Child(names...))
		if err != nil || running {
			c.inLiveSlurmStep = running
			return "", err
		}
	}
	return "", nil
}

// releaseSparedTasks removes the tasks that the hook left while their step ran. The
// kernel called for each of them then, and does not call again.
func (p *pass) releaseSparedTasks(step place) {
	names, err := p.sys.Subdirs(step.Dir)
	if err != nil {
		p.fail(step, err)
		return
	}
	for _, name := range names {
		task := p.prefix.child(step, name)
		if task.role != taskRole || !p.notifies(task) {
			continue
		}
		if entered, _ := p.enter(&task); entered {
			p.clear(task)
		}
	}
}

func (p *pass) isSlurmV1Step(c place) bool {
	if c.V2 || !c.inJobs || !c.claimable() {
		return false
	}
	return filepath.Base(c.user.Parent().Dir) != cgroupfs.DefaultPrefix && !p.madeByManager(c)
}
