package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// onFourNodes runs a script as srun's task on each. There $steprun is the command with
// the flags that all tests share, and "$@" the ranks. It returns their lines and the merged record.
func onFourNodes(t *testing.T, script string, ranks ...string) (lines []string, merged supervisor.Record, each []supervisor.Record) {
	dir := t.TempDir()
	script = `steprun="$JOBSTEP_TEST_STEPRUN -set JobAcctGatherType=linux -json $SLURMD_NODENAME.json -id 9.0 -time 60s"; ` + script
	srun := exec.Command("srun", append([]string{"--nodes=4", "--mpi=pmi2", "-K", "--chdir=" + dir, "sh", "-c", script, "sh"}, ranks...)...)
	var log strings.Builder
	srun.Stderr = &log
	output, runErr := srun.Output()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(log.String())
		}
	})
	for node := range 4 {
		data, err := os.ReadFile(filepath.Join(dir, fmt.Sprintf("n%d.json", node+1)))
		require.NoError(t, err)
		each = append(each, supervisor.Record{})
		require.NoError(t, json.Unmarshal(data, &each[node]))
	}
	merged, err := supervisor.Merge(each...)
	require.NoError(t, err)
	assert.Equal(t, merged.State == jobstep.StepCompleted, runErr == nil, "srun: %v", runErr)
	return linesOf(string(output)), merged, each
}

func TestLabMPI(t *testing.T) {
	if os.Getenv("SLURM_LAB") == "" {
		t.Skip("needs internal/lab/slurm-test")
	}
	for _, mpi := range realMPIs(t) {
		t.Run(mpi.name+"/bound and measured", func(t *testing.T) {
			lines, merged, _ := onFourNodes(t, `$steprun -mpi `+mpi.protocol+` -n 2 -cpus-per-task 1 "$@"`, mpi.ranks, "hold")
			require.Equal(t, jobstep.StepCompleted, merged.State, merged.Cause)
			assert.Equal(t, "n1,n2,n3,n4", merged.Host)
			// The lab's nodes share the host's CPUs, so each deals out the same two.
			cpus, err := supervisor.DealCPUs(supervisor.CPUDeal{CPUs: ownCPUs(), Tasks: 2, PerTask: 1})
			require.NoError(t, err)
			want := results(8, 2)
			require.Len(t, merged.Tasks, 8)
			for rank, task := range merged.Tasks {
				want[rank] += fmt.Sprint(", CPU ", cpus[rank%2][0])
				assert.Positive(t, value(t, task.Usage, cgroupacct.CPUUser)+value(t, task.Usage, cgroupacct.CPUSystem))
				if rank > 1 { // the peak of a smaller one is only known if a sample saw it
					peak := value(t, task.Usage, cgroupacct.MemoryPeak)
					assert.GreaterOrEqual(t, peak, uint64(rank*16*mib))
					assert.Less(t, peak, uint64((rank*16+48)*mib))
				}
			}
			assert.ElementsMatch(t, want, lines)
		})
		t.Run(mpi.name+"/abort", func(t *testing.T) {
			_, merged, each := onFourNodes(t, `$steprun -mpi `+mpi.protocol+` "$@"`, mpi.ranks, "abort")
			assert.Equal(t, jobstep.StepFailed, merged.State)
			assert.Equal(t, "rank 3 aborted with code 7", each[3].Cause)
		})
	}

	t.Run("steprun killed in a barrier", func(t *testing.T) {
		// The other ranks enter the second barrier only once n2's steprun has died in it.
		lines, merged, _ := onFourNodes(t, `$steprun -state $SLURMD_NODENAME -mpi pmi "$@" &
			if [ $PMI_RANK = 1 ]; then
				until [ "$(readlink n2/mpi-round)" = 2 ]; do sleep 0.1; done
				sleep 1; kill -KILL $!; touch go; sleep 1
				exec $steprun -state n2 -resume
			fi
			wait $!`, scriptedRank(`until [ $PMI_RANK = 1 ] || [ -e go ]; do sleep 0.1; done`)...)
		assert.Equal(t, jobstep.StepCompleted, merged.State, merged.Cause)
		assert.Len(t, lines, 4)
	})
	t.Run("steprun killed for good", func(t *testing.T) {
		// The script hides the death from srun -K, and leaves an empty record.
		_, _, each := onFourNodes(t, `[ $PMI_RANK = 1 ] || exec $steprun -mpi pmi "$@"
			$steprun -mpi pmi "$@" &
			until [ -e running ]; do sleep 0.1; done
			kill -KILL $!
			echo '{"id": "9.0"}' >n2.json
			until [ -s n1.json ] && [ -s n3.json ] && [ -s n4.json ]; do sleep 0.1; done`, scriptedRank(`touch running; sleep 100`)...)
		for _, node := range []int{0, 2, 3} {
			assert.Equal(t, "the MPI job was ended by n2: its steprun was killed", each[node].Cause)
		}
	})
	t.Run("a node that ends early", func(t *testing.T) {
		_, merged, _ := onFourNodes(t, `$steprun -mpi pmi "$@"`, scriptedRank(`[ $PMI_RANK != 1 ] || { ask finalize; exit; }`)...)
		assert.Equal(t, jobstep.StepFailed, merged.State)
		assert.Contains(t, merged.Cause, "the tasks of n2 have ended")
	})
}
