package main

import (
	"context"
	"encoding/json"
	"log/syslog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/cgrouptest"
	"github.com/jobstep/jobstep/internal/testkit/testbed"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type result struct {
	status         int
	stdout, stderr string
	logged         []syslog.Priority
}

func runOn(ctx context.Context, b *testbed.Bed, program string, args ...string) (r result) {
	var stdout, stderr strings.Builder
	r.status = process{
		program: program, stdout: &stdout, stderr: &stderr, tree: b.FS, defaultConf: filepath.Join(b.TempDir(), "absent"),
		systemLog: func(priority syslog.Priority, _ string) { r.logged = append(r.logged, priority) },
	}.run(ctx, args)
	r.stdout, r.stderr = stdout.String(), stderr.String()
	return r
}

func run(b *testbed.Bed, args ...string) result {
	return runOn(b.Context(), b, "release_memory", args...)
}

func TestUsage(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	dir := b.Mkdir(b.Memory + "/slurm/uid_1")
	for want, args := range map[string][]string{
		"no cgroup or command":   {},
		`"remove" is no command`: {"remove", "/slurm/uid_1"},
		"found 2":                {"/slurm/uid_1", "/slurm"},
		"found 0":                {"sync"},
		"is empty":               {"sweep", ""},
		"not defined: -n":        {"sync", "-n", "/slurm/uid_1"},
		"with a unit":            {"sweep", "-min-age", "30", dir},
		"passes no -prefix":      {"install", "-prefix", "/site"},
		"or -conf to its hook":   {"-conf", "site.conf", "install"},
		`"-1h"`:                  {"sweep", "-min-age", "-1h", dir},
	} {
		r := run(b, args...)
		assert.Equal(t, exitFailure, r.status, args)
		assert.Contains(t, r.stderr, want)
		assert.Contains(t, r.stderr, "usage:")
	}
	assert.True(t, b.Exists(dir))
	assert.Equal(t, result{stdout: usage}, run(b, "--help"))
}

func TestHookStatus(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	dir := b.Mkdir(b.Memory + "/slurm/uid_1/x;echo 'a b'")
	twin := b.Mkdir(b.V1("freezer") + "/slurm/uid_1/x;echo 'a b'")
	for range 2 {
		assert.Zero(t, run(b, "/slurm/uid_1/x;echo 'a b'"))
	}
	assert.False(t, b.Exists(dir))
	assert.True(t, b.Exists(twin))

	b.Occupy(b.Memory + "/slurm/uid_2")
	r := run(b, "/slurm/uid_2")
	assert.Equal(t, exitInUse, r.status)
	assert.Equal(t, []syslog.Priority{syslog.LOG_INFO}, r.logged)

	b.Tree.Fail(cgrouptest.OpRmdir, "uid_1", syscall.EIO)
	for cgroup, want := range map[string]string{"/slurm/uid_1": "input/output error", "/docker": "not in a job hierarchy", "/slurm/..": `".."`} {
		r := run(b, cgroup)
		assert.Equal(t, exitFailure, r.status)
		assert.Contains(t, r.stderr, want)
		assert.Equal(t, []syslog.Priority{syslog.LOG_ERR}, r.logged)
	}

	_, exits := b.Step(b.Node(cgroupacct.Config{Prefix: "/jobstep"}), "1.0", 1)
	exits[0]()
	assert.Zero(t, run(b, "/jobstep/uid_1000/job_1/step_0/task_0"), "its manager will remove it")
}

func TestSyncRunsUnderTheCallersLock(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	dir := b.Mkdir(b.Memory + "/slurm/uid_1")
	b.Lock(b.Memory)
	assert.Contains(t, run(b, "-lock-timeout", "1ms", "/slurm/uid_1").stderr, "wait for the lock")
	assert.Zero(t, run(b, "sync", "/slurm/uid_1"))
	assert.False(t, b.Exists(dir))
}

func TestSweep(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	prefix := b.Memory + "/jobstep"
	b.Mkdir(prefix + "/\x1b[2J")
	b.Occupy(prefix + "/uid_1")
	const odd, kept = ` "/sys/fs/cgroup/jobstep/\x1b[2J"` + "\n", "kept /sys/fs/cgroup/jobstep/uid_1: in use\nkept /sys/fs/cgroup/jobstep: has children\n"
	assert.Equal(t, result{stdout: "would remove" + odd + kept}, run(b, "sweep", "-n", prefix))
	assert.Equal(t, result{stdout: "would remove" + odd + kept}, run(b, "sweep", prefix, "-n"))

	var report releaseagent.Report
	require.NoError(t, json.Unmarshal([]byte(run(b, "sweep", "-min-age", "1h", "-json", prefix).stdout), &report))
	assert.Contains(t, report.Kept, releaseagent.Kept{Dir: prefix + "/\x1b[2J", Reason: releaseagent.TooYoung})
	assert.Equal(t, result{stdout: "removed" + odd + kept}, run(b, "sweep", prefix))
	assert.Equal(t, exitFailure, run(b, "sweep", t.TempDir()).status)
}

func TestSweepIgnoresRecoveryOnlyWhenTold(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.Hybrid)
	node := b.Node(cgroupacct.Config{KeepForRecovery: true})
	_, exits := b.Step(node, "1.0", 1)
	exits[0]()
	b.Tree.Crash()
	assert.NotContains(t, run(b, "sweep", testbed.Root).stdout, "removed")
	assert.Zero(t, run(b, "sweep", "-ignore-recovery", testbed.Root).status)
	assert.Empty(t, b.Cgroups())
}

func TestConfNamesThePrefix(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V1)
	dir, conf := b.Mkdir(b.Memory+"/site/uid_1"), filepath.Join(t.TempDir(), "cgroup.conf")
	assert.Contains(t, run(b, "-conf", conf, "/site/uid_1").stderr, "no such file")
	require.NoError(t, os.WriteFile(conf, []byte("\ufeff# ours\r\ncgroupprefix = \"/site\"\r\n"), 0o600))
	assert.Equal(t, exitFailure, run(b, "-conf", conf, "-prefix", "/other", "/site/uid_1").status)
	assert.Zero(t, run(b, "-conf", conf, "/site/uid_1"))
	assert.False(t, b.Exists(dir))
}

func TestWatchEndsWell(t *testing.T) {
	b := testbed.Fake(t, cgrouptest.V2)
	b.Mkdir(b.Memory + "/jobstep/uid_1")
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan result)
	go func() { done <- runOn(ctx, b, "release-agent", "watch", b.Memory) }()
	b.AwaitClean()
	cancel()
	r := <-done
	assert.Zero(t, r.status)
	assert.Contains(t, r.stderr, "dir=/sys/fs/cgroup/jobstep/uid_1")
}

func FuzzCommandLine(f *testing.F) {
	f.Add("sweep\x00-min-age\x001h\x00dir\x00-n")
	f.Add("--\x00/slurm")
	f.Fuzz(func(t *testing.T, args string) {
		if line, err := parseCommandLine(strings.Split(args, "\x00")); err == nil && line.verb != "install" && line.verb != "uninstall" {
			require.Len(t, line.operands, 1)
		}
	})
}
