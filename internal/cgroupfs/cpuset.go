package cgroupfs

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// The two files that make a cpuset.
const (
	CPUsFile = "cpuset.cpus"
	MemsFile = "cpuset.mems"
)

// Set is CPUs or memory nodes, sorted and without repeats.
type Set []int

// Union returns the set of all the numbers given.
func Union(sets ...Set) Set {
	all := slices.Concat(sets...)
	slices.Sort(all)
	return slices.Compact(all)
}

// Contains reports whether s has every member of other.
func (s Set) Contains(other Set) bool { return len(Union(s, other)) == len(s) }

// String returns the kernel's form of the list.
func (s Set) String() string {
	var parts []string
	for i := 0; i < len(s); i++ {
		part := strconv.Itoa(s[i])
		first := i
		for i+1 < len(s) && s[i+1] == s[i]+1 {
			i++
		}
		if i > first {
			part += "-" + strconv.Itoa(s[i])
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ",")
}

// ReadSet reads a file such as cpuset.cpus.
func ReadSet(sys Files, path string) (Set, error) {
	data, err := sys.ReadFile(path)
	if err != nil {
		return nil, err
	}
	set, err := kerneltext.ParseList(string(data))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return set, nil
}

// WriteSet writes one. The newline matters: an empty write changes nothing.
func WriteSet(sys Files, path string, set Set) error {
	return sys.WriteFile(path, set.String()+"\n")
}

// InheritCpuset gives a v1 cpuset that has no CPUs or no memory nodes its
// parent's. Until it has both, no process can join it.
func InheritCpuset(sys Files, c Cgroup) error {
	for _, file := range []string{CPUsFile, MemsFile} {
		set, err := ReadSet(sys, c.File(file))
		if err == nil && len(set) == 0 {
			if set, err = ReadSet(sys, c.Parent().File(file)); err == nil {
				err = WriteSet(sys, c.File(file), set)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
