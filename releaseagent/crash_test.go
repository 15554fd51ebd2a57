package releaseagent_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	managerVariable = "JOBSTEP_TEST_MANAGER" // makes the test binary a manager that saves its state here
	touchedBytes    = 2 << 20
	sleeper, worker = 0, 1
)

var (
	crashID = jobstep.MustStepID("1.0")
	// phases are what the manager announces before it does them.
	phases = []string{"open", "create", "start-sleeper", "start-worker", "wait", "save", "finish", "save-last", "remove", "idle"}
)

func runManager(stateFile string) {
	ctx := context.Background()
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	fmt.Println("open")
	node, err := cgroupacct.Open(cgroupacct.Config{KeepForRecovery: true})
	check(err)
	fmt.Println("create")
	step, err := node.Create(ctx, crashID, cgroupacct.StepConfig{UID: 1000, MemoryLimit: 64 << 20, Limits: cgroupacct.Limits{CPUs: []int{1, 2}}})
	check(err)
	save := func() {
		state, err := step.State()
		check(errors.Join(err, os.WriteFile(stateFile+".new", state, 0o600), os.Rename(stateFile+".new", stateFile)))
	}
	sleep, dd := exec.Command("sleep", "3600"), exec.Command("dd", "if=/dev/zero", "of=/dev/null", "count=1", fmt.Sprint("bs=", touchedBytes))
	fmt.Println("start-sleeper")
	check(step.Start(ctx, sleeper, sleep))
	fmt.Println("start-worker", sleep.Process.Pid)
	check(step.Start(ctx, worker, dd))
	fmt.Println("wait")
	_, err = step.Wait(worker, dd)
	check(err)
	fmt.Println("save")
	save()
	fmt.Println("finish")
	_, err = step.Finish(ctx)
	check(err)
	fmt.Println("save-last")
	save()
	fmt.Println("remove")
	check(step.Remove(ctx))
	fmt.Println("idle")
	time.Sleep(time.Hour)
}

// crash is what a manager had announced when it was killed.
type crash struct {
	phase      int
	sleeperPid int
}

func (c crash) reached(phase string) bool { return c.phase >= slices.Index(phases, phase) }

// killManager starts a manager and kills it some time after it announces a phase.
// It notes in lengths how long the earlier phases took.
func killManager(b *testbed.Bed, attr *syscall.SysProcAttr, stateFile string, phase int, delay time.Duration, lengths []time.Duration) crash {
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr, cmd.SysProcAttr = append(os.Environ(), managerVariable+"="+stateFile), os.Stderr, attr
	stdout, err := cmd.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, cmd.Start())
	c, last := crash{phase: -1}, time.Now()
	for lines := bufio.NewScanner(stdout); lines.Scan(); last = time.Now() {
		if c.phase++; 0 < c.phase && c.phase <= phase {
			lengths[c.phase-1] = time.Since(last)
		}
		_, _ = fmt.Sscanf(lines.Text(), "start-worker %d", &c.sleeperPid)
		if c.phase == phase {
			time.Sleep(delay)
			require.NoError(b, cmd.Process.Kill())
		}
	}
	require.EqualError(b, cmd.Wait(), "signal: killed")
	return c
}

func TestKernelManagerKilledAtRandom(t *testing.T) {
	const rounds = 200
	b := testbed.Kernel(t)
	random := rand.New(rand.NewPCG(1, 2))
	lengths, hits := make([]time.Duration, len(phases)), map[string]int{}
	for round := -1; round < rounds; round++ {
		phase := len(phases) - 1 // the first run goes to the end, to time the phases
		if round >= 0 {
			phase = random.IntN(len(phases) - 1)
		}
		c := crashAndRecover(b, phase, time.Duration(random.Float64()*float64(lengths[phase])), lengths, round%2 == 0)
		hits[phases[c.phase]]++
		if round%50 == 0 {
			t.Log("round", round)
		}
		require.False(t, t.Failed(), "round %d, killed in %s", round, phases[c.phase])
	}
	t.Log("killed in:", hits)
	assert.Subset(t, slices.Collect(maps.Keys(hits)), []string{"create", "start-sleeper", "wait", "finish", "remove"})
}

func crashAndRecover(b *testbed.Bed, phase int, delay time.Duration, lengths []time.Duration, sweepFirst bool) crash {
	stateFile := filepath.Join(b.TempDir(), "state")
	cfg, attr, service := cgroupacct.Config{KeepForRecovery: true}, new(syscall.SysProcAttr), ""
	if b.Layout == cgrouptest.V2 { // in a cgroup of its own, as under systemd
		b.Write(b.Memory+"/cgroup.subtree_control", "+memory +cpuset")
		service, cfg.Prefix = b.Mkdir(b.Memory+"/service"), "/service/jobstep"
		dir, err := os.Open(service)
		require.NoError(b, err)
		defer dir.Close()
		attr.UseCgroupFD, attr.CgroupFD = true, int(dir.Fd())
	}
	c := killManager(b, attr, stateFile, phase, delay, lengths)
	if !c.reached("wait") { // a child that has yet to exec shares the dead manager's claims
		b.Eventually(func() bool {
			report := sweep(b, testbed.Root, releaseagent.SweepConfig{DryRun: true})
			return !slices.Contains(slices.Collect(maps.Values(reasons(report))), releaseagent.Claimed)
		})
	}
	if sweepFirst {
		sweepAll(b)
	}

	node, err := cgroupacct.Open(cfg)
	require.NoError(b, err)
	steps, err := node.Recover(b.Context())
	require.NoError(b, err)
	assert.Subset(b, []int{0, 1}, []int{len(steps)})
	sweepAll(b)
	if c.reached("start-worker") && !c.reached("finish") {
		status := b.Read(fmt.Sprintf("/proc/%d/status", c.sleeperPid))
		assert.Regexp(b, `State:\t[SRD]`, status)
		assert.Contains(b, status, "Cpus_allowed_list:\t1-2")
		assert.Contains(b, b.Read(fmt.Sprintf("/proc/%d/cgroup", c.sleeperPid)), "/step_0/task_0")
	}
	checkUsage(b, c, finalReport(b, steps, stateFile))
	require.NoError(b, node.Close())

	sweepAll(b)
	if service != "" {
		assert.NoError(b, b.Sys.Rmdir(service))
	}
	assert.Empty(b, b.Cgroups())
	return c
}

// finalReport does what docs/recovery.md tells a manager to do.
func finalReport(b *testbed.Bed, steps []*cgroupacct.Step, stateFile string) cgroupacct.Report {
	state, err := os.ReadFile(stateFile)
	if !errors.Is(err, fs.ErrNotExist) {
		require.NoError(b, err)
	}
	var saved cgroupacct.Report
	var finished bool
	if state != nil {
		saved, finished, err = cgroupacct.ParseState(state)
		require.NoError(b, err)
	}
	if len(steps) == 0 {
		assert.True(b, finished || state == nil, "the step went before its last reading was saved")
		return saved
	}
	if state != nil {
		require.NoError(b, steps[0].Restore(state))
	}
	report, err := steps[0].Finish(b.Context())
	require.NoError(b, err)
	require.NoError(b, steps[0].Remove(b.Context()))
	if finished {
		assert.Equal(b, maps.Collect(saved.Usage.All()), maps.Collect(report.Usage.All()))
	}
	return report
}

func checkUsage(b *testbed.Bed, c crash, report cgroupacct.Report) {
	for task, startedBy := range map[int]string{sleeper: "start-worker", worker: "wait"} {
		if !c.reached(startedBy) {
			continue
		}
		require.Greater(b, len(report.Tasks), task)
		peak, _ := report.Tasks[task].Usage.Get(cgroupacct.MemoryPeak)
		assert.Positive(b, peak)
		_, hasCPU := report.Tasks[task].Usage.Get(cgroupacct.CPUUser)
		assert.True(b, hasCPU)
		if task == worker && c.reached("save") {
			assert.GreaterOrEqual(b, peak, uint64(touchedBytes))
		}
	}
	if c.reached("finish") {
		assert.Zero(b, report.Tasks[worker].Status)
	}
}

func TestUsageSurvivesACrashAndASweep(t *testing.T) {
	for _, layout := range []cgrouptest.Layout{cgrouptest.V1, cgrouptest.V2, cgrouptest.Hybrid} {
		t.Run(string(layout), func(t *testing.T) {
			b, lustre := testbed.Fake(t, layout), fsaccttest.NewLustre(t, "2.15")
			scratch := lustre.Mount("scratch")
			boot := func() (*cgroupacct.Node, *jobstep.Sampler) {
				node := b.Node(cgroupacct.Config{Prefix: "/jobstep", KeepForRecovery: true})
				files, err := fsacct.OpenLustre(lustre.Config())
				require.NoError(t, err)
				sampler, err := jobstep.NewSampler(jobstep.SamplerConfig{Interval: -1, Sources: []jobstep.Source{
					{Name: jobstep.TaskSource, Gatherer: node}, {Name: jobstep.FilesystemSource, Gatherer: files},
				}})
				require.NoError(t, err)
				t.Cleanup(func() { assert.NoError(t, errors.Join(sampler.Close(), files.Close())) })
				return node, sampler
			}
			scratch.Add(fsacct.Counters{Writes: 1, WriteBytes: 1000})
			node, sampler := boot()
			b.Step(node, "1.0", 1)
			require.NoError(t, sampler.AddStep(t.Context(), crashID, 1))
			state, err := sampler.State(crashID)
			require.NoError(t, err)
			require.NoError(t, node.Close())

			scratch.Add(fsacct.Counters{Writes: 1, WriteBytes: 77})
			b.Tree.SetMemory(crashID, 0, 64<<20)
			b.Tree.OOMKill(crashID, 0)
			sweepAll(b)

			node, sampler = boot()
			steps, err := node.Recover(t.Context())
			require.NoError(t, err)
			require.Len(t, steps, 1)
			_, err = sampler.Restore(t.Context(), state)
			require.NoError(t, err)
			summary, err := sampler.Finish(t.Context(), crashID)
			require.NoError(t, err)
			got := map[string]uint64{}
			for name, stat := range summary.Stats {
				got[strings.TrimPrefix(name, "memory_")] = stat.Max
			}
			assert.Subset(t, got, map[string]uint64{"peak_bytes": 64 << 20, "oom_kills": 1, "lustre_write_bytes": 77})
		})
	}
}
