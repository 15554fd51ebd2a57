package releaseagent_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/require"
)

// BenchmarkSweep sets a sweep against the bare rmdir calls for a list that is
// known beforehand. It runs in kernel-lab, with -benchtime 5x or so.
func BenchmarkSweep(b *testing.B) {
	for _, shape := range []struct{ tasks, perStep int }{{1000, 1}, {1000, 20}, {1000, 1000}, {10000, 20}} {
		b.Run(fmt.Sprintf("tasks=%d/per-step=%d", shape.tasks, shape.perStep), func(b *testing.B) {
			bed := testbed.Kernel(b)
			agent := agentOn(bed)
			var floors, sweeps []time.Duration
			for b.Loop() { // by turns, so that a busy machine slows both
				dirs := finishedTasks(bed, shape.tasks, shape.perStep)
				start := time.Now()
				for _, dir := range slices.Backward(dirs) {
					if err := syscall.Rmdir(dir); err != nil {
						b.Fatal(err)
					}
				}
				floors = append(floors, time.Since(start))

				finishedTasks(bed, shape.tasks, shape.perStep)
				start = time.Now()
				report, err := agent.Sweep(b.Context(), dirs[0], releaseagent.SweepConfig{})
				sweeps = append(sweeps, time.Since(start))
				require.NoError(b, err)
				require.Len(b, report.Removed, len(dirs))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(sweeps)/float64(shape.tasks), "jobstep-ns/task")
			b.ReportMetric(median(floors)/float64(shape.tasks), "floor-ns/task")
			b.ReportMetric(median(sweeps)/median(floors), "x-floor")
		})
	}
}

func median(times []time.Duration) float64 {
	return float64(slices.Sorted(slices.Values(times))[len(times)/2])
}

// finishedTasks makes one job for each step, and returns the directories top down.
func finishedTasks(b *testbed.Bed, tasks, perStep int) []string {
	time.Sleep(time.Second) // the kernel is still freeing the last round's cgroups
	dirs := []string{b.Memory + "/jobstep", b.Memory + "/jobstep/uid_1000"}
	for task := range tasks {
		job := fmt.Sprint(dirs[1], "/job_", task/perStep)
		if task%perStep == 0 {
			dirs = append(dirs, job, job+"/step_0")
		}
		dirs = append(dirs, fmt.Sprint(job, "/step_0/task_", task%perStep))
	}
	if b.Layout == cgrouptest.V2 {
		b.Write(b.Memory+"/cgroup.subtree_control", "+memory")
	}
	for i, dir := range dirs {
		require.NoError(b, os.Mkdir(dir, 0o755))
		if isParent := i+1 < len(dirs) && filepath.Dir(dirs[i+1]) == dir; isParent && b.Layout == cgrouptest.V2 {
			b.Write(dir+"/cgroup.subtree_control", "+memory")
		}
	}
	return dirs
}
