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
	"github.com/jobstep/jobstep/fsacct"
)

// openReport opens the file before the job runs, while a wrong path loses nothing.
func openReport(path string) (save func(cgroupacct.Report) error, err error) {
	switch path {
	case "":
		return func(cgroupacct.Report) error { return nil }, nil
	case "-":
		return func(report cgroupacct.Report) error { return json.NewEncoder(os.Stdout).Encode(report) }, nil
	}
	file, err := os.Create(path)
	return func(report cgroupacct.Report) error {
		return errors.Join(json.NewEncoder(file).Encode(report), file.Close())
	}, err
}

func printReport(w io.Writer, report cgroupacct.Report, incomplete []string) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	row := func(name string, status int, usage jobstep.Usage) {
		shown := strconv.Itoa(status)
		if status == cgroupacct.UnknownStatus {
			shown = "-"
		}
		fmt.Fprint(table, name, "\t", shown, "\t")
		for _, m := range []jobstep.Metric{cgroupacct.MemoryPeak, cgroupacct.CPUUser, cgroupacct.CPUSystem, cgroupacct.MajorFaults, cgroupacct.OOMKills} {
			fmt.Fprint(table, format(usage, m), "\t")
		}
		fmt.Fprintln(table)
	}
	fmt.Fprintln(table, "task\tstatus\tpeak memory\tuser CPU\tsystem CPU\tmajor faults\tOOM kills\t")
	for _, task := range report.Tasks {
		row(strconv.Itoa(task.Task), task.Status, task.Usage)
	}
	row("step", report.Status(), report.Usage)
	_ = table.Flush()

	if sampled, _ := report.Usage.Get(cgroupacct.MemoryPeakIsSampled); sampled == 1 {
		fmt.Fprintln(w, "The peaks are sampled, and may be too low.")
	}
	if kills, _ := report.Usage.Get(cgroupacct.OOMKills); kills > 0 {
		fmt.Fprintln(w, "The step ran out of memory, and the kernel killed part of it.")
	}
	for _, fsType := range []string{"lustre", "nfs"} {
		m := fsacct.MetricsOf(fsType)
		if _, ok := report.Usage.Get(m.Reads); ok {
			fmt.Fprintf(w, "%s, whole node: reads %s (%s), writes %s (%s)\n", fsType, format(report.Usage, m.Reads),
				format(report.Usage, m.ReadBytes), format(report.Usage, m.Writes), format(report.Usage, m.WriteBytes))
		}
	}
	if len(incomplete) > 0 {
		fmt.Fprintf(w, "These counters may be too low, after a failed reading, a reset or an unmount: %s.\n", strings.Join(incomplete, ", "))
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
