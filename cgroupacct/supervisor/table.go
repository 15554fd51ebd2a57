package supervisor

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
)

// String returns a table with a line for each task, and what else a person should
// know of the step. Its layout may change; programs should read the JSON form.
func (r Record) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "task\tstatus\telapsed\tpeak memory\tMaxRSS\tuser CPU\tsystem CPU\tmajor faults\tOOM kills\t")
	rss := r.Stats[cgroupacct.MemoryRSS.Name]
	for _, task := range r.Tasks {
		var maxRSS uint64
		if task.Task == rss.MaxTask {
			maxRSS = rss.Max
		}
		r.writeRow(table, strconv.Itoa(task.Task), task, maxRSS)
	}
	whole := "step"
	if r.Job != nil {
		whole = "job"
		if r.Job.Adopted.Len() > 0 {
			r.writeRow(table, "adopted", TaskRecord{Status: cgroupacct.UnknownStatus, Usage: r.Job.Adopted}, 0)
		}
	}
	r.writeRow(table, whole, TaskRecord{Status: r.Status(), End: r.End, Suspended: r.Suspended, Usage: r.Usage}, rss.Max)
	_ = table.Flush() // a strings.Builder cannot fail

	if r.Cause != "" {
		fmt.Fprintf(&text, "State %s: %s.\n", r.State, r.Cause)
	}
	if r.LeftoversKilled > 0 {
		fmt.Fprintf(&text, "Processes that the tasks left running were killed: %d.\n", r.LeftoversKilled)
	}
	if r.Job != nil {
		fmt.Fprintln(&text, r.Job.describeSteps())
	}
	r.writeEfficiency(&text)
	if sampled, _ := r.Usage.Get(cgroupacct.MemoryPeakIsSampled); sampled == 1 {
		fmt.Fprintln(&text, "The peaks are sampled, and may be too low.")
	}
	if kills, _ := r.Usage.Get(cgroupacct.OOMKills); kills > 0 {
		fmt.Fprintf(&text, "The %s ran out of memory, and the kernel killed part of it.\n", whole)
	}
	writeTraffic(&text, r.Usage)
	if len(r.Incomplete) > 0 {
		fmt.Fprintf(&text, "These may be too low or missing: %s.\n", strings.Join(r.Incomplete, ", "))
	}
	return strings.TrimSuffix(text.String(), "\n")
}

// writeRow takes a maxRSS of 0 to mean that none was sampled.
func (r Record) writeRow(w io.Writer, name string, task TaskRecord, maxRSS uint64) {
	status, elapsed, rss := "-", "-", "-"
	if task.Status != cgroupacct.UnknownStatus {
		status = strconv.Itoa(task.Status)
	}
	if !task.End.IsZero() {
		elapsed = seconds(r.elapsedAt(task.End, task.Suspended))
	}
	if maxRSS > 0 {
		rss = jobstep.Size(maxRSS).String()
	}
	cells := []string{name, status, elapsed, cell(task.Usage, cgroupacct.MemoryPeak), rss}
	for _, m := range []jobstep.Metric{cgroupacct.CPUUser, cgroupacct.CPUSystem, cgroupacct.MajorFaults, cgroupacct.OOMKills} {
		cells = append(cells, cell(task.Usage, m))
	}
	fmt.Fprint(w, strings.Join(cells, "\t"), "\t\n")
}

// writeEfficiency compares the usage with what was granted, or else with the limits.
func (r Record) writeEfficiency(w io.Writer) {
	// A merged record has the usage of all its nodes, and the limits of one.
	nodes := strings.Count(r.Host, ",") + 1
	granted := r.Limits.Allocation
	cores := float64(len(granted.CPUs))
	if cores == 0 {
		cores = float64(len(r.Limits.CPUs))
		if quota := r.Limits.CPUQuota; quota > 0 {
			cores = min(cmp.Or(cores, quota), quota)
		}
	}
	user, hasUser := r.Usage.Get(cgroupacct.CPUUser)
	system, hasSystem := r.Usage.Get(cgroupacct.CPUSystem)
	if offered := cores * float64(nodes) * r.Elapsed().Seconds(); offered > 0 && hasUser && hasSystem {
		used := time.Duration(user + system).Seconds()
		fmt.Fprintf(w, "CPU efficiency: %.1f%% (%.3f of %.3f core-seconds)\n", 100*used/offered, used, offered)
	}
	peak, hasPeak := r.Usage.Get(cgroupacct.MemoryPeak)
	if offered := cmp.Or(granted.Memory, r.Limits.Memory) * jobstep.Size(nodes); offered > 0 && hasPeak {
		fmt.Fprintf(w, "Memory efficiency: %.1f%% (a peak of %s in %s)\n", 100*float64(peak)/float64(offered), jobstep.Size(peak), offered)
	}
}

// writeTraffic knows a file system by the names of its metrics, such as nfs_reads
// from package fsacct and nfs_task_reads from package taskio.
func writeTraffic(w io.Writer, usage jobstep.Usage) {
	for m := range usage.All() {
		prefix, isTraffic := strings.CutSuffix(m.Name, "_reads")
		_, hasGaps := usage.Get(jobstep.Metric{Name: prefix + "_gaps"})
		if !isTraffic || !hasGaps {
			continue
		}
		what := prefix + ", whole node"
		if fsType, isOwn := strings.CutSuffix(prefix, "_task"); isOwn {
			what = fsType + ", this step"
		}
		of := func(suffix string, unit jobstep.Unit) string {
			return cell(usage, jobstep.Metric{Name: prefix + suffix, Unit: unit})
		}
		fmt.Fprintf(w, "%s: reads %s (%s), writes %s (%s)\n", what,
			of("_reads", jobstep.Count), of("_read_bytes", jobstep.Bytes), of("_writes", jobstep.Count), of("_write_bytes", jobstep.Bytes))
	}
}

func cell(usage jobstep.Usage, m jobstep.Metric) string {
	value, ok := usage.Get(m)
	switch {
	case !ok:
		return "-"
	case m.Unit == jobstep.Bytes:
		return jobstep.Size(value).String()
	case m.Unit == jobstep.Nanoseconds:
		return seconds(time.Duration(value))
	}
	return strconv.FormatUint(value, 10)
}

func seconds(d time.Duration) string { return fmt.Sprintf("%.3f s", d.Seconds()) }
