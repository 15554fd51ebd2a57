package spawn

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// withoutStreams runs work as in a daemon that has closed its standard streams.
func withoutStreams(t *testing.T, work func()) {
	var saved [3]int
	for fd := range saved {
		var err error
		saved[fd], err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 10)
		require.NoError(t, err)
	}
	for fd := range saved {
		_ = unix.Close(fd)
	}
	defer func() {
		for fd, kept := range saved {
			assert.NoError(t, unix.Dup3(kept, fd, 0))
			assert.NoError(t, unix.Close(kept))
		}
	}()
	work()
}

func TestForkerInAProcessWithoutStandardStreams(t *testing.T) {
	out, err := os.Create(t.TempDir() + "/out")
	require.NoError(t, err)
	defer out.Close()
	run := func(args ...string) (err error) {
		withoutStreams(t, func() {
			var forker *Forker
			if forker, err = NewForker(nil, 0); err != nil {
				return
			}
			defer forker.Close()
			var child Child
			if child, err = forker.Start(Program{Path: args[0], Args: args, Streams: [3]*os.File{nil, out, out}}); err == nil {
				err = child.AwaitExec()
				_, _ = unix.Wait4(child.Pid, nil, 0, nil)
			}
		})
		return err
	}

	require.NoError(t, run("/bin/sh", "-c", "read line; echo out; echo error >&2"))
	assert.ErrorAs(t, run("/missing"), new(*exec.Error))
	written, err := os.ReadFile(out.Name())
	require.NoError(t, err)
	assert.Equal(t, "out\nerror\n", string(written))
}
