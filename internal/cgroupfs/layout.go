package cgroupfs

import (
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
)

// The names in <prefix>/uid_U/job_J/step_S/task_T. They outlive the process
// that made them, so later releases must go on reading them.
const (
	DefaultPrefix = "jobstep"
	UIDPrefix     = "uid_"
	JobPrefix     = "job_"
	StepPrefix    = "step_"
	TaskPrefix    = "task_"

	// ManagerLeaf is where a manager waits on v2 while its own cgroup hands
	// controllers down. It is a sibling of the prefix.
	ManagerLeaf = "jobstep.manager"

	// KeepersLeaf is the child of the prefix in which keepers live. It is named
	// for the uid that means no user, so that it is swept like any empty uid_U.
	// Running keepers are found under this name, which must not change.
	KeepersLeaf = UIDPrefix + "4294967295"
)

// UIDName returns the name of a user's directory.
func UIDName(uid uint32) string { return UIDPrefix + strconv.FormatUint(uint64(uid), 10) }

// TaskName returns the name of a task's directory.
func TaskName(task int) string { return TaskPrefix + strconv.Itoa(task) }

// StepNames returns the names of a step's job and step directories. A component
// of a heterogeneous job goes under its leader as step_S.J, because two
// components can run the same step number on one node.
func StepNames(id jobstep.StepID, leader string) (job, step string) {
	if leader == "" || leader == id.Job() {
		return JobPrefix + id.Job(), StepPrefix + id.Step()
	}
	return JobPrefix + leader, StepPrefix + id.Step() + "." + id.Job()
}

// ParseStepNames is the inverse of [StepNames].
func ParseStepNames(jobName, stepName string) (jobstep.StepID, bool) {
	job, isJob := strings.CutPrefix(jobName, JobPrefix)
	step, isStep := strings.CutPrefix(stepName, StepPrefix)
	number, component, isComponent := strings.Cut(step, ".")
	if isComponent {
		job, step = component, number
	}
	id, err := jobstep.NewStepID(job, step)
	return id, isJob && isStep && err == nil
}

// ParseUIDName is the inverse of [UIDName].
func ParseUIDName(name string) (uint32, bool) {
	uid, err := strconv.ParseUint(strings.TrimPrefix(name, UIDPrefix), 10, 32)
	return uint32(uid), err == nil && name == UIDName(uint32(uid))
}

// ParseTaskName is the inverse of [TaskName].
func ParseTaskName(name string) (int, bool) {
	task, err := strconv.ParseUint(strings.TrimPrefix(name, TaskPrefix), 10, 31)
	return int(task), err == nil && name == TaskName(int(task))
}
