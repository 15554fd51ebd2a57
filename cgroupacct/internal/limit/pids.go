package limit

import (
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// MostPids returns c's limit on processes, if it has one.
func MostPids(sys cgroupfs.Files, c cgroupfs.Cgroup) (most int64, limited bool) {
	return readCount(sys, c.File("pids.max"))
}

// CurrentPids returns how many count against that limit.
func CurrentPids(sys cgroupfs.Files, c cgroupfs.Cgroup) int64 {
	current, _ := readCount(sys, c.File("pids.current"))
	return current
}

// readCount reports false for "max", and for a file that cannot be read.
func readCount(sys cgroupfs.Files, path string) (count int64, ok bool) {
	text, _ := sys.ReadFile(path)
	count, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return count, err == nil
}
