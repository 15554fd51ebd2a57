package hierarchy

import (
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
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
	earlier := map[int]unix.CPUSetDynamic{}
	visited := 0
	// A thread that cannot be found or bound is no reason to refuse the controller.
	_ = cgroupfs.Walk(t.sys, c.Dir, func(at cgroupfs.Cursor) error {
		visited++
		if visited > maxAffinityCgroups {
			return fs.SkipAll
		}
		threads, _ := at.ReadFile("cgroup.threads")
		for word := range strings.FieldsSeq(string(threads)) {
			cpus := unix.NewCPUSet(spawn.MaxCPUs)
			tid, _ := strconv.Atoi(word)
			if tid > 0 && unix.SchedGetaffinityDynamic(tid, cpus) == nil {
				earlier[tid] = cpus
			}
		}
		return nil
	})
	return func() {
		for tid, cpus := range earlier {
			now := unix.NewCPUSet(spawn.MaxCPUs)
			if unix.SchedGetaffinityDynamic(tid, now) == nil && !slices.Equal(now, cpus) {
				_ = unix.SchedSetaffinityDynamic(tid, cpus)
			}
		}
	}
}
