package hierarchy

import (
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// SampleDetails sets in usage what the extra files of a task, or of the whole step, say.
func (g *Group) SampleDetails(task int, usage *jobstep.Usage) error {
	var cgroups []cgroupfs.Cgroup
	for _, p := range g.liveParts() {
		if task == jobstep.WholeStep {
			cgroups = append(cgroups, p.step)
		} else {
			cgroups = append(cgroups, p.step.Child(cgroupfs.TaskName(task)))
		}
	}
	return stat.ReadDetails(g.sys, cgroups, usage)
}
