package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	workload.Main()
	goleak.VerifyTestMain(m)
}

// files maps a name to its content, and samples a series to its value.
type (
	files   map[string]string
	samples map[string]float64
)

// These describe the same job: 1000 bytes, and 2 s in user mode.
var (
	v2CPU    = files{"cpu.stat": "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\n"}
	v1CPU    = files{"cpuacct.stat": "user 200\nsystem 50\n", "cpuacct.usage": "2500000000\n"}
	v1Memory = files{
		"memory.usage_in_bytes": "1000\n", "memory.max_usage_in_bytes": "2000\n", "memory.oom_control": "oom_kill 1\n",
		"memory.stat": "rss 0\ntotal_rss 600\ntotal_cache 300\ntotal_shmem 50\ntotal_swap 70\ntotal_inactive_file 100\ntotal_pgmajfault 7\n",
	}
	v2Job = files{
		"memory.current": "1000\n", "memory.peak": "2000\n", "memory.events": "oom_kill 1\n", "memory.swap.current": "70\n",
		"memory.stat": "anon 600\nfile 300\nshmem 50\ninactive_file 100\npgmajfault 7\n", "cpu.stat": v2CPU["cpu.stat"],
	}
)

// wholeJob is what those files must give.
func wholeJob(id, uid, memoryTree, cpuTree string) samples {
	want := samples{series("cpu_user_seconds_total", id, uid, cpuTree): 2, series("cpu_system_seconds_total", id, uid, cpuTree): 0.5}
	for name, value := range (samples{
		"bytes": 1000, "peak_bytes": 2000, "rss_bytes": 600, "cache_bytes": 300, "shared_bytes": 50, "swap_bytes": 70,
		"working_set_bytes": 900, "major_faults_total": 7, "oom_kills_total": 1,
	}) {
		want[series("memory_"+name, id, uid, memoryTree)] = value
	}
	return want
}

func series(name, id, uid, tree string) string {
	return fmt.Sprintf("jobstep_job_%s{job_id=%q,tree=%q,uid=%q}", name, id, tree, uid)
}

const (
	cgroupErrors = `jobstep_scrape_errors{source="cgroup"}`
	lustreErrors = `jobstep_scrape_errors{source="lustre"}`
)

func (s samples) withPrefix(prefix string) samples {
	chosen := samples{}
	for name, value := range s {
		if strings.HasPrefix(name, prefix) {
			chosen[name] = value
		}
	}
	return chosen
}

// put writes a cgroup into a hand-made tree, and returns its directory.
func put(t *testing.T, sysroot, cgroup string, content files) string {
	t.Helper()
	dir := filepath.Join(sysroot, "sys/fs/cgroup", cgroup)
	require.NoError(t, os.MkdirAll(dir, 0o755))
	for name, text := range content {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return dir
}

type exporter struct {
	t   *testing.T
	url string
	log logLines
}

type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

// start serves on a loopback port of its own until the test ends.
func start(t *testing.T, args ...string) *exporter {
	t.Helper()
	opts, err := parseOptions(args)
	require.NoError(t, err)
	return startWith(t, opts)
}

func startWith(t *testing.T, opts options) *exporter {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	e := &exporter{t, "http://" + listener.Addr().String() + "/metrics", make(logLines, 16)}
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- serve(ctx, listener, opts, log.New(e.log, "", 0)) }()
	t.Cleanup(func() {
		stop()
		assert.NoError(t, <-done)
	})
	return e
}

func (e *exporter) fetch() []byte {
	e.t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(e.url)
	require.NoError(e.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(e.t, err)
	require.Equal(e.t, http.StatusOK, response.StatusCode, "%s", body)
	return body
}

// scrape also holds every answer to Prometheus's lint.
func (e *exporter) scrape() samples {
	e.t.Helper()
	body := e.fetch()
	problems, err := promlint.New(bytes.NewReader(body)).Lint()
	require.NoError(e.t, err)
	require.Empty(e.t, problems)

	got := samples{}
	for line := range strings.Lines(string(body)) {
		if space := strings.LastIndexByte(line, ' '); line[0] != '#' {
			got[line[:space]], err = strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
			require.NoError(e.t, err)
		}
	}
	return got
}

// jobs returns the job series of a scrape in which no cgroup failed.
func (e *exporter) jobs() samples {
	e.t.Helper()
	got := e.scrape()
	if got[cgroupErrors] != 0 {
		require.Fail(e.t, "a cgroup could not be read", <-e.log)
	}
	return got.withPrefix("jobstep_job_")
}
