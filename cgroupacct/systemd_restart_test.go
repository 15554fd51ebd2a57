package cgroupacct_test

import (
	"embed"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

//go:embed testdata/systemd
var unitFiles embed.FS

func unitFile(t *testing.T, name string) string {
	data, err := unitFiles.ReadFile("testdata/systemd/" + name)
	require.NoError(t, err)
	return string(data)
}

func TestDocsShowTheTestedUnitFiles(t *testing.T) {
	page := fileText(t, "../docs/systemd.md")
	for _, name := range []string{"steps.service", "manager.service", "manager-alone.service"} {
		assert.Contains(t, page, "```ini\n"+unitFile(t, name)+"```", name)
	}
}

const managerLog = "/tmp/manager.log"

// manage is one life of a manager. The first starts a step with a task that ends
// and one that goes on. Each logs what it has, and the third cleans up.
func manage(t *testing.T, cfg cgroupacct.Config) {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	cfg.KeepForRecovery = true
	node, err := cgroupacct.Open(cfg)
	require.NoError(t, err)
	steps, err := node.Recover(t.Context())
	require.NoError(t, err)
	log := fileText(t, managerLog)
	if log == "" {
		require.Empty(t, steps)
		step := create(t, node, stepID, cgroupacct.StepConfig{MemoryLimit: 96 * mib})
		brief := workload.Command("touch=32")
		require.NoError(t, step.Start(t.Context(), 0, brief))
		require.NoError(t, brief.Wait())
		require.NoError(t, step.Start(t.Context(), 1, workload.Command("sleep")))
		steps = append(steps, step)
	}
	require.Len(t, steps, 1)
	step := steps[0]
	assert.GreaterOrEqual(t, metricOf(t, step, jobstep.WholeStep, cgroupacct.MemoryPeak), uint64(32*mib))
	log += fmt.Sprintf("\ntasks %v", step.Tasks())
	if strings.Count(log, "tasks") == 3 {
		greedy := workload.Command("touch=256")
		require.NoError(t, step.Start(t.Context(), 2, greedy))
		assert.EqualError(t, greedy.Wait(), "signal: killed", "the limit is lost")
		assert.Positive(t, metricOf(t, step, 1, cgroupacct.MemoryRSS), "the old task is dead")
		require.NoError(t, step.Remove(t.Context()))
	}
	require.False(t, t.Failed())
	require.NoError(t, os.WriteFile(managerLog+".new", []byte(log), 0o600))
	require.NoError(t, os.Rename(managerLog+".new", managerLog))
	<-stop
	require.NoError(t, node.Close())
}

// installManager writes unit files whose manager is this test.
func installManager(t *testing.T, units map[string]string) {
	script := "#!/bin/sh\nexec '" + strings.Join(thisTest(t), "' '") + "' >>/tmp/manager.out 2>&1\n"
	require.NoError(t, os.MkdirAll("/usr/local/bin", 0o755))
	require.NoError(t, os.WriteFile("/usr/local/bin/manager", []byte(script), 0o755))
	require.NoError(t, os.WriteFile(managerLog, nil, 0o600))
	for name, text := range units {
		require.NoError(t, os.WriteFile("/etc/systemd/system/"+name, []byte(text), 0o644))
	}
	mustRun(t, "systemctl", "daemon-reload")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(tryRun("sh", "-c", "tail -n 40 /tmp/manager.out; journalctl -n 20 -u manager -u steps"))
		}
		for name := range units {
			_, _ = tryRun("systemctl", "kill", "--signal=KILL", name) // KillMode=process spares the tasks
			mustRun(t, "systemctl", "stop", name)
			_, _ = tryRun("systemctl", "reset-failed", name)
		}
	})
}

func waitForLives(t *testing.T, lives int) {
	t.Helper()
	waitFor(t, fmt.Sprint("life ", lives, " of the manager"), func() bool {
		log, _ := os.ReadFile(managerLog)
		return strings.Count(string(log), "tasks") == lives
	})
}

// restartTwice has the manager stopped in good order, and then killed.
func restartTwice(t *testing.T) []string {
	mustRun(t, "systemctl", "start", "manager")
	waitForLives(t, 1)
	mustRun(t, "systemctl", "restart", "manager")
	waitForLives(t, 2)
	mustRun(t, "systemctl", "daemon-reload")
	mustRun(t, "systemctl", "kill", "--kill-who=main", "--signal=KILL", "manager")
	waitForLives(t, 3)
	return strings.Split(fileText(t, managerLog), "\n")
}

func TestSystemdRestartWithAUnitForSteps(t *testing.T) {
	needSystemd(t, "v2")
	if isInside() {
		manage(t, cgroupacct.Config{Prefix: "/system.slice/steps.service/jobstep"})
		return
	}
	installManager(t, map[string]string{"manager.service": unitFile(t, "manager.service"), "steps.service": unitFile(t, "steps.service")})
	assert.Equal(t, []string{"tasks [0 1]", "tasks [0 1]", "tasks [0 1]"}, restartTwice(t))
}

func TestSystemdRestartInOneUnit(t *testing.T) {
	needSystemd(t, "v2")
	if isInside() {
		manage(t, cgroupacct.Config{})
		return
	}
	version, err := strconv.Atoi(strings.Fields(mustRun(t, "systemctl", "--version"))[1])
	require.NoError(t, err)
	installManager(t, map[string]string{"manager.service": unitFile(t, "manager-alone.service")})
	if version >= 254 {
		// systemd removes the cgroup of the task that has ended.
		assert.Equal(t, []string{"tasks [0 1]", "tasks [1]", "tasks [1]"}, restartTwice(t))
		return
	}
	// Without DelegateSubgroup= the kernel lets no new manager in, as the docs warn.
	mustRun(t, "systemctl", "start", "manager")
	waitForLives(t, 1)
	mustRun(t, "systemctl", "restart", "manager")
	waitFor(t, "status 219/CGROUP", func() bool {
		status, _ := tryRun("systemctl", "show", "--value", "--property=ExecMainStatus", "manager")
		return status == "219"
	})
}
