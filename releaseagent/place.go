package releaseagent

import (
	"path/filepath"
	"regexp"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const (
	// A pass goes by path, and judges each cgroup, down to these limits. No manager
	// makes a step past them.
	maxDepth     = 128
	maxPathBytes = 4096
	// maxSearchDepth is how far below the mount point a job hierarchy may start.
	maxSearchDepth = 32
)

// slurmstepdLeaf is where Slurm on v2 keeps the daemon that manages a step.
const slurmstepdLeaf = "slurm"

// opaqueJobName is what Slurm 26.05 calls a job's directory, in place of job_J.
var opaqueJobName = regexp.MustCompile(`^s[0-9A-Z]{13}$`)

// prefixRule knows where job hierarchies start. The zero value is the default.
type prefixRule struct {
	path     string // with a leading slash
	anchored bool   // at the mount point
}

func newPrefixRule(prefix string) (prefixRule, error) {
	if prefix == "" {
		return prefixRule{}, nil
	}
	names, err := cgroupfs.SplitPrefix(prefix)
	if err != nil {
		return prefixRule{}, err
	}
	return prefixRule{path: "/" + strings.Join(names, "/"), anchored: filepath.IsAbs(prefix)}, nil
}

func (r prefixRule) matches(parent place, name string) bool {
	if r.path == "" {
		isSlurms := name == "slurm" && parent.role != stepRole // a step's is its slurmstepdLeaf
		isPerNode := strings.HasPrefix(name, "slurm_") && name != "slurm_"
		return name == cgroupfs.DefaultPrefix || isSlurms || isPerNode
	}
	path := parent.File(name)[len(parent.Mount):]
	if r.anchored {
		return path == r.path
	}
	return strings.HasSuffix(path, r.path)
}

// removable reports whether the prefix is one that managers make as they need it.
func (r prefixRule) removable() bool {
	return r.path == "" || r == prefixRule{path: "/" + cgroupfs.DefaultPrefix}
}

func (r prefixRule) String() string {
	switch {
	case r.path == "":
		return "a directory named jobstep, slurm or slurm_<node>"
	case r.anchored:
		return r.path
	}
	return r.path[1:]
}

// role is what a cgroup's name and position say that it is.
type role uint8

const (
	noRole role = iota
	prefixRole
	userRole
	stepRole
	taskRole
)

// place is a cgroup, with what is known of the way down to it. Steps and tasks
// are recognised outside job hierarchies too: one can be nested in them.
type place struct {
	cgroupfs.Cgroup
	name  string
	depth int
	role  role

	inJobs          bool            // it is in a job hierarchy, so it may be removed
	user            cgroupfs.Cgroup // the nearest uid_U at or above it
	step            jobstep.StepID  // of the nearest step at or above it
	task            taskState       // of the nearest task at or above it
	inLiveSlurmStep bool            // of the nearest step at or above it; see [pass.slurmProtection]
	jobsOwn         bool            // a job made it inside its task, without the lock
	entered         *enteredStep    // the nearest step at or above it that the pass is in
}

type taskState uint8

const (
	noTask taskState = iota
	endedTask
	runningTask // what is below it is the job's own, except for a nested hierarchy
)

func (c place) isTooDeep() bool { return c.depth > maxDepth || len(c.Dir) > maxPathBytes }

// claimable reports whether c is a step with a uid_U two levels up.
func (c place) claimable() bool { return c.role == stepRole && c.user.Dir == c.Parent().Parent().Dir }

// isSlurmV2Step reports whether c is a removable step with no uid_U level above it.
func (c place) isSlurmV2Step() bool { return c.role == stepRole && c.inJobs && c.V2 && !c.claimable() }

// child takes a task to have ended until [pass.noteRunning] finds otherwise.
func (r prefixRule) child(parent place, name string) place {
	c := parent
	c.Cgroup, c.name, c.depth, c.role = parent.Child(name), name, parent.depth+1, noRole
	inRunningTask := parent.role == taskRole && parent.task == runningTask
	c.inJobs = parent.inJobs && !inRunningTask

	// In a step that is being removed, a prefix's name is only a name.
	inStaleStep := c.inJobs && !parent.step.IsZero()
	_, isUser := cgroupfs.ParseUIDName(name)
	step, isStep := stepOf(parent.name, name)
	switch {
	case r.matches(parent, name) && !inStaleStep:
		c.role, c.inJobs = prefixRole, true
	case parent.role == stepRole && strings.HasPrefix(name, cgroupfs.TaskPrefix):
		c.role, c.task = taskRole, endedTask
	case isUser:
		c.role, c.user = userRole, c.Cgroup
	case isStep:
		c.role, c.step, c.inLiveSlurmStep = stepRole, step, false
	case c.V2 && name == cgroupfs.ManagerLeaf:
		c.inJobs = true // a manager that was killed leaves it behind
	}
	// A cgroup with a role may be that of a manager that runs inside the job.
	isManagers := c.role != noRole || name == cgroupfs.ManagerLeaf
	c.jobsOwn = (parent.jobsOwn || parent.role == taskRole) && !isManagers
	return c
}

func stepOf(job, step string) (jobstep.StepID, bool) {
	if !strings.HasPrefix(step, cgroupfs.StepPrefix) {
		return jobstep.StepID{}, false
	}
	if opaqueJobName.MatchString(job) {
		job = cgroupfs.JobPrefix + job
	}
	return cgroupfs.ParseStepNames(job, step)
}

// route returns the places from the mount point down to c, by their names alone.
func (r prefixRule) route(c cgroupfs.Cgroup) []place {
	names, _ := cgroupfs.Below(c.Mount, c.Dir)
	route := []place{{Cgroup: c.Top()}}
	for _, name := range names {
		route = append(route, r.child(route[len(route)-1], name))
	}
	return route
}
