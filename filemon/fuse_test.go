package filemon_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/filemon"
)

// inPrivateMounts runs the test again in a process with a mount namespace of
// its own, so that no other process can stumble on a mount that hangs.
func inPrivateMounts(t *testing.T, test func(dir string)) {
	const inside = "JOBSTEP_TEST_MOUNTS_INSIDE"
	if os.Getenv("JOBSTEP_TEST_MOUNTS") == "" {
		t.Skip("needs root and /dev/fuse; set JOBSTEP_TEST_MOUNTS=1")
	}
	if dir := os.Getenv(inside); dir != "" {
		test(dir)
		return
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.v", "-test.timeout=4m")
	cmd.Env = append(os.Environ(), inside+"="+t.TempDir())
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL} // Go also makes every mount private
	runtime.LockOSThread()                                                                                // the signal is sent when the parent's thread ends
	defer runtime.UnlockOSThread()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
}

// mountFUSE mounts a file system that answers only if someone serves fd.
// abort fails the calls that wait for it.
func mountFUSE(t *testing.T, point string, rootMode int) (fd int, abort func()) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	abort = sync.OnceFunc(func() { _ = unix.Close(fd) })
	t.Cleanup(abort)
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other", fd, rootMode)
	require.NoError(t, unix.Mount("filemon-test", point, "fuse", 0, options))
	return fd, abort
}

func threadCount(t *testing.T) int {
	tasks, err := os.ReadDir("/proc/self/task")
	require.NoError(t, err)
	return len(tasks)
}

func TestMountThatNeverAnswers(t *testing.T) {
	inPrivateMounts(t, func(dir string) {
		const watches = 2000
		hung := dir + "/hung mount"
		require.NoError(t, os.Mkdir(hung, 0o755))
		require.NoError(t, os.Symlink("hung mount", dir+"/dirlink"))
		require.NoError(t, os.Symlink(hung+"/f", dir+"/filelink"))
		require.NoError(t, os.MkdirAll(dir+"/swapped/sub", 0o755))
		require.NoError(t, os.WriteFile(dir+"/swapped/sub/f", nil, 0o644))

		// The watches come first, so the mount and one link appear under them.
		sensor := openSensor(t, filemon.Config{})
		alerts := make(chan filemon.Alert, 4*watches)
		paths := []string{hung + "/f", hung, dir + "/dirlink/f", dir + "/filelink", dir + "/swapped/sub/f", dir + "/../001/hung mount/f"}
		for i := range watches {
			require.NoError(t, sensor.Start(filemon.Request{
				Requester: "victim", ID: strconv.Itoa(i), Path: paths[i%len(paths)], Signs: filemon.Size,
				Interval: 500 * time.Millisecond, Misses: 1 << 20, Timeout: 5 * time.Second, Repeat: true,
				Handler: func(alert filemon.Alert) { alerts <- alert },
			}))
		}
		eventually(t, func() bool { return sensor.Stats().Checks >= watches })
		sensor.PauseAll("victim")
		eventually(t, func() bool { return sensor.Stats().Threads == 0 })
		threads := threadCount(t)
		_, abort := mountFUSE(t, hung, unix.S_IFDIR)
		require.NoError(t, os.RemoveAll(dir+"/swapped"))
		require.NoError(t, os.Symlink(hung, dir+"/swapped"))
		sensor.ResumeAll("victim")

		for range watches {
			alert := receive(t, alerts)
			require.Equal(t, filemon.NotAnswering, alert.Reason, alert)
			require.Equal(t, hung, alert.Mount, alert)
		}
		eventually(t, func() bool { return sensor.Stats().Threads == 8 })
		require.Less(t, threadCount(t), threads+32)

		// The links are on this mount, and must have cost it no thread.
		alert, err := sensor.Wait(t.Context(), filemon.Request{
			Path: dir, Signs: filemon.ModTime, Interval: 20 * time.Millisecond, Misses: 5, Timeout: patience,
		})
		require.NoError(t, err)
		require.Equal(t, filemon.Stalled, alert.Reason)

		require.Equal(t, watches, sensor.StopAll("victim"))
		require.NoError(t, sensor.Close())
		eventually(t, func() bool { return sensor.Stats().Threads == 8 })
		abort()
		eventually(t, func() bool { return sensor.Stats().Threads == 0 })
		require.Empty(t, alerts)
	})
}

func TestMountThatBlocksAStepWithoutAWatchedFile(t *testing.T) {
	inPrivateMounts(t, func(dir string) {
		_, abort := mountFUSE(t, dir, unix.S_IFDIR)
		defer abort()
		task := exec.Command("sh", "-c", `test -e "$0/file"; exec sleep 600`, dir)
		require.NoError(t, task.Start())
		defer func() { _, _ = task.Process.Kill(), task.Wait() }()

		var job nfsJob
		idle := filemon.Counter{Name: "idle", Read: func(context.Context) (uint64, error) { return 0, nil }}
		attendance, err := openSensor(t, filemon.Config{}).Attendant(filemon.Request{
			Counters: []filemon.Counter{idle}, Interval: 20 * time.Millisecond, Timeout: time.Second, Handler: job.record,
		}).Attend(t.Context(), jobstep.AttendedStep{
			Control: unstoppable{}, Pids: func(int) ([]int, error) { return []int{task.Process.Pid}, nil },
		})
		require.NoError(t, err)
		attendance.(jobstep.RunObserver).Running()
		eventually(t, func() bool { return job.lastReason() == filemon.NotAnswering })
		abort()
		eventually(t, func() bool { return job.lastReason() == filemon.Stalled })
	})
}

type unstoppable struct{ jobstep.StepControl }

func (unstoppable) Stop(jobstep.StepState, string) {}

func TestMountReplacedAfterItHung(t *testing.T) {
	inPrivateMounts(t, func(dir string) {
		require.NoError(t, os.WriteFile(dir+"/f", nil, 0o644))
		mountFUSE(t, dir, unix.S_IFDIR)
		sensor := openSensor(t, filemon.Config{ThreadsPerMount: 1})
		alerts := make(chan filemon.Alert, 10)
		for _, id := range []string{"in the call", "waiting"} {
			require.NoError(t, sensor.Start(filemon.Request{
				ID: id, Path: dir + "/f", Signs: filemon.Size, Interval: 50 * time.Millisecond, Misses: 1 << 20,
				Timeout: time.Second, Repeat: true, Handler: func(alert filemon.Alert) { alerts <- alert },
			}))
			require.Equal(t, filemon.NotAnswering, receive(t, alerts).Reason)
		}
		require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH))
		alert := receive(t, alerts)
		require.Equal(t, "waiting recovered", fmt.Sprint(alert.ID, " ", alert.Reason))
	})
}

// serveGrowingFile serves a root that is a file, larger each time the server is
// asked, whose attributes the kernel may cache for an hour.
func serveGrowingFile(fd int, size *atomic.Uint64) {
	request := make([]byte, 1<<20)
	for readRequest(fd, request) == nil {
		_, _ = unix.Write(fd, replyTo(request, size))
	}
}

func readRequest(fd int, request []byte) error {
	for {
		_, err := unix.Read(fd, request)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func replyTo(request []byte, size *atomic.Uint64) []byte {
	const opGetattr, opInit = 3, 26
	order, reply := binary.NativeEndian, make([]byte, 16+104)
	body := reply[16:]
	switch order.Uint32(request[4:]) {
	case opInit:
		order.PutUint32(body, 7)
		order.PutUint32(body[4:], 22)
		reply = reply[:16+24]
	case opGetattr:
		order.PutUint64(body, 3600)
		order.PutUint64(body[16:], 1)
		order.PutUint64(body[24:], size.Add(1))
		order.PutUint32(body[76:], unix.S_IFREG|0o644)
		order.PutUint32(body[80:], 1)
	default:
		errno := -int32(unix.ENOSYS)
		order.PutUint32(reply[4:], uint32(errno))
		reply = reply[:16]
	}
	order.PutUint32(reply, uint32(len(reply)))
	copy(reply[8:16], request[8:16])
	return reply
}

func TestMountWithAnAttributeCache(t *testing.T) {
	inPrivateMounts(t, func(dir string) {
		path := dir + "/f"
		require.NoError(t, os.WriteFile(path, nil, 0o644))
		fd, _ := mountFUSE(t, path, unix.S_IFREG)
		var size atomic.Uint64
		go serveGrowingFile(fd, &size)
		defer func() { require.NoError(t, unix.Unmount(path, unix.MNT_DETACH)) }()

		sensor := openSensor(t, filemon.Config{})
		for _, refresh := range []bool{false, true} {
			require.NoError(t, sensor.Start(filemon.Request{
				Path: path, Signs: filemon.Size, Interval: 10 * time.Millisecond, Misses: 3, Timeout: patience,
				Refresh: refresh, Handler: func(alert filemon.Alert) { t.Error(alert) },
			}))
			before := size.Load()
			eventually(t, func() bool { return size.Load() > before+20 })
			require.True(t, sensor.Stop("", ""))
		}
	})
}

func TestMountOptionsAndAccessTime(t *testing.T) {
	inPrivateMounts(t, func(dir string) {
		for _, flag := range []uintptr{unix.MS_NOATIME, unix.MS_STRICTATIME, unix.MS_RELATIME} {
			require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", flag, ""))
			alert, err := waitOnHost(t, filemon.Request{Path: dir, Signs: filemon.AccessTime, Interval: 20 * time.Millisecond})
			require.NoError(t, err)
			require.Equal(t, filemon.Stalled, alert.Reason)
			require.Equal(t, flag == unix.MS_STRICTATIME, alert.Warning == "", alert)
		}
	})
}
