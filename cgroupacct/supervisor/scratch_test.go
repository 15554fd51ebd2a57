package supervisor_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// scratchWorld has its directory where a job with a private /tmp sees it.
func scratchWorld(t *testing.T) (*world, supervisor.JobSpec) {
	w, spec := kernelWorld(t), jobSpec("")
	w.dir, spec.PrivateTmp = "/"+t.Name(), true
	require.NoError(t, errors.Join(os.Mkdir(w.dir, 0o755), os.Chown(w.dir, 1000, 1000)))
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(w.dir)) })
	return w, spec
}

func (w *world) printedIn(job *supervisor.Job, name, script string) string {
	w.Helper()
	w.wait(w.startIn(job, name, script))
	return w.file(name + ".out")
}

func readFile(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func sharedMemory(t *testing.T) uint64 {
	var node unix.Sysinfo_t
	require.NoError(t, unix.Sysinfo(&node))
	return uint64(node.Sharedram) * uint64(node.Unit) //nolint:unconvert // it has 32 bits on some hosts
}

func TestKernelScratch(t *testing.T) {
	w, spec := scratchWorld(t)
	spec.User = &jobstep.User{UID: 1000, GID: 1000}
	// The keeper's program is hidden from the job too.
	w.cfg.Keeper = filepath.Join(t.TempDir(), "keeper")
	require.NoError(t, os.WriteFile(w.cfg.Keeper, []byte(readFile(t, "/proc/self/exe")), 0o700))
	require.NoError(t, os.WriteFile("/proc/sys/kernel/msgmax", []byte("9000"), 0))
	segment, err := unix.SysvShmGet(unix.IPC_PRIVATE, 4096, 0o666)
	require.NoError(t, err)
	defer unix.SysvShmCtl(segment, unix.IPC_RMID, nil) //nolint:errcheck // the guest ends
	hostMounts, before := readFile(t, "/proc/self/mountinfo"), sharedMemory(t)

	w.open()
	job := w.startJob(spec)
	ipc := w.printedIn(job, "0", `ls -A /tmp; ls -A /dev/shm; tail -n +2 /proc/sysvipc/shm
		dd if=/dev/zero of=/dev/shm/big bs=1M count=50 2>/dev/null
		mkdir /tmp/litter; echo kept >/tmp/litter/file; ln -s $PWD /tmp/link; readlink /proc/self/ns/ipc`)
	require.Regexp(t, `^ipc:\S+\n$`, ipc, "it should see nothing of the host's")
	assert.NoFileExists(t, "/dev/shm/big")
	assert.NoDirExists(t, "/tmp/litter")
	assert.Equal(t, hostMounts, readFile(t, "/proc/self/mountinfo"))
	assert.Greater(t, sharedMemory(t), before+40*mib)
	w.crash()

	job = w.takeOverJob()
	assert.Equal(t, "kept\n9000\n"+ipc, w.printedIn(job, "1", "cat /tmp/litter/file /proc/sys/kernel/msgmax; readlink /proc/self/ns/ipc"))

	spec.ID = "8"
	other, look := w.startJob(spec), w.scriptNamed("2", "ls -A /tmp; readlink /proc/self/ns/ipc")
	look.ID = jobstep.MustStepID("8.2")
	w.run(look)
	assert.Regexp(t, `^ipc:\S+\n$`, w.file("2.out"))
	assert.NotEqual(t, ipc, w.file("2.out"))

	for _, job := range []*supervisor.Job{other, job} {
		require.NoError(t, job.End(t.Context()))
		record, err := job.Wait(t.Context())
		require.NoError(t, err)
		assert.Equal(t, job.ID() == "7", value(t, record.Usage, cgroupacct.MemoryPeak) > 50*mib)
	}
	w.eventually("the memory should be free", func() bool { return sharedMemory(t) < before+10*mib })
	assert.FileExists(t, w.dir+"/0.out", "the link should not be followed")
}

// An automounter's work reaches a job as any later mount does.
func TestKernelScratchFollowsTheHost(t *testing.T) {
	w, spec := scratchWorld(t)
	home := w.dir + "/home"
	require.NoError(t, errors.Join(unix.Mount("", w.dir, "tmpfs", 0, ""), unix.Mount("", w.dir, "", unix.MS_SHARED, ""), os.Mkdir(home, 0o755)))
	defer unix.Unmount(w.dir, unix.MNT_DETACH) //nolint:errcheck // removing the directory would fail
	w.open()
	job := w.startJob(spec)
	require.NoError(t, errors.Join(unix.Mount("", home, "tmpfs", 0, ""), os.WriteFile(home+"/file", []byte("home\n"), 0o644)))
	assert.Equal(t, "home\n", w.printedIn(job, "0", "cat home/file; mkdir /tmp/in; mount -o bind home /tmp/in"))

	for _, dir := range []string{home, t.TempDir()} { // of which the job has no path to the second
		t.Chdir(dir)
		here := w.scriptNamed("1", "echo here")
		here.Dir = "."
		w.run(here)
		assert.Equal(t, "here\n", readFile(t, dir+"/1.out"))
	}
	require.NoError(t, job.End(t.Context()))
	w.waitForJob(job)
	assert.FileExists(t, home+"/file", "a mount in the job's /tmp should not be emptied")
}

func TestKernelScratchIsRefused(t *testing.T) {
	w, spec := scratchWorld(t)
	prolog := new(witness)
	spec.With = []jobstep.Attendant{prolog}
	require.NoError(t, os.Rename("/dev/shm", "/dev/moved"))
	defer func() { require.NoError(t, os.Rename("/dev/moved", "/dev/shm")) }()
	_, err := w.open().StartJob(t.Context(), spec)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "mount a tmpfs on /dev/shm")
	assert.Empty(t, prolog.history())
}
