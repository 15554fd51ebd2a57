package cgroupacct_test

import (
	"os"
	"strconv"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/kept"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSystemdKeeperOutlivesTheManagersUnit(t *testing.T) {
	needSystemd(t)
	const pidFile = "/tmp/keeper.pid"
	cfg := cgroupacct.Config{Prefix: "/kept", KeepForRecovery: true}
	// systemd kills all that is left in the unit when the manager ends.
	within(t, service("-pDelegate=yes"), func() {
		node, err := cgroupacct.Open(cfg)
		require.NoError(t, err)
		keeper := workload.Command("sleep")
		step := create(t, node, stepID, cgroupacct.StepConfig{})
		require.NoError(t, keeper.Start())
		require.NoError(t, kept.Of(step).PlaceKeeper(t.Context(), keeper.Process.Pid))
		require.NoError(t, os.WriteFile(pidFile, []byte(strconv.Itoa(keeper.Process.Pid)), 0o600))
	})
	if isInside() {
		return
	}
	pid, err := strconv.Atoi(fileText(t, pidFile))
	require.NoError(t, err)
	keeper, err := proc.Identify(pid)
	require.NoError(t, err, "the keeper ended with the unit")
	assert.NoError(t, keeper.Signal(syscall.SIGKILL))
	waitFor(t, "the keeper's end", func() bool { return keeper.Check() != nil })
	mustRun(t, "sh", "-c", "find /sys/fs/cgroup -depth -type d -path '*/kept*' | xargs rmdir")
}
