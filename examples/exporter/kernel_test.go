package main

import (
	"bufio"
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestKernelScrapeOfARealStep(t *testing.T) {
	if os.Getenv("KERNEL_LAB") == "" {
		t.Skip("needs internal/lab/kernel-test")
	}
	ctx, e := t.Context(), start(t)
	node, err := cgroupacct.Open(cgroupacct.Config{Details: true})
	require.NoError(t, err)
	defer func() { assert.NoError(t, node.Close()) }()
	step, err := node.Create(ctx, jobstep.MustStepID("42.0"), cgroupacct.StepConfig{UID: 1000})
	require.NoError(t, err)
	cmd := workload.Command("touch=64", "spin=300ms", "print=ready", "sleep")
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, step.Start(ctx, 0, cmd))
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)

	const task = "/jobstep/uid_1000/job_42/step_0/task_0"
	v1, _ := filepath.Glob("/sys/fs/cgroup/*" + task)
	v2, _ := filepath.Glob("/sys/fs/cgroup" + task)
	require.NotEmpty(t, append(v1, v2...))
	for _, dir := range append(v1, v2...) {
		require.NoError(t, os.MkdirAll(dir+"/\xff/jobstep/uid_0/job_99", 0o755))
	}

	got := e.jobs()
	of := func(name string) string { return series(name, "42", "1000", "/jobstep") }
	for name := range wholeJob("42", "1000", "/jobstep", "/jobstep") {
		assert.Contains(t, got, name)
	}
	assert.Contains(t, got, of("memory_huge_pages_bytes"))
	assert.Positive(t, got[of("pids_peak")])
	for name := range got {
		assert.Contains(t, name, `job_id="42"`)
	}
	assert.InDelta(t, 80<<20, got[of("memory_rss_bytes")], 17<<20)
	assert.GreaterOrEqual(t, got[of("memory_peak_bytes")], float64(64<<20))
	var usage jobstep.Usage
	require.NoError(t, step.Sample(jobstep.WholeStep, &usage))
	user, _ := usage.Get(cgroupacct.CPUUser)
	system, _ := usage.Get(cgroupacct.CPUSystem)
	seconds := got[of("cpu_user_seconds_total")] + got[of("cpu_system_seconds_total")]
	assert.GreaterOrEqual(t, seconds, 0.29)
	assert.InEpsilon(t, float64(user+system)/1e9, seconds, 0.25)

	churned := make(chan error, 1)
	go func() { churned <- churn(ctx, node) }()
	for len(churned) == 0 {
		assert.Contains(t, e.jobs(), of("memory_bytes"))
	}
	require.NoError(t, <-churned)

	require.NoError(t, step.Kill(ctx))
	_, err = step.Wait(0, cmd)
	require.NoError(t, err)
	require.NoError(t, step.Remove(ctx))
	assert.Empty(t, e.jobs())
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	require.NotEmpty(t, descriptors)
	for _, descriptor := range descriptors {
		path, _ := os.Readlink(descriptor)
		assert.False(t, strings.Contains(path, "/job_"), "%s is still open", path)
	}
}

// churn makes and removes a job, and a step of job 42, again and again.
func churn(ctx context.Context, node *cgroupacct.Node) error {
	for range 50 {
		for _, id := range []string{"43.0", "42.1"} {
			step, err := node.Create(ctx, jobstep.MustStepID(id), cgroupacct.StepConfig{UID: 1000})
			if err == nil {
				err = step.Remove(ctx)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
