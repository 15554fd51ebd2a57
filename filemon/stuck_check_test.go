package filemon_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/filemon"
)

// Once a FUSE server has read a request, the caller waits for the answer beyond
// the reach of SIGKILL, as it does for a dead Lustre OST.
func TestMountThatHoldsACheckLetsTheManagerEnd(t *testing.T) {
	const pathVariable, lockVariable = "JOBSTEP_TEST_STUCK_PATH", "JOBSTEP_TEST_STUCK_LOCK"
	if runtime.GOARCH != "amd64" {
		t.Skip("checks are made in a child only on x86-64")
	}
	if os.Getenv(pathVariable) != "" {
		runStuckManager(t, os.Getenv(pathVariable), os.Getenv(lockVariable))
		return
	}
	inPrivateMounts(t, func(dir string) {
		lock := dir + "/lock"
		for i, tt := range []struct {
			file string
			kill bool
		}{{"/f", false}, {"/f", true}, {"/dir/f", true}} {
			point := fmt.Sprint(dir, "/", i)
			require.NoError(t, os.Mkdir(point, 0o755))
			fd, abort := mountFUSE(t, point, unix.S_IFDIR)
			held := make(chan struct{})
			go holdFirstRequest(fd, held)

			manager := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
			manager.Env = append(os.Environ(), pathVariable+"="+point+tt.file, lockVariable+"="+lock)
			stdin, err := manager.StdinPipe()
			require.NoError(t, err)
			stdout, err := manager.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, manager.Start())
			line, _ := bufio.NewReader(stdout).ReadString('\n')
			require.Equal(t, string(filemon.NotAnswering)+"\n", line)
			<-held
			require.ErrorIs(t, tryLock(t, lock), unix.EWOULDBLOCK)

			if tt.kill {
				require.NoError(t, manager.Process.Kill())
			}
			require.NoError(t, stdin.Close())
			reaped := make(chan struct{})
			go func() {
				_, _ = io.Copy(io.Discard, stdout)
				_ = manager.Wait()
				close(reaped)
			}()
			select {
			case <-reaped:
			case <-time.After(patience):
				require.FailNow(t, "the manager did not end")
			}
			require.NoError(t, tryLock(t, lock))
			abort()
		}
	})
}

func runStuckManager(t *testing.T, path, lock string) {
	file, err := os.Create(lock)
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, unix.Flock(int(file.Fd()), unix.LOCK_EX))
	alert, err := waitOnHost(t, filemon.Request{
		Path: path, Signs: filemon.Size, Interval: time.Second, Timeout: 200 * time.Millisecond,
	})
	require.NoError(t, err)
	fmt.Println(alert.Reason)
	_, _ = io.Copy(io.Discard, os.Stdin)
	unix.Exit(0) // with the lock held and the check stuck
}

func tryLock(t *testing.T, path string) error {
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
}

// holdFirstRequest answers the kernel's greeting, then takes one request and
// never answers it.
func holdFirstRequest(fd int, held chan<- struct{}) {
	defer close(held)
	request := make([]byte, 1<<20)
	if readRequest(fd, request) == nil {
		_, _ = unix.Write(fd, replyTo(request, nil))
		_ = readRequest(fd, request)
	}
}
