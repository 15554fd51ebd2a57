package cgroupacct_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSystemdReloadKeepsLimitsAndSuspension(t *testing.T) {
	needSystemd(t)
	serveReloads(t)
	within(t, service("-pDelegate=yes"), func() {
		findings := checkHost(t, cgroupacct.Config{})
		for _, feature := range []cgroupacct.Feature{cgroupacct.FeatureCPUQuota, cgroupacct.FeaturePids, cgroupacct.FeatureDevices} {
			assert.True(t, findings.Supports(feature), "%s", findings)
		}
		w, node := &world{T: t}, openOnHost(t, cgroupacct.Config{})
		w.openJob(node, cgroupacct.Limits{Pids: 20})
		step := create(t, node, stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{DenyDevices: []string{gpu0}}})
		p := w.probe(step, 0)
		require.NoError(t, step.Suspend(t.Context()))

		reloadSystemd(t)
		if os.Getenv("SYSTEMD_LAB") != "v2" {
			mustRun(t, "systemd-run", "--quiet", "--wait", "--collect", "-pDelegate=yes", "true")
		}
		assert.True(t, isSuspended(t, step))
		require.NoError(t, step.Resume(t.Context()))
		p.isGranted(demand{Pids: 2}, demand{Device: "/dev/null"})
		p.isRefused(demand{Pids: 22}, demand{Device: gpu0})
		require.NoError(t, step.SetLimits(t.Context(), cgroupacct.Limits{CPUQuota: slow.CPUQuota, Lift: cgroupacct.Lift{Devices: true}}))
		p.isRefused(beyondSlow)
		p.isGranted(demand{Device: gpu0})
	})
}

func TestSystemdDoesNotPullTasksOutOfV1Controllers(t *testing.T) {
	needSystemd(t, "v1", "hybrid")
	within(t, service("-pDelegate=yes"), func() {
		cfg := cgroupacct.Config{Prefix: "/slurm", Details: true}
		assert.Contains(t, checkHost(t, cfg)[1].Detail, "v1 blkio controller")
		step := create(t, openOnHost(t, cfg), stepID, cgroupacct.StepConfig{Limits: cgroupacct.Limits{DenyDevices: []string{gpu0}}})
		(&world{T: t}).probe(step, 0)
		pids, err := step.Pids(0)
		require.NoError(t, err)
		placement := fmt.Sprintf("/proc/%d/cgroup", pids[0])
		before := fileText(t, placement)
		mustRun(t, "systemd-run", "--quiet", "--wait", "--collect", "-pIOAccounting=yes", "-pDeviceAllow=/dev/null", "true")
		time.Sleep(time.Second) // systemd tidies up after it has answered
		assert.Equal(t, before, fileText(t, placement))

		cfg.Controllers = "io"
		other := jobstep.MustStepID("7.1")
		_, err = openOnHost(t, cfg).Create(t.Context(), other, cgroupacct.StepConfig{})
		require.ErrorContains(t, err, "set IOAccounting=yes")
		mustRun(t, "systemctl", "set-property", "--runtime", "systemd-journald.service", "IOAccounting=yes")
		defer mustRun(t, "systemctl", "set-property", "--runtime", "systemd-journald.service", "IOAccounting=no")
		step = create(t, openOnHost(t, cfg), other, cgroupacct.StepConfig{})
		(&world{T: t}).probe(step, 0)
		mustRun(t, "systemd-run", "--quiet", "--wait", "--collect", "-pIOAccounting=yes", "true")
		time.Sleep(time.Second)
		assert.NotEmpty(t, fileText(t, "/sys/fs/cgroup/blkio/slurm/uid_0/job_7/step_1/task_0/cgroup.procs"))
	})
}
