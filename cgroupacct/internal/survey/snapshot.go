package survey

import (
	"slices"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Snapshot is a copy of the files that show what a cgroup can do. The cgroup
// itself may be gone by now.
type Snapshot struct {
	cgroupfs.Cgroup
	files map[string]string
}

func takeSnapshot(sys cgroupfs.Files, c cgroupfs.Cgroup) *Snapshot {
	s := &Snapshot{c, map[string]string{}}
	for _, name := range []string{
		"cgroup.controllers", "cgroup.freeze", "cgroup.kill", "cpu.stat", "cpuacct.stat", "cpuset.cpus",
		"memory.stat", "memory.current", "memory.peak", "memory.swap.current", "memory.events",
		"memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.memsw.limit_in_bytes", "memory.oom_control",
	} {
		if cgroupfs.Exists(sys, c.File(name)) {
			content, _ := sys.ReadFile(c.File(name)) // cgroup.kill cannot be read
			s.files[name] = string(content)
		}
	}
	return s
}

// Has reports whether the cgroup has a file.
func (s *Snapshot) Has(file string) bool {
	if s == nil {
		return false
	}
	_, ok := s.files[file]
	return ok
}

// Lists reports whether a file of the cgroup has a word.
func (s *Snapshot) Lists(file, word string) bool {
	return s != nil && slices.Contains(strings.Fields(s.files[file]), word)
}

// Either picks the name that suits the cgroup's version.
func (s *Snapshot) Either(v1, v2 string) string {
	if s != nil && s.V2 {
		return v2
	}
	return v1
}
