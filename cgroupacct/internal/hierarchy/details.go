package hierarchy

import (
	"slices"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// SampleDetails sets in usage what the extra files of a task, or of the whole step, say.
func (m *meter) SampleDetails(task int, usage *jobstep.Usage) error {
	var cgroups []cgroupfs.Cgroup
	for _, p := range m.liveParts() {
		if m.hasTruePidsPeak(p.step) {
			cgroups = append(cgroups, m.measured(p.step, task))
		}
	}
	return stat.ReadDetails(m.sys, cgroups, usage)
}

// SampleDetails sets in usage what the job's extra files say.
func (j *Job) SampleDetails(usage *jobstep.Usage) error {
	var cgroups []cgroupfs.Cgroup
	for _, p := range j.hold.liveParts() {
		if j.hold.hasTruePidsPeak(p.step.Parent()) {
			cgroups = append(cgroups, p.step.Parent())
		}
	}
	return stat.ReadDetails(j.hold.sys, cgroups, usage)
}

// detailControllers are those that Config.Details asks for. The cpu controller is not
// among them: it changes how time is shared out, and only a quota has figures in it.
var detailControllers = []string{limit.PidsController, "io", limit.HugetlbController}

// addDetailControllers gives every step those of them that this process can use.
func (d *Driver) addDetailControllers() {
	for _, name := range detailControllers {
		t := d.controllers[name]
		if t == nil || d.checkSteady(name) != nil || slices.Contains(d.cfg.Controllers, name) {
			continue
		}
		if t.V2 {
			available, _ := cgroupfs.Lists(d.sys, t.base.File("cgroup.controllers"), name)
			if !available || !t.delegates {
				continue
			}
		}
		d.cfg.Controllers = append(d.cfg.Controllers, name)
	}
}
