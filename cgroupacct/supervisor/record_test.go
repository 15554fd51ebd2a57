package supervisor_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func asJSON[T any](t *testing.T, v T) string {
	data, err := json.Marshal(v)
	require.NoError(t, err)
	return string(data)
}

func golden(t *testing.T, name string) []byte {
	data, err := os.ReadFile(filepath.Join("testdata", "golden", name))
	require.NoError(t, err)
	return data
}

func TestGoldenRecordOpensWhole(t *testing.T) {
	t.Parallel()
	var record supervisor.Record
	require.NoError(t, json.Unmarshal(golden(t, "record-v1.json"), &record))
	assert.JSONEq(t, string(golden(t, "record-v1.json")), asJSON(t, record))
	var report cgroupacct.Report
	require.NoError(t, json.Unmarshal(golden(t, "record-v1.json"), &report))
	assert.Equal(t, 137, report.Status())
}

func TestRecordAsText(t *testing.T) {
	var record supervisor.Record
	require.NoError(t, json.Unmarshal([]byte(`{"id":"7.0","state":"lost","cause":"why","start":"2026-03-01T12:00:00Z","end":"2026-03-01T12:00:40Z",
		"suspended_nanoseconds":10000000000,
		"tasks":[{"task":0,"status":-1},{"task":1,"status":3,"end":"2026-03-01T12:00:02.5Z","suspended_nanoseconds":1000000000,"usage":{"cpu_user_nanoseconds":2000000}}],
		"stats":{"memory_rss_bytes":{"max":2048,"max_task":1}},"incomplete":["status"],
		"usage":{"memory_peak_bytes":4096,"block_reads":1,"nfs_reads":5,"nfs_gaps":0,
			"nfs_task_reads":3,"nfs_task_read_bytes":96,"nfs_task_writes":1,"nfs_task_write_bytes":7,"nfs_task_gaps":0}}`), &record))
	assert.Equal(t, `  task  status   elapsed  peak memory   MaxRSS  user CPU  system CPU  major faults  OOM kills
     0       -         -            -        -         -           -             -          -
     1       3   1.500 s            -  2.0 KiB   0.002 s           -             -          -
  step       3  30.000 s      4.0 KiB  2.0 KiB         -           -             -          -
State lost: why.
nfs, whole node: reads 5 (-), writes - (-)
nfs, this step: reads 3 (96 B), writes 1 (7 B)
These may be too low or missing: status.`, record.String())
}

// The state is of a step that was running when its node went down.
func TestGoldenStateIsTakenOver(t *testing.T) {
	for _, name := range []string{"state-v1.json", "state-v2.json"} {
		t.Run(name, func(t *testing.T) { takeOverGoldenState(t, name) })
	}
}

func takeOverGoldenState(t *testing.T, name string) {
	w := newWorld(t, onFake, withState)
	require.NoError(t, os.MkdirAll(filepath.Dir(w.statePath()), 0o700))
	require.NoError(t, os.WriteFile(w.statePath(), golden(t, name), 0o600))
	seen := new(witness)
	w.cfg.With = []jobstep.Attendant{seen}
	record := w.wait(w.takeOver())

	assert.Equal(t, "lost: the node restarted", fmt.Sprint(record.State, ": ", record.Cause))
	assert.Equal(t, []int{4, cgroupacct.UnknownStatus}, statuses(record))
	assert.Equal(t, 3, record.Tasks[0].Task)
	assert.EqualValues(t, 20*mib, value(t, record.Tasks[1].Usage, cgroupacct.MemoryPeak))
	assert.Equal(t, "mine", string(record.Note))
	assert.Equal(t, time.Hour, record.TimeLimit)
	assert.EqualValues(t, 64*mib, record.Limits.Memory)
	assert.Equal(t, "kept \xff", string(seen.step.State))
}

func nodeRecord(node, tasks int) supervisor.Record {
	start := time.Date(2026, 3, 1, 12, 0, node, 0, time.UTC)
	record := supervisor.Record{
		Step: stepID, State: jobstep.StepCompleted, Host: fmt.Sprint("n", node), Accounting: "jobacct_gather/cgroup",
		Start: start, End: start.Add(time.Minute), Stats: map[string]jobstep.Stat{},
	}
	for task := node * tasks; task < (node+1)*tasks; task++ {
		rss := uint64(task+1) * mib
		record.Tasks = append(record.Tasks, supervisor.TaskRecord{Task: task})
		record.Stats["memory_rss_bytes"] = record.Stats["memory_rss_bytes"].Merge(
			jobstep.Stat{Max: rss, MaxTask: task, Min: rss, MinTask: task, Average: rss, Total: rss, Count: 1})
	}
	record.Usage.Set(cgroupacct.CPUUser, 100)
	record.Usage.Set(cgroupacct.MemoryPeakIsSampled, 1)
	return record
}

func TestMerge(t *testing.T) {
	t.Parallel()
	nodes := []supervisor.Record{nodeRecord(2, 2), nodeRecord(0, 2), nodeRecord(1, 2)}
	nodes[0].State, nodes[0].Cause = jobstep.StepCancelled, "another node failed"
	nodes[2].State, nodes[2].Cause, nodes[2].Tasks[1].Status = jobstep.StepFailed, "task 3 exited with status 7", 7
	nodes[1].Usage.Set(cgroupacct.OOMKills, 0)
	before := asJSON(t, nodes)

	merged, err := supervisor.Merge(nodes...)
	require.NoError(t, err)
	assert.Equal(t, "n2,n0,n1 failed: n1: task 3 exited with status 7", fmt.Sprint(merged.Host, " ", merged.State, ": ", merged.Cause))
	assert.Equal(t, []int{0, 0, 0, 7, 0, 0}, statuses(merged))
	assert.Equal(t, 62*time.Second, merged.Elapsed())
	assert.Equal(t, jobstep.Stat{Max: 6 * mib, MaxTask: 5, Min: mib, Average: 3.5 * mib, Total: 21 * mib, Count: 6}, merged.Stats["memory_rss_bytes"])
	assert.EqualValues(t, 300, value(t, merged.Usage, cgroupacct.CPUUser))
	assert.EqualValues(t, 1, value(t, merged.Usage, cgroupacct.MemoryPeakIsSampled))
	assert.Equal(t, []string{"memory_oom_kills"}, merged.Incomplete)
	assert.JSONEq(t, before, asJSON(t, nodes))

	_, err = supervisor.Merge(nodes[0], nodes[0])
	require.ErrorContains(t, err, "have a task 4")
	nodes[1].Step = jobstep.MustStepID("8.0")
	_, err = supervisor.Merge(nodes...)
	require.ErrorContains(t, err, "n0 has step 8.0")
	_, err = supervisor.Merge()
	assert.Error(t, err)
}

// BenchmarkMerge reports the time for each node, which has 64 tasks.
func BenchmarkMerge(b *testing.B) {
	for _, nodes := range []int{100, 1000} {
		b.Run(fmt.Sprint(nodes), func(b *testing.B) {
			records := make([]supervisor.Record, nodes)
			for node := range records {
				records[node] = nodeRecord(node, 64)
			}
			for b.Loop() {
				_, err := supervisor.Merge(records...)
				require.NoError(b, err)
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*nodes), "ns/node")
		})
	}
}

func TestStepThatWasNeverSampledHasNoMaxRSS(t *testing.T) {
	w := newWorld(t, onFake, withoutState)
	w.open()
	sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{Sources: []jobstep.Source{{Name: jobstep.TaskSource, Gatherer: w.node}}, Interval: -1})
	require.NoError(t, err)
	defer sampler.Close()
	spec := w.script("true")
	spec.With = []jobstep.Attendant{sampler}
	stats := w.run(spec).Stats
	assert.NotContains(t, stats, cgroupacct.MemoryRSS.Name)
	assert.Contains(t, stats, cgroupacct.CPUUser.Name)
}

func TestMergeKnowsThatANodeIsMissing(t *testing.T) {
	t.Parallel()
	first, second, last := nodeRecord(0, 2), nodeRecord(1, 2), nodeRecord(2, 2)
	first.TotalTasks = 6
	verdict := func(records ...supervisor.Record) (supervisor.Record, string) {
		merged, err := supervisor.Merge(records...)
		require.NoError(t, err)
		return merged, fmt.Sprint(merged.State, " ", merged.Status(), " ", merged.Incomplete)
	}
	for _, some := range [][]supervisor.Record{{second, last}, {first, last}, {first, second}} {
		_, got := verdict(some...)
		assert.Equal(t, "lost 1 [nodes]", got)
	}
	partial, _ := verdict(first, last)
	_, got := verdict(partial, second)
	assert.Equal(t, "completed 0 []", got)

	second.State, second.PlannedTasks, second.Tasks = jobstep.StepFailed, 2, nil
	_, got = verdict(first, second, last)
	assert.Equal(t, "failed 1 []", got, "a node on which no task started is not missing")
}
