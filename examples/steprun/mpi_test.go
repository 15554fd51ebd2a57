package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// scriptedRank speaks PMI-1 in place of an MPI library. The argument runs between its barriers.
func scriptedRank(between string) []string {
	return []string{"--", "sh", "-c", `ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }
		ask init pmi_version=1
		ask put key=k$PMI_RANK value=$(printf %01000d $PMI_RANK)
		ask barrier_in
		` + between + `
		ask barrier_in
		ask get key=k$(((PMI_RANK + 1) % PMI_SIZE))
		echo "$JOBSTEP_TASK of $JOBSTEP_TOTAL_TASKS has ${reply##*00}"
		ask finalize`}
}

func linesOf(output string) []string { return strings.Split(strings.TrimSpace(output), "\n") }

func TestMpiDefault(t *testing.T) {
	for flags, want := range map[string]string{
		"":                                   "",
		"-mpi pmi":                           "2",
		"-set MpiDefault=pmi2":               "2",
		"-set MpiDefault=pmi2 -mpi none":     "",
		"-set MpiDefault=pmi2 -first-task 2": "",
		"-set MpiDefault=cray_shasta":        "",
	} {
		p := steprun(t, append(strings.Fields(flags), "-n", "2", "sh", "-c", `printf "$PMI_SIZE"`)...)
		assert.Equal(t, want+want, p.exits(0), flags)
	}
}

func TestMissingStepPMIx(t *testing.T) {
	for flags, status := range map[string]int{"-mpi pmix": exitFailed, "-set MpiDefault=pmix": 0} {
		p := prepare(t, append(strings.Fields(flags), "/bin/true")...)
		p.Env = append(p.Env, "PATH=")
		p.start().exits(status)
		assert.Contains(t, p.stderr.String(), "go install -tags pmix github.com/jobstep/jobstep/cgroupacct/cmd/step-pmix")
	}
}

// underLauncher has one steprun stand in for srun, and run a script with two others. There
// $steprun is the command, and "$@" the ranks.
func underLauncher(t *testing.T, script string, ranks []string) *process {
	p := prepare(t, slices.Concat([]string{"-mpi", "pmi", "-n", "2", "--", "sh", "-c", script, "sh"}, ranks)...)
	p.Dir, p.Env = t.TempDir(), append(p.Env, "steprun="+p.Path+" "+asSteprun+" -set JobAcctGatherType=linux")
	return p.start()
}

func TestStepRunsJoinThroughTheirLauncher(t *testing.T) {
	p := underLauncher(t, `$steprun -id 9.0 -mpi pmi -n $((PMI_RANK + 1)) "$@"`, scriptedRank(""))
	assert.ElementsMatch(t, []string{"0 of 3 has 1", "1 of 3 has 2", "2 of 3 has "}, strings.Split(strings.TrimSuffix(p.exits(0), "\n"), "\n"))
}

func TestStepRunsMustAgree(t *testing.T) {
	p := underLauncher(t, `$steprun -id 9.$PMI_RANK -mpi pmi "$@"`, scriptedRank(""))
	output, err := io.ReadAll(p.stdout)
	require.NoError(t, err)
	assert.Empty(t, output)
	assert.Error(t, p.Wait())
}

// Our own PMI server publishes no names, so the failure can only be an abort.
func TestLauncherWithoutNamesIsAborted(t *testing.T) {
	p := underLauncher(t, `$steprun -id 9.0 -mpi pmi "$@"`, scriptedRank("[ $PMI_RANK = 0 ] || ask abort exitcode=7"))
	p.exits(7)
	assert.Equal(t, "rank 1 aborted with code 7", p.report().Cause)
}

func TestResumeWithoutTheLauncherStillGivesARecord(t *testing.T) {
	// Only the first rank comes to the second barrier, in which its steprun is killed.
	p := underLauncher(t, `if [ $PMI_RANK = 1 ]; then exec $steprun -id 9.0 -mpi pmi "$@"; fi
		$steprun -id 9.0 -mpi pmi -state state "$@" &
		until [ "$(readlink state/mpi-round)" = 2 ]; do sleep 0.05; done
		kill -KILL $!; wait
		PMI_FD= $steprun -state state -resume -json first.json`, scriptedRank("[ $PMI_RANK = 0 ] || sleep 100"))
	p.exits(143)
	record, err := os.ReadFile(filepath.Join(p.Dir, "first.json"))
	require.NoError(t, err)
	assert.Contains(t, string(record), `"state":"failed","cause":"-resume lacks the PMI_FD`)
}

func FuzzPMIReply(f *testing.F) {
	f.Add("cmd=lookup_result info=ok port=abd")
	f.Fuzz(func(t *testing.T, line string) {
		for name, value := range parsePMIReply(line) {
			assert.Contains(t, line, name+"="+value)
		}
	})
}

// library is an MPI with which testdata/ranks.c has been built.
type library struct{ name, protocol, ranks string }

// realMPIs returns those in the directory that .ci/steps/71-mpi makes: each program whose
// name begins with mpich or openmpi. step-pmix is there too.
func realMPIs(tb testing.TB) (all []library) {
	dir := os.Getenv("JOBSTEP_TEST_MPI")
	if dir == "" {
		tb.Skip("needs .ci/steps/71-mpi")
	}
	tb.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	// The ranks share one host, with fewer CPUs than they are and perhaps no other network.
	tb.Setenv("OMPI_MCA_btl_tcp_if_include", "lo")
	tb.Setenv("OMPI_MCA_mpi_yield_when_idle", "1")
	for _, kind := range []library{{name: "mpich", protocol: "pmi"}, {name: "openmpi", protocol: "pmix"}} {
		paths, _ := filepath.Glob(filepath.Join(dir, kind.name+"*"))
		require.NotEmpty(tb, paths)
		for _, path := range paths {
			all = append(all, library{filepath.Base(path), kind.protocol, path})
		}
	}
	return all
}

func results(ranks, onEachNode int) (lines []string) {
	for rank := range ranks {
		lines = append(lines, fmt.Sprintf("rank %d of %d, sum %d, %d on its node", rank, ranks, ranks*(ranks-1)/2, onEachNode))
	}
	return lines
}

func TestRealMPI(t *testing.T) {
	for _, mpi := range realMPIs(t) {
		start := func(t *testing.T, mode string, flags ...string) *process {
			p := prepare(t, append(flags, "-mpi", mpi.protocol, "-n", "3", "-time", "90s", "--", mpi.ranks, mode)...)
			p.Dir = t.TempDir()
			return p.start()
		}
		t.Run(mpi.name+"/collectives", func(t *testing.T) {
			assert.ElementsMatch(t, results(3, 3), linesOf(start(t, "").exits(0)))
		})
		for mode, want := range map[string]struct {
			status int
			cause  string
		}{
			"abort": {7, "rank 2 aborted with code 7"},
			"crash": {137, "rank 2 was killed by SIGKILL before MPI_Finalize"},
			"quit":  {1, "rank 2 exited with status 0 before MPI_Finalize"},
		} {
			t.Run(mpi.name+"/"+mode, func(t *testing.T) {
				p := start(t, mode)
				p.exits(want.status)
				assert.Equal(t, jobstep.StepFailed, p.report().State)
				assert.Equal(t, want.cause, p.report().Cause)
			})
		}
		for _, moment := range []string{"init", "run", "finalize"} {
			t.Run(mpi.name+"/manager killed before "+moment, func(t *testing.T) {
				state := filepath.Join(t.TempDir(), "state")
				first := start(t, moment, "-state", state)
				for range 3 {
					first.awaitLine("waiting")
				}
				require.NoError(t, first.Process.Kill())
				require.NoError(t, os.WriteFile(filepath.Join(first.Dir, "go"), nil, 0o600))
				// The job comes to its end without any manager.
				assert.ElementsMatch(t, results(3, 3), linesOf(first.exits(-1)))
				second := steprun(t, "-state", state, "-resume")
				second.exits(0)
				assert.Equal(t, jobstep.StepCompleted, second.report().State)
			})
		}
	}
}

func TestRealPMIxRunsAsTheUserAndLeavesNothing(t *testing.T) {
	realMPIs(t)
	user := fmt.Sprint(cmp.Or(os.Getuid(), 65534))
	p := steprun(t, "-user", user, "-mpi", "pmix", "sh", "-c", `echo $PMIX_SERVER_TMPDIR; stat -c %u $PMIX_SERVER_TMPDIR; kill -KILL $(pgrep -P $PPID step-pmix); sleep 60`)
	lines := linesOf(p.exits(137))
	require.Len(t, lines, 2)
	assert.NoDirExists(t, lines[0])
	assert.Equal(t, user, lines[1])
	assert.Equal(t, "the ranks have lost step-pmix: it has ended", p.report().Cause)
}

// HPC Challenge, which Debian builds with Open MPI, checks its own results.
func TestRealHPCChallenge(t *testing.T) {
	realMPIs(t)
	p := prepare(t, "-mpi", "pmix", "-n", "4", "-time", "110s", "hpcc")
	p.Dir, p.Env = t.TempDir(), append(p.Env, "OPENBLAS_NUM_THREADS=1")
	// Its input has a value at the start of each line: one matrix of 256, on two by two ranks.
	input := "\n\nunused\n8\n1\n256\n1\n32\n0\n1\n2\n2\n16.0\n1\n2\n1\n4\n1\n2\n1\n1\n1\n1\n1\n1\n2\n64\n0\n0\n1\n8\n\n0\n256\n0\n32\n"
	require.NoError(t, os.WriteFile(filepath.Join(p.Dir, "hpccinf.txt"), []byte(input), 0o600))
	p.start().exits(0)
	report, err := os.ReadFile(filepath.Join(p.Dir, "hpccoutf.txt"))
	require.NoError(t, err)
	assert.Subset(t, linesOf(string(report)), []string{"Success=1", "CommWorldProcs=4", "HPL_N=256"})
}

// BenchmarkLabMPI runs 16 ranks of MPICH that only initialize and finalize.
func BenchmarkLabMPI(b *testing.B) {
	ranks, job := realMPIs(b)[0].ranks, allocate(b, "--nodes=1", "--ntasks=8")
	for _, c := range []struct {
		name    string
		command []string
	}{
		{"jobstep", []string{os.Getenv("JOBSTEP_TEST_STEPRUN"), "-set", "JobAcctGatherType=linux", "-mpi", "pmi"}},
		{"hydra", []string{"mpiexec.hydra", "-launcher", "fork"}},
		{"srun", []string{"srun", "--jobid=" + job, "--overcommit", "--mpi=pmi2"}},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				output, err := exec.Command(c.command[0], append(c.command[1:], "-n", "16", ranks, "nothing")...).CombinedOutput()
				require.NoError(b, err, "%s", output)
			}
		})
	}
}
