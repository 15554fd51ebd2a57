// Package spawn starts a process in the cgroups of a task.
//
// [Start] takes a manager's own exec.Cmd, and changes as little of it as it can. A
// [Forker] is for supervised tasks, whose whole starting state we choose. A step's
// keeper links this package, so it imports nothing heavy.
package spawn

import (
	"errors"
	"os"
	"slices"
	"strconv"

	"github.com/jobstep/jobstep/internal/errkind"
)

// Placement is where and how a task begins. It is plain data, and its JSON form
// passes between releases. The zero value has no cgroups.
//
// It names no CPUs: a task gets all that its cgroups allow when it starts.
type Placement struct {
	// Cgroups has at most one cgroup of each hierarchy.
	Cgroups []Cgroup `json:"cgroups,omitempty"`
	// OOMScore is the task's oom_score_adj. With 0 the task keeps the score of
	// the process that starts it, unless that is negative.
	OOMScore int `json:"oom_score,omitempty"`
	// Env is added to the command's environment.
	Env []string `json:"env,omitempty"`
}

// Cgroup is a directory in a mounted hierarchy.
type Cgroup struct {
	Dir   string `json:"dir"`
	Mount string `json:"mount"`
	// Root is the cgroup at Mount, as /proc/self/cgroup would name it.
	Root string `json:"root"`
	V2   bool   `json:"v2,omitempty"`
	// Options are the mount's, which on v1 include its controllers.
	Options []string `json:"options,omitempty"`
}

// OfTask returns a task's cgroups from those of its step.
func OfTask(step []Cgroup, task int) []Cgroup {
	cgroups := slices.Clone(step)
	for i := range cgroups {
		cgroups[i].Dir += "/task_" + strconv.Itoa(task)
	}
	return cgroups
}

// byVersion returns the v1 cgroups, and the v2 one or nil.
func byVersion(cgroups []Cgroup) (v1 []Cgroup, v2 *Cgroup) {
	for _, c := range cgroups {
		if c.V2 {
			v2 = &c
		} else {
			v1 = append(v1, c)
		}
	}
	return v1, v2
}

// writeFile makes one write to a file that exists.
func writeFile(path, text string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(text)
	return err
}

func unsupported(reason string) error { return errkind.New(reason, errors.ErrUnsupported) }
