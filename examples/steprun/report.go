package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/taskio"
)

func openReport(path string) (save func(supervisor.Record) error, err error) {
	switch path {
	case "":
		return func(supervisor.Record) error { return nil }, nil
	case "-":
		return func(record supervisor.Record) error { return json.NewEncoder(os.Stdout).Encode(record) }, nil
	}
	file, err := os.Create(path)
	return func(record supervisor.Record) error {
		return errors.Join(json.NewEncoder(file).Encode(record), file.Close())
	}, err
}

func printRecord(w io.Writer, record supervisor.Record) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	rss := record.Stats[cgroupacct.MemoryRSS.Name]
	row := func(name string, status int, end time.Time, usage jobstep.Usage, hadMaxRSS bool) {
		cells := []string{name, "-", "-", format(usage, cgroupacct.MemoryPeak), "-"}
		if status != cgroupacct.UnknownStatus {
			cells[1] = strconv.Itoa(status)
		}
		if !end.IsZero() {
			cells[2] = fmt.Sprintf("%.3f s", end.Sub(record.Start).Seconds())
		}
		if hadMaxRSS && rss.Max > 0 { // 0 means that no sample came while it ran
			cells[4] = jobstep.Size(rss.Max).String()
		}
		for _, m := range []jobstep.Metric{cgroupacct.CPUUser, cgroupacct.CPUSystem, cgroupacct.MajorFaults, cgroupacct.OOMKills} {
			cells = append(cells, format(usage, m))
		}
		fmt.Fprint(table, strings.Join(cells, "\t"), "\t\n")
	}
	fmt.Fprintln(table, "task\tstatus\telapsed\tpeak memory\tMaxRSS\tuser CPU\tsystem CPU\tmajor faults\tOOM kills\t")
	for _, task := range record.Tasks {
		row(strconv.Itoa(task.Task), task.Status, task.End, task.Usage, task.Task == rss.MaxTask)
	}
	row("step", record.Status(), record.End, record.Usage, true)
	_ = table.Flush()

	if record.Cause != "" {
		fmt.Fprintf(w, "State %s: %s.\n", record.State, record.Cause)
	}
	if sampled, _ := record.Usage.Get(cgroupacct.MemoryPeakIsSampled); sampled == 1 {
		fmt.Fprintln(w, "The peaks are sampled, and may be too low.")
	}
	if kills, _ := record.Usage.Get(cgroupacct.OOMKills); kills > 0 {
		fmt.Fprintln(w, "The step ran out of memory, and the kernel killed part of it.")
	}
	for _, fsType := range []string{"lustre", "nfs"} {
		printTraffic(w, fsType+", whole node", record.Usage, fsacct.MetricsOf(fsType))
		printTraffic(w, fsType+", this step", record.Usage, taskio.MetricsOf(fsType))
	}
	if len(record.Incomplete) > 0 {
		fmt.Fprintf(w, "These may be too low or missing: %s.\n", strings.Join(record.Incomplete, ", "))
	}
}

func printTraffic(w io.Writer, what string, usage jobstep.Usage, m fsacct.Metrics) {
	if _, ok := usage.Get(m.Reads); ok {
		fmt.Fprintf(w, "%s: reads %s (%s), writes %s (%s)\n", what,
			format(usage, m.Reads), format(usage, m.ReadBytes), format(usage, m.Writes), format(usage, m.WriteBytes))
	}
}

func format(usage jobstep.Usage, m jobstep.Metric) string {
	value, ok := usage.Get(m)
	switch {
	case !ok:
		return "-"
	case m.Unit == jobstep.Bytes:
		return jobstep.Size(value).String()
	case m.Unit == jobstep.Nanoseconds:
		return fmt.Sprintf("%.3f s", time.Duration(value).Seconds())
	}
	return strconv.FormatUint(value, 10)
}
