// Package stat reads the figures of one cgroup, on v1 or v2.
package stat

import "github.com/jobstep/jobstep"

// The metrics, which package cgroupacct exports and describes.
var (
	MemoryCurrent       = metric("memory_bytes", jobstep.Bytes, jobstep.Gauge)
	MemoryPeak          = metric("memory_peak_bytes", jobstep.Bytes, jobstep.Peak)
	MemoryPeakIsSampled = metric("memory_peak_is_sampled", jobstep.Count, jobstep.Gauge)
	MemoryRSS           = metric("memory_rss_bytes", jobstep.Bytes, jobstep.Gauge)
	MemoryCache         = metric("memory_cache_bytes", jobstep.Bytes, jobstep.Gauge)
	MemoryShared        = metric("memory_shared_bytes", jobstep.Bytes, jobstep.Gauge)
	MemorySwap          = metric("memory_swap_bytes", jobstep.Bytes, jobstep.Gauge)
	MemoryWorkingSet    = metric("memory_working_set_bytes", jobstep.Bytes, jobstep.Gauge)
	MajorFaults         = metric("memory_major_faults", jobstep.Count, jobstep.Counter)
	OOMKills            = metric("memory_oom_kills", jobstep.Count, jobstep.Counter)
	CPUUser             = metric("cpu_user_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
	CPUSystem           = metric("cpu_system_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)

	HugePages           = metric("memory_huge_pages_bytes", jobstep.Bytes, jobstep.Gauge)
	PidsPeak            = metric("pids_peak", jobstep.Count, jobstep.Peak)
	BlockReads          = metric("block_reads", jobstep.Count, jobstep.Counter)
	BlockReadBytes      = metric("block_read_bytes", jobstep.Bytes, jobstep.Counter)
	BlockWrites         = metric("block_writes", jobstep.Count, jobstep.Counter)
	BlockWriteBytes     = metric("block_write_bytes", jobstep.Bytes, jobstep.Counter)
	CPUThrottled        = metric("cpu_throttled_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
	CPUThrottledPeriods = metric("cpu_throttled_periods", jobstep.Count, jobstep.Counter)
	MemoryPressure      = metric("memory_pressure_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
	CPUPressure         = metric("cpu_pressure_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
	IOPressure          = metric("io_pressure_nanoseconds", jobstep.Nanoseconds, jobstep.Counter)
)

func metric(name string, unit jobstep.Unit, kind jobstep.Kind) jobstep.Metric {
	return jobstep.Metric{Name: name, Unit: unit, Kind: kind, Scope: jobstep.TaskScope}
}

// less is a - b, or 0: the kernel's files are not one snapshot.
func less(a, b uint64) uint64 { return a - min(a, b) }
