package influxdb_test

import (
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/influxdb"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

var (
	step = jobstep.MustStepID("7.batch")
	rss  = jobstep.Metric{Name: "memory_rss_bytes", Unit: jobstep.Bytes, Kind: jobstep.Gauge, Scope: jobstep.TaskScope}
)

func taskSample(second int, value uint64) jobstep.Sample {
	s := jobstep.Sample{Time: time.Unix(int64(second), 0), Step: step, Task: 3, Source: jobstep.TaskSource, Scope: jobstep.TaskScope}
	s.Usage.Set(rss, value)
	return s
}

func lustreSample() jobstep.Sample {
	s := jobstep.Sample{Time: time.Unix(1, 5), Step: step, Task: jobstep.WholeStep, Source: jobstep.FilesystemSource, Scope: jobstep.NodeScope}
	m := fsacct.MetricsOf("lustre")
	for i, metric := range []jobstep.Metric{m.Reads, m.ReadBytes, m.Writes, m.WriteBytes} {
		delta := []uint64{3, 3 << 19, 0, 0}[i]
		s.Usage.Set(metric, 10+delta)
		s.Delta.Set(metric, delta)
	}
	return s
}

// fakeServer stores what it is sent, unless it has been given a status to fail with.
type fakeServer struct {
	*httptest.Server
	status, requests atomic.Int64

	lines testbuf.Buffer
	last  atomic.Pointer[http.Request]
}

func newFakeServer(t *testing.T) *fakeServer {
	s := &fakeServer{}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		defer s.requests.Add(1)
		if status := s.status.Load(); status < 0 {
			<-r.Context().Done()
			return
		} else if status > 0 {
			w.Header().Set("Location", "/elsewhere")
			http.Error(w, "the reason", int(status))
			return
		}
		s.last.Store(r)
		_, _ = s.lines.Write(body)
		w.WriteHeader(http.StatusNoContent)
	}))
	t.Cleanup(s.Close)
	return s
}

func (s *fakeServer) stored() string { return s.lines.String() }

func (s *fakeServer) awaitRequests(t *testing.T, n int64) {
	require.Eventually(t, func() bool { return s.requests.Load() >= n }, patience, time.Millisecond)
}

func openConf(t *testing.T, cfg influxdb.Config, text string) (jobstep.Sink, error) {
	conf, err := jobstep.ParseConf("acct_gather.conf", strings.NewReader("AcctGatherProfileType=acct_gather_profile/influxdb\n"+text))
	require.NoError(t, err)
	registry, err := jobstep.NewRegistry(influxdb.Plugin(cfg))
	require.NoError(t, err)
	sink, _, err := jobstep.SinkPluginType.Choose(t.Context(), registry, conf)
	return sink, err
}

func openSink(t *testing.T, host string, cfg influxdb.Config) *influxdb.Sink {
	cfg.Host, cfg.Database, cfg.Hostname = host, "jobs", "n1"
	sink, err := influxdb.Open(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = sink.Close() }) // each test checks the error that it expects
	return sink
}

func write(t *testing.T, sink jobstep.Sink, samples ...jobstep.Sample) {
	require.NoError(t, sink.Write(t.Context(), samples))
}

func TestUIDIsATagOnlyOnRequest(t *testing.T) {
	sample := taskSample(1, 5)
	sample.UID = new(uint32(1000))
	for extra, tag := range map[string]string{"": "", "ProfileInfluxDBExtraTags=uid": ",uid=1000"} {
		server := newFakeServer(t)
		sink, err := openConf(t, influxdb.Config{Hostname: "n1"}, "ProfileInfluxDBDatabase=jobs ProfileInfluxDBHost="+server.URL+" "+extra)
		require.NoError(t, err)
		write(t, sink, sample)
		require.NoError(t, sink.Close())
		assert.Equal(t, "memory_rss_bytes,host=n1,job=7,step=batch"+tag+",task=3 value=5i 1000000000\n", server.stored())
	}
}

func TestLinesMatchGolden(t *testing.T) {
	server := newFakeServer(t)
	for _, extra := range []string{
		"",
		"ProfileInfluxDBDefault=Energy,Filesystem ProfileInfluxDBFlags=grouped_fields ProfileInfluxDBExtraTags=cluster,uid ClusterName=Big",
		"ProfileInfluxDBDefault=None",
	} {
		sink, err := openConf(t, influxdb.Config{Hostname: "n 1,a=b"}, fmt.Sprintf(`ProfileInfluxDBHost=%s
			ProfileInfluxDBDatabase="a&b c" ProfileInfluxDBRTPolicy=week
			profileinfluxdbuser=slurm ProfileInfluxDBPass=p@ss/\#1
			%s`, server.Listener.Addr(), extra))
		require.NoError(t, err)
		write(t, sink, taskSample(1, 1<<63-1), lustreSample())
		require.NoError(t, sink.Close())
		assert.ErrorIs(t, sink.Write(t.Context(), nil), fs.ErrClosed)
	}
	golden, err := os.ReadFile("testdata/golden/lines-v1.txt")
	require.NoError(t, err)
	assert.Equal(t, string(golden), server.stored())
	assert.Equal(t, "/write?db=a%26b+c&precision=ns&rp=week", server.last.Load().URL.String())
	user, password, _ := server.last.Load().BasicAuth()
	assert.Equal(t, "slurm p@ss/#1", user+" "+password)
}

func TestSlurmSeriesUnderAnyKind(t *testing.T) {
	for kind, want := range map[string]bool{"Filesystem": true, "lustre": true, "network": false} {
		server, sample := newFakeServer(t), lustreSample()
		if sample.Source = kind; kind == "lustre" {
			sample.Usage.Set(fsacct.MetricsOf("lustre").Gaps, 0) // as in every sample from fsacct
		}
		sink := openSink(t, server.URL, influxdb.Config{})
		write(t, sink, sample)
		require.NoError(t, sink.Close())
		assert.Equal(t, want, strings.Contains(server.stored(), "\nReadMB,"), kind)
	}
}

func TestBadConfiguration(t *testing.T) {
	const good = "ProfileInfluxDBHost=127.0.0.1:1 ProfileInfluxDBDatabase=jobs\n"
	for text, want := range map[string]string{
		"ProfileInfluxDBDatabase=jobs":                       "must both be set",
		good + "ProfileInfluxDBHost=udp://u:secret@h:1":      "want NAME:PORT",
		good + "ProfileInfluxDBHost=u:secret@h:port":         "want NAME:PORT",
		good + "ProfileInfluxDBDefault=All,Task":             "acct_gather.conf:3: ProfileInfluxDBDefault",
		good + "ProfileInfluxDBTimeout=-1":                   "want seconds",
		good + "ProfileInfluxDBFrequency=often":              "want seconds",
		good + "ProfileInfluxDBFlags=grouped":                "the only one is grouped_fields",
		good + "ProfileInfluxDBExtraTags=cluster,partitions": `unknown tag "partitions"`,
	} {
		_, err := openConf(t, influxdb.Config{}, text)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
	}
	for _, tags := range []map[string]string{{"rack": "a\nb value=1"}, {"rack": `a\`}, {"job": "1"}, {"": "1"}} {
		_, err := openConf(t, influxdb.Config{Tags: tags}, good)
		assert.ErrorContains(t, err, "tag ")
	}
}

func FuzzConfiguration(f *testing.F) {
	f.Add("127.0.0.1:1", "Task,Lustre", "1.5", "n 1")
	f.Add("https://u:p@[::1]:1/prefix/", "none", "500ms", "")
	f.Fuzz(func(t *testing.T, host, kinds, seconds, hostname string) {
		var conf jobstep.Conf
		for key, value := range map[string]string{"Host": host, "Database": "jobs", "Default": kinds, "Frequency": seconds} {
			conf.Set("ProfileInfluxDB"+key, value)
		}
		registry, err := jobstep.NewRegistry(influxdb.Plugin(influxdb.Config{Hostname: hostname}))
		require.NoError(t, err)
		// Nothing is written, so the host is never contacted.
		if sink, err := jobstep.SinkPluginType.Open(t.Context(), registry, "influxdb", &conf); err == nil {
			require.NoError(t, sink.Close())
		}
	})
}

func TestBatching(t *testing.T) {
	server := newFakeServer(t)
	sink := openSink(t, server.URL, influxdb.Config{FlushInterval: time.Hour})
	for second := range 1000 {
		write(t, sink, taskSample(second, 1))
	}
	final := taskSample(1000, 1)
	final.Final = true
	write(t, sink, final)
	server.awaitRequests(t, 1)
	assert.Equal(t, 1001, strings.Count(server.stored(), "\n"), "the end of a step sends one batch")

	for second := range 10_000 {
		write(t, sink, taskSample(second, 2))
	}
	server.awaitRequests(t, 2) // a full batch does not wait

	server = newFakeServer(t)
	write(t, openSink(t, server.URL, influxdb.Config{FlushInterval: time.Millisecond}), taskSample(1, 1))
	server.awaitRequests(t, 1)
}

func TestOutageWithinABoundedBuffer(t *testing.T) {
	server := newFakeServer(t)
	server.status.Store(http.StatusServiceUnavailable)
	var log testbuf.Buffer
	sink := openSink(t, server.URL, influxdb.Config{
		FlushInterval: -1, BufferSize: 4096, Timeout: patience, Logger: slog.New(slog.NewTextHandler(&log, nil)),
	})
	for second := range 1000 {
		write(t, sink, taskSample(second, uint64(second)))
	}
	server.awaitRequests(t, 3)
	server.status.Store(0)
	assert.ErrorContains(t, sink.Close(), "the buffer is full")

	stored := server.stored()
	assert.LessOrEqual(t, len(stored), 4096)
	assert.Contains(t, stored, "value=999i", "the newest are kept")
	assert.EqualValues(t, 1000-strings.Count(stored, "\n"), sink.Dropped())
	for _, message := range []string{"will try again", "being dropped", "storing points again"} {
		assert.Equal(t, 1, log.Count(message), message)
	}
}

func TestRefusedBatchBlocksNoOther(t *testing.T) {
	server := newFakeServer(t)
	server.status.Store(http.StatusBadRequest)
	sink := openSink(t, server.URL, influxdb.Config{FlushInterval: -1, Timeout: patience})
	write(t, sink, taskSample(1, 1))
	require.Eventually(t, func() bool { return sink.Dropped() == 1 }, patience, time.Millisecond)
	server.status.Store(0)

	badName := taskSample(4, 4)
	badName.Usage.Set(jobstep.Metric{Name: "a b\nc"}, 1)
	write(t, sink, taskSample(3, 1<<63), badName)
	assert.ErrorContains(t, sink.Close(), "3 points were dropped")
	assert.Equal(t, "memory_rss_bytes,host=n1,job=7,step=batch,task=3 value=4i 4000000000\n", server.stored())
}

func TestCloseGivesUp(t *testing.T) {
	for status, want := range map[int64]string{
		-1:                      "1 points were dropped",
		http.StatusUnauthorized: "check ProfileInfluxDBUser",
		http.StatusNotFound:     "check ProfileInfluxDBHost",
		http.StatusFound:        "302 Found",
	} {
		server := newFakeServer(t)
		server.status.Store(status)
		timeout := time.Hour // which Close must not wait out for a setup that is wrong
		if status < 0 {
			timeout = 50 * time.Millisecond
		}
		sink := openSink(t, strings.Replace(server.URL, "//", "//u:secret@", 1), influxdb.Config{Timeout: timeout})
		write(t, sink, taskSample(1, 1))
		err := sink.Close()
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
	}
}
