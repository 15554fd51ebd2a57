package hierarchy

import (
	"io/fs"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"golang.org/x/sys/unix"
)

// maxAffinityCgroups bounds the walk of noteAffinities, which runs under the lock.
const maxAffinityCgroups = 20_000

// noteAffinities is for enabling the cpuset controller in c. Before Linux 6.2
// that gives every thread below c all CPUs, whatever it had bound itself to.
// restore binds them again.
func (t *tree) noteAffinities(c cgroupfs.Cgroup) (restore func()) {
	if _, isHost := t.sys.(cgroupfs.Host); !isHost {
		return func() {}
	}
	earlier := map[int]unix.CPUSet{}
	visited := 0
	// A thread that cannot be found or bound is no reason to refuse the controller.
	_ = cgroupfs.Walk(t.sys, c.Dir, func(at cgroupfs.Cursor) error {
		visited++
		if visited > maxAffinityCgroups {
			return fs.SkipAll
		}
		threads, _ := at.ReadFile("cgroup.threads")
		for word := range strings.FieldsSeq(string(threads)) {
			var cpus unix.CPUSet
			tid, _ := strconv.Atoi(word)
			if tid > 0 && unix.SchedGetaffinity(tid, &cpus) == nil {
				earlier[tid] = cpus
			}
		}
		return nil
	})
	return func() {
		for tid, cpus := range earlier {
			var now unix.CPUSet
			if unix.SchedGetaffinity(tid, &now) == nil && now != cpus {
				_ = unix.SchedSetaffinity(tid, &cpus)
			}
		}
	}
}
