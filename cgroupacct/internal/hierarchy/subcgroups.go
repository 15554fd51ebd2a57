package hierarchy

import (
	"bytes"
	"strconv"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/kerneltext"
)

// How many cgroups a job may make for itself on v2. Each costs the kernel memory,
// one of its 65,535 ids, and the manager a little of every walk. v1 has no such bounds.
const (
	maxLevelsInTask     = 64
	maxSubcgroupsInStep = 4096
)

// allowTask bounds a v2 step's tree, in files that stay the manager's. The kernel
// counts the tasks too, so the bound grows by one for each that is to be made.
func (t *tree) allowTask(step cgroupfs.Cgroup) error {
	countFile := step.File("cgroup.max.descendants")
	text, err := t.sys.ReadFile(countFile)
	if err != nil {
		return cgroupfs.IgnoreGone(err) // Linux before 4.14
	}
	most, isBounded := kerneltext.ParseUint(bytes.TrimSpace(text))
	if !isBounded {
		// A step of the first release may have tasks already.
		tasks, err := t.sys.Subdirs(step.Dir)
		if err != nil {
			return err
		}
		most = uint64(len(tasks)) + maxSubcgroupsInStep
		if err := t.sys.WriteFile(step.File("cgroup.max.depth"), strconv.Itoa(1+maxLevelsInTask)); err != nil {
			return err
		}
	}
	return t.sys.WriteFile(countFile, strconv.FormatUint(most+1, 10))
}
