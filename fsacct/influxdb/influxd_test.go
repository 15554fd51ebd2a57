package influxdb_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/jobstep/jobstep/fsacct/influxdb"
)

// influxd is a real server on loopback, with authentication and no usage reports.
type influxd struct {
	t            *testing.T
	program, dir string
	address      string
	cmd          *exec.Cmd
	client       http.Client
}

func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

func startInfluxd(t *testing.T) *influxd {
	program := os.Getenv("JOBSTEP_TEST_INFLUXD")
	if program == "" {
		t.Skip("JOBSTEP_TEST_INFLUXD does not name influxd")
	}
	d := &influxd{t: t, program: program, dir: t.TempDir(), address: freeAddress(t)}
	d.client = http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
	// Debian's build spells the first switch one way, and InfluxData's the other.
	require.NoError(t, os.WriteFile(filepath.Join(d.dir, "conf"), fmt.Appendf(nil, `
reporting-enabled = false
reporting-disabled = true
bind-address = %[1]q
[meta]
dir = "%[2]s/meta"
[data]
dir = "%[2]s/data"
wal-dir = "%[2]s/wal"
[monitor]
store-enabled = false
[http]
bind-address = %[3]q
auth-enabled = true
`, freeAddress(t), d.dir, d.address), 0o600))
	d.start()
	t.Cleanup(d.stop)
	d.query(`CREATE USER slurm WITH PASSWORD 'p@ss' WITH ALL PRIVILEGES`)
	d.query(`CREATE DATABASE jobs; CREATE RETENTION POLICY kept ON jobs DURATION INF REPLICATION 1`)
	return d
}

func (d *influxd) start() {
	d.cmd = exec.Command(d.program, "run", "-config", filepath.Join(d.dir, "conf"))
	d.cmd.Stderr = d.t.Output()
	require.NoError(d.t, d.cmd.Start())
	require.Eventually(d.t, func() bool {
		response, err := d.client.Get("http://" + d.address + "/ping")
		return err == nil && response.Body.Close() == nil
	}, patience, 20*time.Millisecond)
}

func (d *influxd) stop() {
	if d.cmd != nil {
		require.NoError(d.t, d.cmd.Process.Signal(syscall.SIGTERM))
		require.NoError(d.t, d.cmd.Wait())
		d.cmd = nil
	}
}

func (d *influxd) post(path, body string) []byte {
	response, err := d.client.Post("http://slurm:p%40ss@"+d.address+path, "text/plain", strings.NewReader(body))
	require.NoError(d.t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	require.NoError(d.t, err)
	require.Less(d.t, response.StatusCode, 300, "%s", answer)
	return answer
}

// query returns the JSON of the first row, without its time.
func (d *influxd) query(q string) string {
	var answer struct {
		Results []struct {
			Error  string
			Series []struct{ Values [][]json.RawMessage }
		}
	}
	require.NoError(d.t, json.Unmarshal(d.post("/query?db=jobs&q="+url.QueryEscape(q), ""), &answer))
	require.Empty(d.t, answer.Results[0].Error)
	if len(answer.Results[0].Series) == 0 {
		return ""
	}
	return fmt.Sprintf("%s", answer.Results[0].Series[0].Values[0][1:])
}

func (d *influxd) conf() string {
	return "ProfileInfluxDBHost=" + d.address + ` ProfileInfluxDBDatabase=jobs ProfileInfluxDBRTPolicy=kept
		ProfileInfluxDBUser=slurm ProfileInfluxDBPass=p@ss ProfileInfluxDBDefault=ALL
		ProfileInfluxDBFrequency=0 ProfileInfluxDBTimeout=60
	`
}

func TestInfluxdRestartedHalfway(t *testing.T) {
	d := startInfluxd(t)
	// Points as Slurm writes them fix the types of the fields.
	d.post("/write?db=jobs&rp=kept", "Reads,job=1,step=0,task=Filesystem,host=n1 value=3\nReadMB,job=1,step=0,task=Filesystem,host=n1 value=1.50\n")

	sink, err := openConf(t, influxdb.Config{Hostname: `n 1,a="é"`}, d.conf())
	require.NoError(t, err)
	tree := fsaccttest.NewLustre(t, "2.15")
	scratch := tree.Mount("scratch")
	lustre, err := fsacct.OpenLustre(tree.Config())
	require.NoError(t, err)
	defer lustre.Close()
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{
		Sources: []jobstep.Source{{Name: jobstep.FilesystemSource, Gatherer: lustre}},
		Sink:    sink, Interval: 10 * time.Millisecond, Timeout: patience,
	})
	require.NoError(t, err)
	require.NoError(t, sampler.AddStep(t.Context(), step, 1))

	var rounds uint64
	work := func() {
		for range 10 {
			scratch.Add(fsacct.Counters{Reads: 2, ReadBytes: 1 << 18, Writes: 1, WriteBytes: 1<<50 + 1})
			rounds++
			require.Eventually(t, func() bool {
				summary, err := sampler.Summary(step)
				return err == nil && summary.Stats["lustre_writes"].Total == rounds
			}, patience, time.Millisecond)
		}
	}
	sum := func(field, measurement string) string {
		return d.query(fmt.Sprintf(`SELECT sum(%s) FROM kept.%s WHERE job='7' AND step='batch' AND host='n 1,a="é"'`, field, measurement))
	}
	work()
	require.Eventually(t, func() bool { return sum("value", "Writes") == "[10]" }, patience, 20*time.Millisecond)
	d.stop()
	work()
	d.start()
	work()
	_, err = sampler.Finish(t.Context(), step)
	require.NoError(t, err)
	require.NoError(t, sampler.Close())
	require.NoError(t, sink.Close())

	assert.Equal(t, "[60]", sum("value", "Reads"))
	assert.Equal(t, "[7.5]", sum("value", "ReadMB"))
	assert.Equal(t, "[30]", sum("value", "Writes"))
	written := fmt.Sprint([]uint64{30 * (1<<50 + 1)})
	assert.Equal(t, written, sum("delta", "lustre_write_bytes"))
	assert.Equal(t, written, d.query(`SELECT last(value) FROM kept.lustre_write_bytes WHERE scope='node'`))
	assert.Equal(t, "[30]", d.query(`SELECT count(value) FROM kept.WriteMB WHERE task='Filesystem' AND value > 0`))
}

func TestInfluxdAnswers(t *testing.T) {
	d := startInfluxd(t)
	d.post("/write?db=jobs&rp=kept", "memory_rss_bytes value=1.5 1\n")
	for extra, want := range map[string]string{
		"ProfileInfluxDBPass=wrong":       "check ProfileInfluxDBUser",
		"ProfileInfluxDBDatabase=missing": "database not found",
		"ProfileInfluxDBRTPolicy=missing": "retention policy not found",
		"":                                "field type conflict",
	} {
		sink, err := openConf(t, influxdb.Config{}, d.conf()+extra)
		require.NoError(t, err)
		write(t, sink, taskSample(1, 1))
		assert.ErrorContains(t, sink.Close(), want)
	}

	sink, err := openConf(t, influxdb.Config{}, d.conf()+"ProfileInfluxDBFlags=grouped_fields")
	require.NoError(t, err)
	write(t, sink, lustreSample())
	require.NoError(t, sink.Close())
	assert.Equal(t, "[3 1.5]", d.query(`SELECT Reads, ReadMB FROM kept.filesystem`))
}
