package supervisor_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These test that one job, or one file server, cannot hurt the rest of the node.

func TestKernelJobsDieBeforeKeepers(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	w.run(w.script("cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj"))
	assert.Equal(t, "-999\n0\n", w.file("0.out"))
}

func TestKernelJobCannotTakeEveryPid(t *testing.T) {
	w := kernelWorld(t)
	const pidMax = "/proc/sys/kernel/pid_max"
	earlier := readFile(t, pidMax)
	require.NoError(t, errors.Join(os.WriteFile(pidMax, []byte("400"), 0), os.Chmod(filepath.Dir(w.dir), 0o755), os.Chmod(w.dir, 0o777)))
	defer func() { assert.NoError(t, os.WriteFile(pidMax, []byte(earlier), 0)) }()
	w.open()
	spec := w.script("while :; do sleep 600 & done")
	spec.User = &jobstep.User{UID: otherUser, GID: otherUser}
	assert.Equal(t, 49, w.run(spec).LeftoversKilled, "with the shell, that is half of the pids from 300 on")

	relayed := spec
	relayed.Command, relayed.Tasks, relayed.Terminal = []string{"grep", "processes", "/proc/self/limits"}, 10, true
	w.run(relayed)
	assert.Contains(t, w.file("0.out"), " 40 ", "20 writers could come on top")

	spec.Command, spec.Rlimits = []string{"grep", "processes", "/proc/self/limits"}, []supervisor.Rlimit{{Name: "nproc", Soft: 900, Hard: 900}}
	w.run(spec)
	assert.Contains(t, w.file("0.out"), " 900 ")
}

func TestWaitingTasksHoldNoCopyOfThePlan(t *testing.T) {
	w := newWorld(t, onProc, withState)
	require.NoError(t, syscall.Mkfifo(w.dir+"/fifo", 0o600))
	spec := w.script("true")
	spec.Tasks, spec.Input = 200, "fifo"
	for i := range 10 {
		spec.Env = append(spec.Env, fmt.Sprintf("V%d=%0100000d", i, 0))
	}
	// Only the last task's directory has no FIFO, so it starts once the others wait.
	last := t.TempDir()
	require.NoError(t, os.WriteFile(last+"/fifo", nil, 0o600))
	spec.Each = func(task int) supervisor.Task {
		if task < spec.Tasks-1 {
			return supervisor.Task{}
		}
		return supervisor.Task{Dir: last, Command: []string{"sh", "-c", "grep RssAnon /proc/$PPID/status; exit 1"}}
	}
	spec.KillOnBadExit = true
	_, _ = w.open().Run(t.Context(), spec) // most tasks never start
	var kib int
	_, err := fmt.Sscanf(readFile(t, last+"/199.out"), "RssAnon: %d", &kib)
	require.NoError(t, err)
	assert.Less(t, kib, 100<<10)

	spec.Command, spec.Each, spec.Time = []string{strings.Repeat("/", 100_000)}, nil, time.Second
	_, err = w.sup.Run(t.Context(), spec)
	require.ErrorIs(t, err, syscall.ENAMETOOLONG, "each would hold that name too")
}

// The manager has a file with unwritten data on a server that does not answer, as
// its profile or a job's Stdout can be.
func TestHostWithADeadFileServer(t *testing.T) {
	if os.Getenv("KERNEL_LAB_NFS") == "" {
		t.Skip("needs kernel-test --nfs")
	}
	w, jobSpec := scratchWorld(t)
	hung, err := os.Create("/mnt/v3/hung")
	require.NoError(t, err)
	defer hung.Close()
	w.open()
	require.NoError(t, exec.Command("ip", "link", "set", "lo", "down").Run())
	// A child of this process would wait for the server, so the job's keeper brings that back.
	revive := w.script(untilGo + "ip link set lo up")
	revive.ID, revive.Output = jobstep.MustStepID("1.0"), ""
	_, err = hung.WriteString("unwritten")
	require.NoError(t, err)
	reviver := w.start(revive)

	victim := w.script("echo more")
	victim.ID, victim.Output, victim.Stdout = jobstep.MustStepID("2.0"), "", hung
	stuck := make(chan error)
	go func() {
		_, err := w.sup.Run(context.WithoutCancel(t.Context()), victim)
		stuck <- err
	}()
	job := w.startJob(jobSpec)
	for i := range 3 {
		assert.Equal(t, "ran\n", w.printedIn(job, fmt.Sprint(i), "echo ran"))
	}
	job.Cancel(syscall.SIGKILL, "enough")
	_, err = job.Wait(t.Context())
	require.NoError(t, err)

	w.proceed()
	w.wait(reviver)
	require.NoError(t, <-stuck)
	require.NoError(t, hung.Sync())
	assert.Equal(t, "unwrittenmore\n", readFile(t, "/export/hung"))
}
