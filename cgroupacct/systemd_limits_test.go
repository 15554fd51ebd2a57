package cgroupacct_test

import (
	"os"
	"testing"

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
