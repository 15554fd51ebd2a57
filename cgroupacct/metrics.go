package cgroupacct

import (
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/stat"
)

// The metrics of a task or a step. Each means the same on cgroup v1 and v2, and
// covers every descendant process and sub-cgroup.
var (
	// MemoryCurrent is all the memory that is charged now, page cache included.
	MemoryCurrent = stat.MemoryCurrent
	// MemoryPeak is the highest that MemoryCurrent has been.
	MemoryPeak = stat.MemoryPeak
	// MemoryPeakIsSampled is 0 if the kernel tracked MemoryPeak, and 1 if that
	// is only the highest of the samples taken, and so may be too low.
	MemoryPeakIsSampled = stat.MemoryPeakIsSampled
	// MemoryRSS is resident anonymous memory: heap and stacks.
	MemoryRSS = stat.MemoryRSS
	// MemoryCache is the page cache, which includes MemoryShared.
	MemoryCache = stat.MemoryCache
	// MemoryShared is shared memory and files on tmpfs.
	MemoryShared = stat.MemoryShared
	// MemorySwap is what has been swapped out and is not in memory as well.
	MemorySwap = stat.MemorySwap
	// MemoryWorkingSet is MemoryCurrent less the inactive page cache.
	MemoryWorkingSet = stat.MemoryWorkingSet
	// MajorFaults counts the page faults that had to wait for storage.
	MajorFaults = stat.MajorFaults
	// OOMKills counts the processes that the kernel killed for lack of memory.
	OOMKills = stat.OOMKills
	// CPUUser is CPU time spent in user mode.
	CPUUser = stat.CPUUser
	// CPUSystem is CPU time spent in the kernel.
	CPUSystem = stat.CPUSystem
)

func allMetrics() []jobstep.Metric {
	return append([]jobstep.Metric{
		MemoryCurrent, MemoryPeak, MemoryPeakIsSampled, MemoryRSS, MemoryCache, MemoryShared,
		MemorySwap, MemoryWorkingSet, MajorFaults, OOMKills, CPUUser, CPUSystem,
	}, detailMetrics()...)
}

// raise sets m to value unless it is that high already.
func raise(usage *jobstep.Usage, m jobstep.Metric, value uint64) {
	old, _ := usage.Get(m)
	usage.Set(m, max(old, value))
}
