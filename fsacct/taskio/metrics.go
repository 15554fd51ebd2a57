package taskio

import (
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
)

// MetricsOf returns the metrics of "lustre" or "nfs", which are counters of
// [jobstep.TaskScope]: nfs_task_reads, nfs_task_read_bytes, nfs_task_writes,
// nfs_task_write_bytes and nfs_task_gaps. Reads and writes are calls that moved
// data. Gaps is the number of causes for which the step's figures may be too low.
func MetricsOf(fsType string) fsacct.Metrics {
	m := fsacct.MetricsOf(fsType + "_task")
	for _, metric := range []*jobstep.Metric{&m.Reads, &m.ReadBytes, &m.Writes, &m.WriteBytes, &m.Gaps} {
		metric.Scope = jobstep.TaskScope
	}
	return m
}

func add(total *fsacct.Counters, more fsacct.Counters) {
	total.Reads += more.Reads
	total.ReadBytes += more.ReadBytes
	total.Writes += more.Writes
	total.WriteBytes += more.WriteBytes
}

func setUsage(usage *jobstep.Usage, m fsacct.Metrics, total fsacct.Counters, gaps int) {
	usage.Set(m.Reads, total.Reads)
	usage.Set(m.ReadBytes, total.ReadBytes)
	usage.Set(m.Writes, total.Writes)
	usage.Set(m.WriteBytes, total.WriteBytes)
	usage.Set(m.Gaps, uint64(gaps))
}
