package cgroupacct

import "github.com/jobstep/jobstep"

// The metrics of a task or a step. Each means the same on cgroup v1 and v2, and
// covers every descendant process and sub-cgroup.
var (
	// MemoryCurrent is all the memory that is charged now, page cache included.
	MemoryCurrent = metric("memory_bytes", jobstep.Bytes, jobstep.Gauge)
	// MemoryPeak is the highest that MemoryCurrent has been.
	MemoryPeak = metric("memory_peak_bytes", jobstep.Bytes, jobstep.Peak)
	// MemoryPeakIsSampled is 0 if the kernel tracked MemoryPeak, and 1 if that
	// is only the highest of the samples taken, and so may be too low.
	MemoryPeakIsSampled = metric("memory_peak_is_sampled", jobstep.Count, jobstep.Gauge)
	// MemoryRSS is resident anonymous memory: heap and stacks.
	MemoryRSS = metric("memory_rss_bytes", jobstep.Bytes, jobstep.Gauge)
	// MemoryCache is the page cache, which includes MemoryShared.
	MemoryCache = metric("memory_cache_bytes", jobstep.Bytes, jobstep.Gauge)
	// MemoryShared is shared memory and files on tmpfs.
	MemoryShared = metric("memory_shared_bytes", jobstep.Bytes, jobstep.Gauge)
	// MemorySwap is what has been swapped out and is not in memory as well.
	MemorySwap = metric("memory_swap_bytes", jobstep.Bytes, jobstep.Gauge)
	// MemoryWorkingSet is MemoryCurrent less the inactive page cache.
	MemoryWorkingSet = metric("memory_working_set_bytes", jobstep.Bytes, jobstep.Gauge)
	// MajorFaults counts the page faults that had to wait for storage.
	MajorFaults = metric("memory_major_faults", jobstep.Count, jobstep.Counter)
	// OOMKills counts the processes that the kernel killed for lack of memory.
	OOMKills = metric("memory_oom_kills", jobstep.Count, jobstep.Counter)
	// CPUUser is CPU time spent in user mode.
	CPUUser = metric("cpu_user_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
	// CPUSystem is CPU time spent in the kernel.
	CPUSystem = metric("cpu_system_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
)

func metric(name string, unit jobstep.Unit, kind jobstep.Kind) jobstep.Metric {
	return jobstep.Metric{Name: name, Unit: unit, Kind: kind, Scope: jobstep.TaskScope}
}

func allMetrics() []jobstep.Metric {
	return []jobstep.Metric{
		MemoryCurrent, MemoryPeak, MemoryPeakIsSampled, MemoryRSS, MemoryCache, MemoryShared,
		MemorySwap, MemoryWorkingSet, MajorFaults, OOMKills, CPUUser, CPUSystem,
	}
}

// raise sets m to value unless it is that high already.
func raise(usage *jobstep.Usage, m jobstep.Metric, value uint64) {
	old, _ := usage.Get(m)
	usage.Set(m, max(old, value))
}

// less is a - b, or 0: the kernel's files are not one snapshot.
func less(a, b uint64) uint64 { return a - min(a, b) }
