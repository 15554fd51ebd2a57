package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const mib = 1 << 20

func ourCgroups(t *testing.T) (dirs []string) {
	require.NoError(t, filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && strings.Contains(path, "jobstep") {
			dirs = append(dirs, path)
		}
		return err
	}))
	return dirs
}

func inKernelLab(t *testing.T) {
	if os.Getenv("KERNEL_LAB") == "" {
		t.Skip("needs internal/lab/kernel-test")
	}
	t.Cleanup(func() { assert.Empty(t, ourCgroups(t)) })
}

func TestKernelMainJob(t *testing.T) {
	inKernelLab(t)
	p := steprun(t, append([]string{"-n", "4", "--", "sh", "-c", `[ $JOBSTEP_TASK != 2 ] || exec "$@"`, "sh"}, doing("touch=64")[1:]...)...)
	p.exits(0)
	report := p.report()
	assert.Equal(t, "jobacct_gather/cgroup", report.Accounting)
	assert.InDelta(t, 72*mib, value(t, report.Tasks[2].Usage, cgroupacct.MemoryPeak), 8*mib)
	assert.Less(t, value(t, report.Tasks[3].Usage, cgroupacct.MemoryPeak), uint64(8*mib))
}

func TestKernelMemoryLimit(t *testing.T) {
	inKernelLab(t)
	p := steprun(t, append([]string{"-mem", "32M"}, doing("touch=128", "sleep")...)...)
	p.exits(137)
	assert.NotZero(t, value(t, p.report().Tasks[0].Usage, cgroupacct.OOMKills))
	assert.Contains(t, p.stderr.String(), "ran out of memory")
}

func TestKernelSignal(t *testing.T) {
	inKernelLab(t)
	checkSignal(t, syscall.SIGINT)
}

func TestKernelClosedOutput(t *testing.T) {
	inKernelLab(t)
	output, input, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, output.Close())
	defer input.Close()
	p := prepare(t, "--", "yes")
	p.Stdout, p.Stderr = input, input
	require.EqualError(t, p.Run(), "exit status 141")
}

func TestKernelSweepsAfterAKilledRun(t *testing.T) {
	inKernelLab(t)
	killed := steprun(t, "--", "sh", "-c", "echo ready; kill -KILL "+steprunsPid)
	killed.exits(-1)
	steprun(t, "true").exits(0)
	assert.NotEmpty(t, ourCgroups(t), "a fresh one is left for whoever wants its usage")

	later := unix.NsecToTimeval(time.Now().Add(2 * time.Hour).UnixNano())
	require.NoError(t, unix.Settimeofday(&later))
	steprun(t, "true").exits(0)
}

func TestKernelResume(t *testing.T) {
	inKernelLab(t)
	checkResume(t, "-job-mem", "256M", "-user", "1000")
}

func TestKernelResumeKeepsTheSitesJobLimit(t *testing.T) {
	inKernelLab(t)
	state := t.TempDir()
	// The task waits for the second steprun, which has opened the job by the time that it makes its profile.
	profile := t.TempDir() + "/profile"
	first := steprun(t, append([]string{"-state", state, "-job-mem", "320M", "-set", "ConstrainRAMSpace=yes", "-set", "AllowedRAMSpace=10",
		"--", "sh", "-c", `echo ready; until [ -e "$0" ]; do sleep 0.2; done; exec "$@"`, profile}, doing("touch=64")[1:]...)...)
	first.awaitLine("ready")
	first.kill()
	steprun(t, "-state", state, "-resume", "-profile", profile).exits(137)
}

func TestKernelPidsPeakLeavesOutARefusedFork(t *testing.T) {
	inKernelLab(t)
	p := steprun(t, "-pids", "3", "--", "sh", "-c", "sleep 600 & sleep 600 & sleep 600 & wait")
	p.exits(2)
	peak, _ := p.report().Tasks[0].Usage.Get(cgroupacct.PidsPeak) // absent before Linux 6.1
	assert.LessOrEqual(t, peak, uint64(3))
}

func TestKernelLimitFlags(t *testing.T) {
	inKernelLab(t)
	p := steprun(t, "-user", "1000:1001", "-cpus", "1-2", "-cpu-quota", "0.5", "-pids", "9", "-mem", "64M", "-swap", "1M", "-deny-device", "/dev/zero",
		"--", "sh", "-c", "id -u; id -g; grep Cpus_allowed_list /proc/self/status; head -c1 /dev/zero 2>&1")
	assert.Regexp(t, `^1000\n1001\nCpus_allowed_list:\t1-2\n.*not permitted`, p.exits(1))
	want := cgroupacct.Limits{Memory: 64 * mib, Swap: mib, CPUs: []int{1, 2}, CPUQuota: 0.5, Pids: 9, DenyDevices: []string{"/dev/zero"}}
	assert.Equal(t, want, p.report().Limits)

	p = steprun(t, append([]string{"-n", "2", "-job-mem", "32M", "-oom-kills-step", "--", "sh", "-c", `[ $JOBSTEP_TASK = 1 ] || exec sleep 600; exec "$@"`, "sh"},
		doing("touch=128", "sleep")[1:]...)...)
	p.exits(137)
	assert.Equal(t, jobstep.StepOutOfMemory, p.report().State)
	assert.Equal(t, 137, p.report().Tasks[0].Status)
}

func TestKernelSitesLimitsHoldUnderAnyGatherer(t *testing.T) {
	inKernelLab(t)
	site := []string{"-set", "JobAcctGatherType=none", "-set", "ConstrainRAMSpace=yes", "-alloc-mem", "256M"}
	checkResume(t, site...)
	steprun(t, append(site, "-check")...).exits(0)
	for _, refused := range [][]string{{"-cpus", "999"}, {"-set", "JobAcctGatherType=cgruop"}, {"-set", "JobAcctGatherType=linux", "-mem", "1G"}} {
		steprun(t, append(refused, "-check")...).exits(1)
	}
}
