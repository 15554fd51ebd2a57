package releaseagent

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Limits on the trees that a job's user can build.
const (
	maxDepth       = 4096
	maxPathBytes   = 64 << 10
	maxSearchDepth = 32 // below the mount point, for the start of a job hierarchy
)

// slurmstepdLeaf is where Slurm on v2 keeps the daemon that manages a step.
const slurmstepdLeaf = "slurm"

// opaqueJobName is what Slurm 26.05 calls a job's directory, in place of job_J.
var opaqueJobName = regexp.MustCompile(`^s[0-9A-Z]{13}$`)

var errTooDeep = fmt.Errorf("nested past %d levels or %d bytes", maxDepth, maxPathBytes)

// prefixRule knows where job hierarchies start. The zero value is the default.
type prefixRule struct {
	path     string // with a leading slash
	anchored bool   // at the mount point
}

func newPrefixRule(prefix string) (prefixRule, error) {
	if prefix == "" {
		return prefixRule{}, nil
	}
	path, err := cleanPath("/" + prefix)
	if err != nil || path == "/" || len(prefix) > 1024 {
		return prefixRule{}, fmt.Errorf(`prefix %.80q: want a directory such as jobstep or /slurm, without "..", in at most 1,024 bytes`, prefix)
	}
	return prefixRule{path, filepath.IsAbs(prefix)}, nil
}

func (r prefixRule) matches(parent place, name string) bool {
	if r.path == "" {
		// A step's own "slurm" is its slurmstepdLeaf.
		node, perNode := strings.CutPrefix(name, "slurm_")
		return name == cgroupfs.DefaultPrefix || name == "slurm" && parent.role != stepRole || perNode && node != ""
	}
	path := parent.File(name)[len(parent.Mount):]
	return path == r.path || !r.anchored && strings.HasSuffix(path, r.path)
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

	inJobs    bool            // it is in a job hierarchy, so it may be removed
	user      cgroupfs.Cgroup // the nearest uid_U at or above it
	step      jobstep.StepID  // of the nearest step at or above it
	belowStep bool
	task      taskState // of the nearest task at or above it
}

type taskState uint8

const (
	noTask taskState = iota
	endedTask
	runningTask // what is below it is the job's own, except for a nested hierarchy
)

// claimable reports whether c is a step with a uid_U two levels up.
func (c place) claimable() bool { return c.role == stepRole && c.user.Dir == c.Parent().Parent().Dir }

// isSlurmV2Step reports whether c is a removable step with no uid_U level above it.
func (c place) isSlurmV2Step() bool { return c.role == stepRole && c.inJobs && c.V2 && !c.claimable() }

// child takes a task to have ended until [pass.noteRunning] finds otherwise.
func (r prefixRule) child(parent place, name string) place {
	c := parent
	c.Cgroup, c.name, c.depth, c.role = parent.Child(name), name, parent.depth+1, noRole
	c.inJobs = parent.inJobs && (parent.role != taskRole || parent.task != runningTask)
	c.belowStep = !parent.step.IsZero()
	if r.matches(parent, name) && (!c.inJobs || !c.belowStep) {
		c.role, c.inJobs = prefixRole, true
	} else if parent.role == stepRole && strings.HasPrefix(name, cgroupfs.TaskPrefix) {
		c.role, c.task = taskRole, endedTask
	} else if _, ok := cgroupfs.ParseUIDName(name); ok {
		c.role, c.user = userRole, c.Cgroup
	} else if id, ok := stepOf(parent.name, name); ok {
		c.role, c.step = stepRole, id
	} else if c.V2 && name == cgroupfs.ManagerLeaf {
		c.inJobs = true // a manager that was killed leaves it behind
	}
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
