package cgroupfs

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Cgroup is a directory in a hierarchy. It need not exist.
type Cgroup struct {
	*Hierarchy
	Dir string
}

// File returns the path of one of the cgroup's control files.
func (c Cgroup) File(name string) string { return c.Dir + "/" + name }

// Child returns the cgroup at the end of names.
func (c Cgroup) Child(names ...string) Cgroup {
	for _, name := range names {
		c.Dir = c.File(name)
	}
	return c
}

// Parent returns the cgroup above c, which must not be the top.
func (c Cgroup) Parent() Cgroup { return Cgroup{c.Hierarchy, filepath.Dir(c.Dir)} }

// SubtreeControl is the file in which a v2 cgroup hands controllers to its children.
const SubtreeControl = "cgroup.subtree_control"

// Exists reports whether there is a file or directory at path.
func Exists(sys System, path string) bool {
	_, err := sys.Stat(path)
	return err == nil
}

// Lists reports whether a file of words, such as cgroup.controllers, has one.
func Lists(sys System, path, word string) (bool, error) {
	data, err := sys.ReadFile(path)
	return slices.Contains(strings.Fields(string(data)), word), err
}

// WalkUp visits every directory below dir, each before its parent, and dir
// last. What vanishes meanwhile is passed over.
func WalkUp(sys System, dir string, visit func(dir string) error) error {
	info, err := sys.Stat(dir)
	if err != nil {
		return IgnoreGone(err)
	}
	if info.HasSubdirs {
		names, err := sys.Subdirs(dir)
		if err != nil {
			return IgnoreGone(err)
		}
		for _, name := range names {
			if err := WalkUp(sys, dir+"/"+name, visit); err != nil {
				return err
			}
		}
	}
	return IgnoreGone(visit(dir))
}

// RemoveTree removes dir and the cgroups below it. It fails with EBUSY at the
// first one that has a process.
func RemoveTree(sys System, dir string) error { return WalkUp(sys, dir, sys.Rmdir) }

// Pids returns the processes in dir itself. A process of another pid namespace
// is listed as 0, which must never be signalled or moved: it means the caller.
func Pids(sys System, dir string) ([]int, error) {
	data, err := sys.ReadFile(dir + "/cgroup.procs")
	if errors.Is(err, syscall.EOPNOTSUPP) {
		return nil, nil // a threaded cgroup, whose processes its domain lists
	} else if err != nil {
		return nil, err
	}
	var pids []int
	for word := range bytes.FieldsSeq(data) {
		pid, err := strconv.ParseUint(string(word), 10, 31)
		if err != nil {
			return nil, fmt.Errorf("%s/cgroup.procs: %w", dir, err)
		}
		pids = append(pids, int(pid))
	}
	return pids, nil
}

// TreePids is [Pids] for dir and every cgroup below it.
func TreePids(sys System, dir string) ([]int, error) {
	var all []int
	err := WalkUp(sys, dir, func(dir string) error {
		pids, err := Pids(sys, dir)
		all = append(all, pids...)
		return err
	})
	return all, err
}

// Populated reports whether a process lives in or below c.
func Populated(sys System, c Cgroup) (bool, error) {
	if c.V2 {
		events, err := sys.ReadFile(c.File("cgroup.events"))
		return bytes.Contains(events, []byte("populated 1")), IgnoreGone(err)
	}
	pids, err := TreePids(sys, c.Dir)
	return len(pids) > 0, err
}
