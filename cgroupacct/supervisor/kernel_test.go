package supervisor_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/internal/testkit/workload"
	"github.com/jobstep/jobstep/releaseagent"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func needKernelLab(t *testing.T) {
	if !inKernelLab() {
		t.Skip("needs internal/lab/kernel-test")
	}
}

func kernelWorld(t *testing.T) *world {
	needKernelLab(t)
	return newWorld(t, onKernel, withState)
}

func hog() []string { return workload.Command("touch=128", "sleep").Args }

func (w *world) sweep(dirs []string) {
	var cfg releaseagent.Config
	if w.fake != nil {
		cfg.FS = w.fake.FS()
	}
	agent, err := releaseagent.Open(cfg)
	require.NoError(w, err)
	for _, dir := range dirs {
		_, err := agent.Sweep(w.Context(), dir, releaseagent.SweepConfig{})
		require.NoError(w, err)
	}
}

// TestKernelSuites is why the fake can be trusted.
func TestKernelSuites(t *testing.T) {
	needKernelLab(t)
	runEach(t, runSuite, onKernel, inProcess)
	runEach(t, runSuite, onKernel, withState)
	runEach(t, recoverSuite, onKernel, withState)
	runEach(t, startSuite, onKernel, withState)
	runEach(t, endSuite, onKernel, withState)
	runEach(t, damageSuite, onKernel, withState)
	runEach(t, cgroupSuite, onKernel, withState)
}

func TestKernelManagerKilledAtRandom(t *testing.T) { killManagerAtRandom(kernelWorld(t), 200) }

func TestKernelKeeperKilledAtRandom(t *testing.T) { killKeeperAtRandom(kernelWorld(t), 50) }

func TestKernelOneUserForEverything(t *testing.T) {
	w := kernelWorld(t)
	seen := new(witness)
	w.cfg.With = []jobstep.Attendant{seen}
	w.open()
	require.NoError(t, errors.Join(os.Chmod(filepath.Dir(w.dir), 0o755), os.Chown(w.dir, 1000, 1000)))
	spec := w.script(`id -u; id -g; id -G; echo reopened >/dev/fd/1; kill -0 $PPID 2>/dev/null || echo keeper safe; ` + untilGo)
	spec.User = &jobstep.User{UID: 1000, GID: 1001, Groups: []uint32{1002}}
	step := w.start(spec)
	w.awaitFile("0.out", "safe")
	assert.Equal(t, "1000\n1001\n1001 1002\nreopened\nkeeper safe\n", w.file("0.out"))
	assert.Equal(t, *spec.User, seen.step.User)
	for _, path := range []string{w.dir + "/0.out", seen.step.CgroupDir + "/task_0"} {
		var stat syscall.Stat_t
		require.NoError(t, syscall.Stat(path, &stat))
		assert.EqualValues(t, 1000, stat.Uid, path)
	}
	w.proceed()
	assert.EqualValues(t, 1000, w.wait(step).UID)

	secret := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, errors.Join(os.WriteFile(secret, []byte("root's"), 0o660), os.Symlink(secret, w.dir+"/link")))
	spec.Output = "link"
	_, err := w.sup.Start(t.Context(), spec)
	require.ErrorIs(t, err, fs.ErrPermission)
	assert.Equal(t, "root's", w.file("link"))
}

func TestKernelKeeperIsOutsideTheLimits(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	spec := w.script(`cat /proc/$PPID/cgroup; [ $JOBSTEP_TASK = 0 ] || exec sleep 600; exec "$@"`)
	spec.Command = append(append(spec.Command, "sh"), hog()...)
	spec.Tasks, spec.Limits, spec.OOMKillsStep = 2, cgroupacct.Limits{Memory: 32 * mib}, true
	record := w.run(spec)
	assert.Equal(t, jobstep.StepOutOfMemory, record.State)
	assert.Equal(t, []int{137, 137}, statuses(record))
	assert.Contains(t, w.file("0.out"), "/jobstep/")
	assert.NotContains(t, w.file("0.out"), "job_7")
}

func TestKernelOOMKillsTheStepWithoutAManager(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	spec := w.script(`[ $JOBSTEP_TASK = 0 ] || exec sleep 600; ` + untilGo + `exec "$@"`)
	spec.Command = append(append(spec.Command, "sh"), hog()...)
	spec.Tasks, spec.Limits, spec.OOMKillsStep = 2, cgroupacct.Limits{Memory: 32 * mib}, true
	sleeper := w.start(spec).Status().Tasks[1].PID
	w.crash()
	w.proceed()
	w.eventually("the other task should be killed", func() bool { return !isRunning(sleeper) })
	assert.Equal(t, jobstep.StepOutOfMemory, w.wait(w.takeOver()).State)
}

// A reboot is played by killing everything, removing the cgroups and changing the
// id of the boot.
func TestKernelReboot(t *testing.T) {
	w := kernelWorld(t)
	w.cfg.SaveInterval = 50 * time.Millisecond
	w.open()
	spec := w.script("")
	spec.Command = workload.Command("touch=32", "print=ready", "sleep").Args
	step := w.start(spec)
	w.awaitFile("0.out", "ready")
	cgroup, _ := w.node.Step(step.ID())
	require.NoError(t, cgroup.Sample(0, new(jobstep.Usage)))
	require.NoError(t, w.sup.Close())
	closed := time.Now()
	require.NoError(t, errors.Join(syscall.Kill(w.keepers()[0], syscall.SIGKILL), cgroup.Remove(t.Context()), w.node.Close()))
	const bootID = "/proc/sys/kernel/random/boot_id"
	require.NoError(t, os.WriteFile(w.dir+"/boot", []byte(strings.Repeat("0", 36)), 0o644))
	require.NoError(t, syscall.Mount(w.dir+"/boot", bootID, "", syscall.MS_BIND, ""))
	defer func() { assert.NoError(t, syscall.Unmount(bootID, 0)) }()

	record := w.wait(w.takeOver())
	assert.Equal(t, "lost: the node restarted", string(record.State)+": "+record.Cause)
	assert.Greater(t, value(t, record.Tasks[0].Usage, cgroupacct.MemoryPeak), uint64(32*mib))
	assert.Contains(t, record.Incomplete, "accounting")
	assert.True(t, record.End.Before(closed))
}

func TestKernelSignalsDuringALaunchSpareTheKeeper(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	signalling, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		for ; signalling.Err() == nil; time.Sleep(5 * time.Millisecond) {
			if step, found := w.sup.Step(stepID); found {
				_ = step.Signal(signalling, jobstep.WholeStep, syscall.SIGTERM)
			}
		}
	}()
	spec := w.script("exec sleep 600")
	spec.Tasks = 10
	assert.Equal(t, slices.Repeat([]int{143}, 10), statuses(w.run(spec)))
}

func TestKernelStepUnderAnotherPrefixIsRefused(t *testing.T) {
	w := kernelWorld(t)
	w.open()
	w.start(w.script("echo $$; " + untilGo))
	pid := w.pidIn("0.out")
	w.crash()
	w.proceed()
	w.eventually("the task's end", func() bool { return !isRunning(pid) })

	cfg := w.cfg
	elsewhere, err := cgroupacct.Open(cgroupacct.Config{Prefix: "/elsewhere"})
	require.NoError(t, err)
	cfg.Node = elsewhere
	other, err := supervisor.Open(t.Context(), cfg)
	require.NoError(t, err)
	steps, err := other.Recover(t.Context())
	assert.Empty(t, steps)
	assert.ErrorContains(t, err, "its cgroups are at /sys/fs/cgroup/")
	require.NoError(t, errors.Join(other.Close(), elsewhere.Close()))

	record := w.wait(w.takeOver())
	assert.Empty(t, record.Incomplete)
	assert.NotZero(t, value(t, record.Usage, cgroupacct.MemoryPeak))
}

// A new login on cgroup v1 is elsewhere in the memory hierarchy, and in the same place in others.
func TestKernelStepThatIsFoundInPartIsRefused(t *testing.T) {
	w := kernelWorld(t)
	const memory = "/sys/fs/cgroup/memory"
	w.open()
	w.start(w.script(untilGo))
	w.crash()
	if _, err := os.Stat(memory + "/tasks"); err == nil {
		moveTo := func(dir string) { require.NoError(t, os.WriteFile(dir+"/cgroup.procs", []byte("0"), 0)) }
		require.NoError(t, os.Mkdir(memory+"/login", 0o755))
		moveTo(memory + "/login")
		_, err := w.open().Recover(t.Context())
		assert.ErrorContains(t, err, "its cgroups are at")
		w.crash()
		moveTo(memory)
		require.NoError(t, os.Remove(memory+"/login"))
	}
	w.proceed()
	record := w.wait(w.takeOver())
	assert.Empty(t, record.Incomplete)
	assert.NotZero(t, value(t, record.Usage, cgroupacct.MemoryPeak))
}

func TestKernelDiskThatCannotBeWritten(t *testing.T) {
	for name, isFull := range map[string]bool{"read-only": false, "full": true} {
		t.Run(name, func(t *testing.T) {
			disk := t.TempDir()
			needKernelLab(t)
			require.NoError(t, syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=256k,mode=700"))
			t.Cleanup(func() { assert.NoError(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
			w := kernelWorld(t)
			w.cfg.StateDir = disk + "/state"
			w.open()
			step := w.start(w.script(untilGo))
			if isFull {
				w.eventually("a save", func() bool { return strings.Contains(w.state(), `"task_states"`) })
				require.ErrorIs(t, os.WriteFile(disk+"/filler", make([]byte, mib), 0o600), syscall.ENOSPC)
				w.proceed()
				assert.Equal(t, jobstep.StepCompleted, w.wait(step).State)
				assert.Len(t, w.stored(), 1)
				return
			}
			w.eventually("the remount, which a save can hold up", func() bool { return syscall.Mount("", disk, "", syscall.MS_REMOUNT|syscall.MS_RDONLY, "") == nil })
			w.proceed()
			first, err := step.Wait(t.Context())
			require.ErrorIs(t, err, syscall.EROFS)
			assert.Empty(t, w.stored(), "after a restart of the node it would be replaced")
			w.crash()
			require.NoError(t, syscall.Mount("", disk, "", syscall.MS_REMOUNT, ""))
			w.wait(w.takeOver())
			assert.Equal(t, jobstep.StepCompleted, first.State)
			assert.JSONEq(t, asJSON(t, []supervisor.Record{first}), asJSON(t, w.stored()))
		})
	}
}
