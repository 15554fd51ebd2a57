package cgroupacct_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The tests of systemd start as root in a plain service of internal/lab/systemd-lab.
// A scope takes a process for good, so each runs again in a process of its own.

const (
	insideVariable = "JOBSTEP_TEST_INSIDE"
	passedInside   = "passed inside"
)

// Ways to launch a command.
var (
	userLogin = []string{"as-user", "alice"}
	rootLogin = []string{"as-user", "root"}
	// withParent keeps another process in the cgroup, as go run does.
	withParent = []string{"sh", "-c", `"$@"; exit $?`, "sh"}
)

func service(options ...string) []string {
	return slices.Concat([]string{"systemd-run", "--quiet", "--pipe", "--wait", "--collect", "--unit=probe", "--same-dir"}, options)
}

func userService(options ...string) []string {
	return slices.Concat(userLogin, service(append(options, "--user")...))
}

func needSystemd(t *testing.T, layouts ...string) {
	t.Helper()
	if layout := os.Getenv("SYSTEMD_LAB"); layout == "" {
		t.Skip("needs internal/lab/systemd-lab")
	} else if len(layouts) > 0 && !slices.Contains(layouts, layout) {
		t.Skip("is not for the layout " + layout)
	}
}

func isInside() bool { return os.Getenv(insideVariable) != "" }

// thisTest is a command that runs t again, with isInside true.
func thisTest(t *testing.T) []string {
	pattern := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
	self, err := os.Executable()
	require.NoError(t, err)
	return []string{"env", insideVariable + "=1", "SYSTEMD_LAB=" + os.Getenv("SYSTEMD_LAB"), self, "-test.run", pattern}
}

// within runs body in a new process, which launcher starts.
func within(t *testing.T, launcher []string, body func()) {
	if !isInside() {
		require.Contains(t, mustRun(t, slices.Concat(launcher, thisTest(t))...), passedInside)
		return
	}
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		fmt.Println(passedInside)
		if strings.Contains(ownCgroup(t), "/jobstep-") {
			os.Exit(0) // past the leak check, which the lasting connection would fail
		}
	})
	body()
}

func tryRun(command ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patient)
	defer cancel()
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.WaitDelay = time.Second
	output, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

func mustRun(t *testing.T, command ...string) string {
	t.Helper()
	output, err := tryRun(command...)
	require.NoError(t, err, "%q:\n%s", command, output)
	return output
}

// ownCgroup is the path by which systemd tracks this process.
func ownCgroup(t *testing.T) string {
	key := "0::"
	if os.Getenv("SYSTEMD_LAB") == "v1" {
		key = ":name=systemd:"
	}
	_, rest, found := strings.Cut(fileText(t, "/proc/self/cgroup"), key)
	require.True(t, found)
	own, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSuffix(own, "/jobstep.manager")
}

// ownPlacement returns this process's cgroups, less those that are not ours to
// keep still. In a v1 hierarchy that its unit does not use, systemd moves it
// between the unit and the slices above as other units come and go.
func ownPlacement(t *testing.T) []string {
	unit := ownCgroup(t) + "/"
	return slices.DeleteFunc(strings.Split(fileText(t, "/proc/self/cgroup"), "\n"), func(line string) bool {
		fields := strings.SplitN(line, ":", 3)
		return slices.Contains([]string{"cpu,cpuacct", "blkio", "devices"}, fields[1]) &&
			strings.HasPrefix(unit, strings.TrimSuffix(fields[2], "/")+"/")
	})
}

func fileText(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(name)
	require.NoError(t, err)
	return strings.TrimSpace(string(data))
}

// ownSystemctl addresses the manager that runs the caller's unit.
func ownSystemctl(t *testing.T, args ...string) string {
	if strings.Contains(ownCgroup(t), "/user@") {
		args = append(args, "--user")
	}
	return mustRun(t, append([]string{"systemctl"}, args...)...)
}

func ownProperty(t *testing.T, name string) string {
	return ownSystemctl(t, "show", "--value", "--property", name, path.Base(ownCgroup(t)))
}

// serveReloads lets a user's test have PID 1 reloaded, which takes root.
func serveReloads(t *testing.T) {
	if isInside() {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	t.Cleanup(func() { cancel(); <-done })
	go func() {
		defer close(done)
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			if isThere(reloadRequest) {
				output, err := tryRun("systemctl", "daemon-reload")
				assert.NoError(t, err, output)
				assert.NoError(t, os.Remove(reloadRequest))
			}
		}
	}()
}

const reloadRequest = "/tmp/reload-systemd"

func reloadSystemd(t *testing.T) {
	require.NoError(t, os.WriteFile(reloadRequest, nil, 0o600))
	waitFor(t, "a reload", func() bool { return !isThere(reloadRequest) })
	if strings.Contains(ownCgroup(t), "/user@") {
		ownSystemctl(t, "daemon-reload")
	}
}

func isThere(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

func waitFor(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patient, 200*time.Millisecond, "waiting for %s", what)
}

func waitUntilNoScopeIsLeft(t *testing.T) {
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		scopes, _ := tryRun("find", "/sys/fs/cgroup", "-name", "jobstep-*")
		assert.NotContains(t, scopes, "jobstep-")
		processes, err := tryRun("ps", "-o", "args")
		assert.NoError(t, err)
		assert.NotContains(t, processes, "jobstep-holds-this-session")
	}, patient, 200*time.Millisecond)
}

func openOnHost(t *testing.T, cfg cgroupacct.Config) *cgroupacct.Node {
	t.Helper()
	node, err := cgroupacct.Open(cfg)
	require.NoError(t, err)
	return closing(t, node)
}

func metricOf(t *testing.T, step *cgroupacct.Step, task int, m jobstep.Metric) uint64 {
	t.Helper()
	var usage jobstep.Usage
	require.NoError(t, step.Sample(task, &usage))
	value, ok := usage.Get(m)
	require.True(t, ok, "%s is not measured", m.Name)
	return value
}

// accountThroughReload shows that a reload takes neither readings nor the limit,
// and that an OOM kill takes no more than its victim.
func accountThroughReload(t *testing.T, node *cgroupacct.Node) {
	step := create(t, node, stepID, cgroupacct.StepConfig{UID: uint32(os.Geteuid()), MemoryLimit: 96 * mib})
	sibling := run(t, step, 0, "touch=16")
	placement := fmt.Sprintf("/proc/%d/cgroup", sibling.Process.Pid)
	before := fileText(t, placement)

	reloadSystemd(t)
	if os.Getenv("SYSTEMD_LAB") != "v2" {
		// A unit that wants more v1 controllers makes systemd sort its neighbours anew.
		mustRun(t, "systemd-run", "--quiet", "--wait", "--collect", "-pDelegate=yes", "true")
	}
	assert.Equal(t, before, fileText(t, placement))
	assert.GreaterOrEqual(t, metricOf(t, step, 0, cgroupacct.MemoryPeak), uint64(16*mib))
	assert.Positive(t, metricOf(t, step, 0, cgroupacct.CPUUser)+metricOf(t, step, 0, cgroupacct.CPUSystem))

	greedy := start(t, step, 1, workload.Command("touch=256"))
	status, err := step.Wait(1, greedy.Cmd)
	require.NoError(t, err)
	assert.Equal(t, 137, status)
	assert.Positive(t, metricOf(t, step, 1, cgroupacct.OOMKills))

	assert.Equal(t, "active", ownProperty(t, "ActiveState"))
	require.NoError(t, sibling.stdin.Close())
	status, err = step.Wait(0, sibling.Cmd)
	require.NoError(t, err)
	assert.Zero(t, status)
}
