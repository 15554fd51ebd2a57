package childcall

import (
	"os"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func needChildren(tb testing.TB) {
	if runtime.GOARCH != "amd64" {
		tb.Skip("needs x86-64")
	}
}

func TestChildHasOnlyTheDescriptorThatIsKept(t *testing.T) {
	needChildren(t)
	checkDescriptors(t)
}

// The filter makes this thread's kernel look as if it were older than Linux 5.9.
func TestDescriptorsAreClosedWithoutCloseRange(t *testing.T) {
	needChildren(t)
	runtime.LockOSThread() // for good, so that the filter ends with the test
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_CLOSE_RANGE, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	require.NoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	require.Zero(t, errno)
	require.False(t, hasCloseRange())
	checkDescriptors(t)
}

func checkDescriptors(t *testing.T) {
	var fds [3]int
	for i := range fds {
		file, err := os.Open(os.DevNull)
		require.NoError(t, err)
		defer file.Close()
		fds[i] = int(file.Fd())
	}
	for _, keep := range []int{-1, fds[1]} {
		for _, fd := range fds {
			_, errno, made := Syscall(keep, unix.SYS_FCNTL, uintptr(fd), unix.F_GETFD, 0, 0, 0)
			require.True(t, made)
			require.Equal(t, fd != keep, errno == unix.EBADF)
			_, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
			require.NoError(t, err, "the caller keeps all of its own")
		}
	}
}

func TestChildrenAreReapedAndUnharmedByTheRuntime(t *testing.T) {
	needChildren(t)
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for i := range 100 {
				var name unix.Utsname
				_, errno, _ := Syscall(-1, unix.SYS_UNAME, uintptr(unsafe.Pointer(&name)), 0, 0, 0, 0)
				assert.Zero(t, errno)
				assert.Equal(t, "Linux", unix.ByteSliceToString(name.Sysname[:]))
				if i%10 == 0 {
					runtime.GC()
				}
			}
		})
	}
	callers.Wait()
	pid, _, _ := Syscall(-1, unix.SYS_GETPID, 0, 0, 0, 0, 0)
	require.NotEqual(t, os.Getpid(), pid)
	_, err := unix.Wait4(-1, nil, unix.WALL|unix.WNOHANG, nil)
	require.ErrorIs(t, err, unix.ECHILD)
}

func BenchmarkSyscall(b *testing.B) {
	needChildren(b)
	before := cpuNanoseconds(b)
	for b.Loop() {
		Syscall(-1, unix.SYS_GETPID, 0, 0, 0, 0, 0)
	}
	b.ReportMetric(float64(cpuNanoseconds(b)-before)/float64(b.N), "cpu-ns/op")
}

func cpuNanoseconds(b *testing.B) (sum int64) {
	for _, who := range []int{unix.RUSAGE_SELF, unix.RUSAGE_CHILDREN} {
		var usage unix.Rusage
		require.NoError(b, unix.Getrusage(who, &usage))
		sum += usage.Utime.Nano() + usage.Stime.Nano()
	}
	return sum
}
