package native_test

import (
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
)

// listenAs makes a socket whose peers see uid, which the kernel takes from the
// thread that calls listen.
func listenAs(t *testing.T, uid int, path string) *net.UnixListener {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	raw, err := listener.SyscallConn()
	require.NoError(t, err)
	failed := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		const unchanged = ^uintptr(0)
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(uid), unchanged)
		var err error = errno
		if errno == 0 {
			_ = raw.Control(func(fd uintptr) { err = unix.Listen(int(fd), 8) })
			_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, unchanged, 0, unchanged)
		}
		failed <- err
	}()
	require.NoError(t, <-failed)
	return listener
}

func TestLabWhichUnixServersAreTrusted(t *testing.T) {
	if os.Getenv("JOBSTEP_TEST_ATTACH") == "" {
		t.Skip("needs root and JOBSTEP_TEST_ATTACH=1")
	}
	const daemon, stranger = 54321, 54322
	for name, c := range map[string]struct {
		server, dirOwner int
		dirMode          os.FileMode
		linkOwner        int // 0 or more reaches the socket by a link in a shared directory
		trusted          bool
	}{
		"root in a shared directory":  {0, 0, 0o777 | os.ModeSticky, -1, true},
		"a user in their own":         {daemon, daemon, 0o755, -1, true},
		"a user in a shared one":      {daemon, 0, 0o777 | os.ModeSticky, -1, false},
		"a user in their group's":     {daemon, daemon, 0o775, -1, false},
		"a user in another's":         {daemon, stranger, 0o755, -1, false},
		"root's link to a user's own": {daemon, daemon, 0o755, 0, true},
		"a user's link to their own":  {daemon, daemon, 0o755, daemon, false},
		"root's link to a shared one": {daemon, 0, 0o777, 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			dir := socketDir(t)
			require.NoError(t, os.Chown(dir, c.dirOwner, 0))
			require.NoError(t, os.Chmod(dir, c.dirMode))
			path := dir + "/s"
			listener := listenAs(t, c.server, path)
			if c.linkOwner >= 0 {
				shared := socketDir(t)
				require.NoError(t, os.Chmod(shared, 0o777|os.ModeSticky))
				require.NoError(t, os.Symlink(path, shared+"/link"))
				path = shared + "/link"
				require.NoError(t, os.Lchown(path, c.linkOwner, 0))
			}
			received := make(chan int, 1)
			go func() {
				n := -1
				if conn, err := listener.Accept(); err == nil {
					n, _ = io.ReadFull(conn, make([]byte, 1))
					conn.Close()
				}
				received <- n
			}()
			_, err := dial(t, native.Config{}, attach.Config{}, &host{addr: "unix:" + path})
			if c.trusted {
				require.Equal(t, 1, <-received)
				return
			}
			require.ErrorIs(t, err, attach.ErrDenied)
			require.ErrorContains(t, err, "runs as uid 54321")
			require.Equal(t, 0, <-received)
		})
	}
}

func TestFailuresAreOnePlainLine(t *testing.T) {
	t.Parallel()
	dir := socketDir(t)
	_, err := dial(t, native.Config{}, attach.Config{}, &host{addr: "unix:" + dir + "/x"})
	require.EqualError(t, err, "cannot attach to step 42.0: there is no socket at "+dir+"/x")
	require.ErrorIs(t, err, attach.ErrUnreachable)
	require.ErrorIs(t, err, syscall.ENOENT)

	require.NoError(t, os.WriteFile(dir+"/stale", nil, 0o600))
	var hosts []*host
	for _, name := range []string{"stale", "stale/a", "b", "c", "d"} {
		hosts = append(hosts, &host{addr: "unix:" + dir + "/" + name})
	}
	_, err = dial(t, native.Config{}, attach.Config{}, hosts...)
	require.EqualError(t, err, "cannot attach to step 42.0: unix:"+dir+"/stale is unreachable (nothing listens there); "+
		"unix:"+dir+"/stale/a is unreachable (not a directory); there is no socket at "+dir+"/b; and 2 more")

	_, err = dial(t, native.Config{Lossless: true}, attach.Config{}, newHost(t, native.ServerConfig{}, native.StepConfig{}))
	require.ErrorIs(t, err, attach.ErrDenied)
	require.NotErrorIs(t, err, attach.ErrUnreachable)
	require.NotErrorIs(t, err, attach.ErrNoStep)
}
