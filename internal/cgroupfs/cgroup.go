package cgroupfs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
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
func (c Cgroup) File(name string) string {
	// The old /dev/cpuset mount has cpus in place of cpuset.cpus.
	short, isCpusets := strings.CutPrefix(name, "cpuset.")
	if isCpusets && c.Has("noprefix") {
		name = short
	}
	return c.Dir + "/" + name
}

// Child returns the cgroup at the end of names.
func (c Cgroup) Child(names ...string) Cgroup {
	for _, name := range names {
		c.Dir += "/" + name
	}
	return c
}

// Parent returns the cgroup above c, which must not be the top.
func (c Cgroup) Parent() Cgroup { return Cgroup{c.Hierarchy, filepath.Dir(c.Dir)} }

// SubtreeControl is the file in which a v2 cgroup hands controllers to its children.
const SubtreeControl = "cgroup.subtree_control"

// Exists reports whether there is a file or directory at path.
func Exists(sys Files, path string) bool {
	_, err := sys.Stat(path)
	return err == nil
}

// Lists reports whether a file of words, such as cgroup.controllers, has one.
func Lists(sys Files, path, word string) (bool, error) {
	data, err := sys.ReadFile(path)
	return slices.Contains(strings.Fields(string(data)), word), err
}

// Pids returns the processes in dir itself. A process of another pid namespace
// is listed as 0, which must never be signalled or moved: it means the caller.
func Pids(sys Files, dir string) ([]int, error) {
	return parsePids(sys.ReadFile(dir + "/cgroup.procs"))
}

func parsePids(list []byte, readErr error) ([]int, error) {
	if errors.Is(readErr, syscall.EOPNOTSUPP) {
		return nil, nil // a threaded cgroup, whose processes its domain lists
	} else if readErr != nil {
		return nil, readErr
	}
	var pids []int
	for word := range bytes.FieldsSeq(list) {
		pid, err := strconv.ParseUint(string(word), 10, 31)
		if err != nil {
			return nil, fmt.Errorf("cgroup.procs: %w", err)
		}
		pids = append(pids, int(pid))
	}
	return pids, nil
}

// TreePids is [Pids] for dir and every cgroup below it.
func TreePids(sys Files, dir string) ([]int, error) {
	var all []int
	err := Walk(sys, dir, func(c Cursor) error {
		pids, err := parsePids(c.ReadFile("cgroup.procs"))
		all = append(all, pids...)
		return err
	})
	return all, err
}

// Populated reports whether a process lives in or below c. On v1 that takes a
// walk, so it must not be asked with the [Lock] held.
func Populated(sys Files, c Cgroup) (populated bool, err error) {
	if c.V2 {
		events, err := sys.ReadFile(c.File("cgroup.events"))
		return bytes.Contains(events, []byte("populated 1")), IgnoreGone(err)
	}
	err = Walk(sys, c.Dir, func(c Cursor) error {
		pids, err := parsePids(c.ReadFile("cgroup.procs"))
		if len(pids) > 0 {
			populated = true
			return fs.SkipAll
		}
		return err
	})
	return populated, err
}
