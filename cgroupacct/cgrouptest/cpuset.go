package cgrouptest

import (
	"slices"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/kerneltext"
)

// allOf returns what the host has for a cpuset file.
func allOf(file string) string {
	if file == cgroupfs.CPUsFile {
		return "0-3"
	}
	return "0"
}

func mustSet(list string) cgroupfs.Set {
	set, _ := kerneltext.ParseList(list) // only checked lists are stored
	return set
}

// effective is v2's: a set that shares nothing with its parent's is ignored.
func (c *cgroup) effective(file string) cgroupfs.Set {
	if c.parent == nil {
		return mustSet(allOf(file))
	}
	above := c.parent.effective(file)
	common := slices.DeleteFunc(mustSet(c.values[file]), func(n int) bool { return !slices.Contains(above, n) })
	if len(common) == 0 {
		return above
	}
	return common
}

func (c *cgroup) writeCpuset(file, list string) error {
	members, err := kerneltext.ParseList(list)
	set := cgroupfs.Set(members)
	switch {
	case err != nil:
		return syscall.EINVAL
	case !mustSet(allOf(file)).Contains(set):
		return syscall.ERANGE
	case len(set) == 0 && c.values[file] != "" && c.population > 0:
		return syscall.ENOSPC
	}
	if !c.hierarchy.isV2() {
		if c.parent == nil || !mustSet(c.parent.values[file]).Contains(set) {
			return syscall.EACCES
		}
		for _, child := range c.children {
			if !set.Contains(mustSet(child.values[file])) {
				return syscall.EBUSY
			}
		}
	}
	c.values[file] = set.String()
	return nil
}
