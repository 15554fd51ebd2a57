package main

import (
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/prometheus/client_golang/prometheus"
)

// family is a jobstep metric as Prometheus sees it.
type family struct {
	metric jobstep.Metric
	desc   *prometheus.Desc
}

var jobFamilies = []family{
	perJob(cgroupacct.MemoryCurrent, "memory_bytes", "Memory charged to the job, page cache included."),
	perJob(cgroupacct.MemoryPeak, "memory_peak_bytes", "Most memory ever charged to the job, as the kernel tracked it."),
	perJob(cgroupacct.MemoryRSS, "memory_rss_bytes", "Resident anonymous memory: heap and stacks."),
	perJob(cgroupacct.MemoryCache, "memory_cache_bytes", "Page cache, shared memory included."),
	perJob(cgroupacct.MemoryShared, "memory_shared_bytes", "Shared memory and files on tmpfs."),
	perJob(cgroupacct.MemorySwap, "memory_swap_bytes", "Memory that is swapped out."),
	perJob(cgroupacct.MemoryWorkingSet, "memory_working_set_bytes", "Memory charged to the job, less the inactive page cache."),
	perJob(cgroupacct.MajorFaults, "memory_major_faults_total", "Page faults that waited for storage."),
	perJob(cgroupacct.OOMKills, "memory_oom_kills_total", "Processes killed for lack of memory."),
	perJob(cgroupacct.CPUUser, "cpu_user_seconds_total", "CPU time in user mode."),
	perJob(cgroupacct.CPUSystem, "cpu_system_seconds_total", "CPU time in the kernel."),
	perJob(cgroupacct.HugePages, "memory_huge_pages_bytes", "Explicit huge pages, which no other memory metric includes."),
	perJob(cgroupacct.PidsPeak, "pids_peak", "Most processes and threads at once."),
	perJob(cgroupacct.BlockReads, "block_reads_total", "Read requests to local disks."),
	perJob(cgroupacct.BlockReadBytes, "block_read_bytes_total", "Bytes read from local disks."),
	perJob(cgroupacct.BlockWrites, "block_writes_total", "Write requests to local disks."),
	perJob(cgroupacct.BlockWriteBytes, "block_write_bytes_total", "Bytes written to local disks."),
	perJob(cgroupacct.CPUThrottled, "cpu_throttled_seconds_total", "Time for which the job's CPU quota held it back."),
	perJob(cgroupacct.CPUThrottledPeriods, "cpu_throttled_periods_total", "Periods in which the job's CPU quota held it back."),
	perJob(cgroupacct.MemoryPressure, "memory_pressure_seconds_total", "Time in which some process stalled for memory."),
	perJob(cgroupacct.CPUPressure, "cpu_pressure_seconds_total", "Time in which some process waited for a CPU."),
	perJob(cgroupacct.IOPressure, "io_pressure_seconds_total", "Time in which some process waited for I/O."),
}

var (
	lustreMetrics  = fsacct.MetricsOf("lustre")
	lustreFamilies = []family{
		perNode(lustreMetrics.Reads, "Read calls on Lustre"),
		perNode(lustreMetrics.ReadBytes, "Bytes read from Lustre"),
		perNode(lustreMetrics.Writes, "Write calls on Lustre"),
		perNode(lustreMetrics.WriteBytes, "Bytes written to Lustre"),
		perNode(lustreMetrics.Gaps, "Resets and unmounts that may have hidden Lustre traffic"),
	}
)

var errorsDesc = prometheus.NewDesc("jobstep_scrape_errors", "Readings that failed in this scrape.", []string{"source"}, nil)

// perJob avoids the label "job", which Prometheus sets itself.
func perJob(m jobstep.Metric, name, help string) family {
	return family{m, prometheus.NewDesc("jobstep_job_"+name, help, []string{"job_id", "uid", "tree"}, nil)}
}

func perNode(m jobstep.Metric, help string) family {
	return family{m, prometheus.NewDesc("jobstep_node_"+m.Name+"_total", help+", for the whole node and not by job.", nil, nil)}
}

func (f family) sample(measured uint64, labels ...string) prometheus.Metric {
	kind, value := prometheus.GaugeValue, float64(measured)
	if f.metric.Kind == jobstep.Counter {
		kind = prometheus.CounterValue
	}
	if f.metric.Unit == jobstep.Nanoseconds {
		value /= 1e9
	}
	return prometheus.MustNewConstMetric(f.desc, kind, value, labels...)
}
