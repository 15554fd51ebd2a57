package taskio

import (
	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio/internal/probes"
)

// MetricsOf returns the metrics of "lustre" or "nfs", which are counters of
// [jobstep.TaskScope], named as in nfs_task_reads and nfs_task_opens. Reads and
// writes are calls that moved data. Gaps is the number of causes for which the
// figures may be too low.
func MetricsOf(fsType string) fsacct.Metrics {
	m := fsacct.MetricsOf(fsType + "_task")
	for _, metric := range []*jobstep.Metric{
		&m.Reads, &m.ReadBytes, &m.Writes, &m.WriteBytes, &m.Opens, &m.Stats, &m.Removes, &m.NameChanges, &m.Gaps,
	} {
		metric.Scope = jobstep.TaskScope
	}
	return m
}

// WaitOf returns lustre_task_wait_nanoseconds or nfs_task_wait_nanoseconds: the
// time that a task has spent in reads, writes and flushes, and waiting for a server's
// reply in any other call, summed over its threads and asynchronous requests.
func WaitOf(fsType string) jobstep.Metric {
	return jobstep.Metric{Name: fsType + "_task_wait_nanoseconds", Unit: jobstep.Nanoseconds, Kind: jobstep.Counter, Scope: jobstep.TaskScope}
}

func add(total *probes.Traffic, more probes.Traffic) {
	total.Counters.Reads += more.Counters.Reads
	total.Counters.ReadBytes += more.Counters.ReadBytes
	total.Counters.Writes += more.Counters.Writes
	total.Counters.WriteBytes += more.Counters.WriteBytes
	total.Metadata.Opens += more.Metadata.Opens
	total.Metadata.Stats += more.Metadata.Stats
	total.Metadata.Removes += more.Metadata.Removes
	total.Metadata.NameChanges += more.Metadata.NameChanges
	total.Wait += more.Wait
	total.Mapped = total.Mapped || more.Mapped
}

func setCounters(usage *jobstep.Usage, fsType string, total fsacct.Counters, gaps int) {
	m := MetricsOf(fsType)
	usage.Set(m.Reads, total.Reads)
	usage.Set(m.ReadBytes, total.ReadBytes)
	usage.Set(m.Writes, total.Writes)
	usage.Set(m.WriteBytes, total.WriteBytes)
	usage.Set(m.Gaps, uint64(gaps))
}

func setMetadataAndWait(usage *jobstep.Usage, fsType string, total probes.Traffic) {
	m := MetricsOf(fsType)
	usage.Set(m.Opens, total.Metadata.Opens)
	usage.Set(m.Stats, total.Metadata.Stats)
	usage.Set(m.Removes, total.Metadata.Removes)
	usage.Set(m.NameChanges, total.Metadata.NameChanges)
	usage.Set(WaitOf(fsType), uint64(total.Wait))
}
