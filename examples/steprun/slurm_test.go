package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// allocate returns the id of a Slurm job that lasts as long as the test.
func allocate(tb testing.TB, options ...string) (job string) {
	if os.Getenv("SLURM_LAB") == "" {
		tb.Skip("needs internal/lab/slurm-test")
	}
	output, err := exec.Command("salloc", append(options, "--no-shell")...).CombinedOutput()
	require.NoError(tb, err, "%s", output)
	_, granted, _ := strings.Cut(string(output), "Granted job allocation ")
	job = strings.Fields(granted)[0]
	tb.Cleanup(func() { assert.NoError(tb, exec.Command("scancel", job).Run()) })
	return job
}

// The lab's nodes share a host, so each listens on a Unix socket, not on a port.
func TestLabOneStepOnManyNodes(t *testing.T) {
	const nodes, tasksEach = 16, 2
	job, dir := allocate(t, fmt.Sprint("--nodes=", nodes)), t.TempDir()
	// Each task holds as many MiB as its number, until the viewer ends its input.
	const onEachNode = `exec "$JOBSTEP_TEST_STEPRUN" -id $SLURM_JOB_ID.0 -n 2 -first-task $((SLURM_NODEID * 2)) \
		-set JobAcctGatherType=linux -listen unix:$SLURMD_NODENAME -json $SLURMD_NODENAME.json -- \
		sh -c 'held=$(head -c ${JOBSTEP_TASK}M /dev/zero | tr "\0" x); echo on $SLURMD_NODENAME; read -r line; sleep 2'`
	srun := exec.Command("srun", "--jobid="+job, fmt.Sprint("--nodes=", nodes), "--ntasks-per-node=1", "--chdir="+dir, "sh", "-c", onEachNode)
	var log strings.Builder
	srun.Stderr = &log
	require.NoError(t, srun.Start())

	args := []string{"--wait=2m", "--label"}
	var want []string
	for node := range nodes {
		args = append(args, "--connect", fmt.Sprintf("unix:%s/n%d", dir, node+1))
		for task := node * tasksEach; task < (node+1)*tasksEach; task++ {
			want = append(want, fmt.Sprintf("%2d: on n%d", task, node+1))
		}
	}
	viewer := exec.Command(os.Getenv("JOBSTEP_TEST_STEPATTACH"), append(args, job+".0")...)
	viewer.Stdin, viewer.Stderr = strings.NewReader("go\n"), os.Stderr
	seen, err := viewer.Output()
	require.NoError(t, err)
	require.NoError(t, srun.Wait(), log.String())
	assert.ElementsMatch(t, want, strings.Split(strings.TrimSuffix(string(seen), "\n"), "\n"))

	paths, err := filepath.Glob(dir + "/*.json")
	require.NoError(t, err)
	records := make([]supervisor.Record, len(paths))
	for i, path := range paths {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(data, &records[i]))
	}
	merged, err := supervisor.Merge(records...)
	require.NoError(t, err)
	assert.Equal(t, jobstep.StepCompleted, merged.State)
	assert.Len(t, merged.Tasks, nodes*tasksEach)
	rss := merged.Stats[cgroupacct.MemoryRSS.Name]
	assert.Equal(t, nodes*tasksEach, rss.Count)
	assert.GreaterOrEqual(t, rss.Max, uint64(31*mib))
	assert.GreaterOrEqual(t, rss.Average, uint64(15*mib))
	assert.Equal(t, 0, rss.MinTask)
}

// BenchmarkLabStep runs `true` as a step under a keeper, and through srun inside an
// allocation. Neither uses cgroups.
func BenchmarkLabStep(b *testing.B) {
	job := allocate(b, "--nodes=1", "--ntasks=8")
	syscall.Sync() // or each record's fsync would wait behind the programs that were just built
	for _, tasks := range []string{"1", "64"} {
		for _, c := range []struct {
			name    string
			command []string
		}{
			{"jobstep", []string{os.Getenv("JOBSTEP_TEST_STEPRUN"), "-state", b.TempDir(), "-set", "JobAcctGatherType=linux"}},
			{"srun", []string{"srun", "--jobid=" + job, "--overcommit"}},
		} {
			b.Run(tasks+"/"+c.name, func(b *testing.B) {
				for b.Loop() {
					output, err := exec.Command(c.command[0], append(c.command[1:], "-n", tasks, "true")...).CombinedOutput()
					require.NoError(b, err, "%s", output)
				}
			})
		}
	}
}
