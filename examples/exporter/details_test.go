package main

import (
	"bytes"
	"maps"
	"os"
	"os/exec"
	"testing"

	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// withDetailedJob gives a sysroot one v2 job that has every metric.
func withDetailedJob(t *testing.T, root string) string {
	job := files{
		"hugetlb.2MB.current": "4194304\n", "hugetlb.1GB.current": "0\n", "pids.peak": "9\n",
		"io.stat":         "4095:0 rbytes=10 wbytes=20 rios=1 wios=2\n4095:16 rbytes=100 wbytes=200 rios=3 wios=4\n",
		"memory.pressure": "some avg10=0.10 total=1000000\nfull avg10=0.00 total=1\n",
		"cpu.pressure":    "some avg10=0.10 total=2000000\n", "io.pressure": "some avg10=0.10 total=3000000\n",
	}
	maps.Copy(job, v2Job)
	job["cpu.stat"] += "nr_periods 8\nnr_throttled 5\nthrottled_usec 250000\n"
	put(t, root, "jobstep/uid_5/job_1", job)
	return root
}

func TestDetails(t *testing.T) {
	want := wholeJob("1", "5", "/jobstep", "/jobstep")
	for name, value := range (samples{
		"memory_huge_pages_bytes": 4 << 20, "pids_peak": 9, "cpu_throttled_seconds_total": 0.25, "cpu_throttled_periods_total": 5,
		"block_reads_total": 4, "block_read_bytes_total": 110, "block_writes_total": 6, "block_write_bytes_total": 220,
		"memory_pressure_seconds_total": 1, "cpu_pressure_seconds_total": 2, "io_pressure_seconds_total": 3,
	}) {
		want[series(name, "1", "5", "/jobstep")] = value
	}
	require.Len(t, want, len(jobFamilies))
	assert.Equal(t, want, start(t, "-sysroot", withDetailedJob(t, t.TempDir())).jobs())
}

func TestDetailsOnV1(t *testing.T) {
	root := t.TempDir()
	const job = "/slurm/uid_5/job_1"
	put(t, root, "pids"+job, files{"tasks": "", "pids.current": "1\n", "pids.peak": "9\n"})
	put(t, root, "cpu"+job, files{"tasks": "", "cpu.stat": "nr_periods 8\nnr_throttled 5\nthrottled_time 250000000\n"})
	of := func(name string) string { return series(name, "1", "5", "/slurm") }
	assert.Equal(t, samples{of("pids_peak"): 9, of("cpu_throttled_seconds_total"): 0.25, of("cpu_throttled_periods_total"): 5},
		start(t, "-sysroot", root).jobs())
}

func TestPromtoolAcceptsEveryMetric(t *testing.T) {
	promtool := os.Getenv("JOBSTEP_TEST_PROMTOOL")
	if promtool == "" {
		t.Skip("set JOBSTEP_TEST_PROMTOOL to the path of promtool")
	}
	check := func(text []byte) ([]byte, error) {
		cmd := exec.Command(promtool, "check", "metrics")
		cmd.Stdin = bytes.NewReader(text)
		return cmd.CombinedOutput()
	}
	lustre := fsaccttest.NewLustre(t, "2.15")
	lustre.Mount("scratch")
	body := start(t, "-sysroot", withDetailedJob(t, lustre.Root())).fetch()
	require.Equal(t, len(jobFamilies)+len(lustreFamilies)+1, bytes.Count(body, []byte("# TYPE jobstep_")))
	output, err := check(body)
	require.NoError(t, err, "%s", output)
	_, err = check(bytes.ReplaceAll(body, []byte("_total"), nil))
	assert.Error(t, err, "promtool must object to a counter that is not named as one")
}
