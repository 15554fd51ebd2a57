package taskio_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// steprunJob is a worker that steprun runs. It talks through FIFOs, which outlive steprun.
type steprunJob struct {
	worker
	dir string
}

func (j *steprunJob) steprun(args ...string) *exec.Cmd {
	always := []string{"-state", j.dir + "/state", "-json", j.dir + "/record", "-profile", j.dir + "/profile"}
	cmd := exec.Command("steprun", append(always, args...)...)
	cmd.Stderr = os.Stderr
	return cmd
}

func startSteprunJob(t *testing.T, id string) *steprunJob {
	j := &steprunJob{dir: t.TempDir()}
	orders, answers := filepath.Join(j.dir, "orders"), filepath.Join(j.dir, "answers")
	require.NoError(t, errors.Join(unix.Mkfifo(orders, 0o600), unix.Mkfifo(answers, 0o600)))
	j.cmd = j.steprun("-id", id, "-task-io", "--", "sh", "-c", fmt.Sprint(os.Args[0], " ", workerArgument, " <", orders, " >", answers))
	require.NoError(t, j.cmd.Start())
	var err error
	j.orders, err = os.OpenFile(orders, os.O_WRONLY, 0)
	require.NoError(t, err)
	replies, err := os.Open(answers)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, replies.Close()) })
	j.answers = bufio.NewScanner(replies)
	return j
}

func (j *steprunJob) checkRecord(t *testing.T, wantBytes uint64) {
	text, err := os.ReadFile(j.dir + "/record")
	require.NoError(t, err)
	var record supervisor.Record
	require.NoError(t, json.Unmarshal(text, &record))
	got := countersIn(t, record.Tasks[0].Usage, "nfs")
	assert.Equal(t, wantBytes, got.ReadBytes)
	assert.Equal(t, wantBytes, got.WriteBytes)
	assert.Equal(t, got, countersIn(t, record.Usage, "nfs"))
	assert.NotContains(t, record.Incomplete, "taskio")
	profile, err := os.ReadFile(j.dir + "/profile")
	require.NoError(t, err)
	assert.Contains(t, string(profile), fmt.Sprint(`"nfs_task_write_bytes":`, wantBytes))
}

// One of two managers is killed, and its job goes through every kind of I/O without it.
func TestKernelCountsThroughAKillOfSteprun(t *testing.T) {
	needLab(t)
	if _, err := exec.LookPath("steprun"); err != nil {
		t.Skip("needs kernel-lab --add steprun")
	}
	orphan, neighbour := startSteprunJob(t, "8.0"), startSteprunJob(t, "9.0")
	outsider := startWorker(t, memoryHierarchy(), "outsider")
	orphan.do(t, "buffered", "/mnt/v4", 2, 4096)
	require.NoError(t, orphan.cmd.Process.Kill())
	require.Error(t, orphan.cmd.Wait())

	workers := []*worker{&orphan.worker, &neighbour.worker, outsider}
	for kind := range workloads {
		for i, w := range workers {
			w.begin(t, kind, "/mnt/v4", 2, (i+1)*4096)
		}
		for _, w := range workers {
			w.await(t)
		}
	}

	neighbour.stop() // which sweeps, and must leave the orphan's totals
	neighbour.checkRecord(t, trafficOf(2*len(workloads), 8192).ReadBytes)
	require.NoError(t, orphan.orders.Close())
	require.NoError(t, orphan.steprun("-resume").Run())
	orphan.checkRecord(t, trafficOf(2*len(workloads)+2, 4096).ReadBytes)
	requireNothingLeft(t)
}
