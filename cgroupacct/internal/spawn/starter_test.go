package spawn

import (
	"io"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func newStarter(t *testing.T) *Starter {
	s, err := NewStarter(t.Context())
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}

// printedBy returns what a shell script writes to descriptor 2.
func printedBy(t *testing.T, s *Starter, script string) string {
	ours, theirs, err := os.Pipe()
	require.NoError(t, err)
	defer ours.Close()
	pid, err := s.Start(t.Context(), Keeper{Path: "/bin/sh", Args: []string{"sh", "-c", script}, Env: os.Environ(), Files: []*os.File{theirs}})
	require.NoError(t, err)
	require.NoError(t, theirs.Close())
	printed, err := io.ReadAll(ours)
	require.NoError(t, err)
	_, err = unix.Wait4(pid, nil, 0, nil)
	require.NoError(t, err)
	return string(printed)
}

func TestStarterHasNoFileOfTheProcess(t *testing.T) {
	open := func() {
		fd, err := unix.Open(t.TempDir()+"/unwritten", unix.O_CREAT|unix.O_WRONLY, 0o600)
		require.NoError(t, err)
		t.Cleanup(func() { _ = unix.Close(fd) })
	}
	open()
	s := newStarter(t)
	open()
	assert.Equal(t, "0\n1\n2\n3\n", printedBy(t, s, "ls /proc/self/fd >&2"), "the last is that of ls itself")

	t.Chdir("/proc")
	assert.Equal(t, "/proc\n", printedBy(t, s, "pwd -P >&2"))
}

func TestAKeeperDoesNotGetTheScoreOfATaskBeingForked(t *testing.T) {
	own, err := readOOMScore()
	require.NoError(t, err)
	if own == 1000 {
		t.Skip("no score is above the test's own")
	}
	s := newStarter(t)
	require.NoError(t, takeOOMScore(taskScore(own+1)))
	// However late the task's fork ends, the keeper must wait for it.
	time.AfterFunc(100*time.Millisecond, returnOOMScore)
	assert.Equal(t, strconv.Itoa(own)+"\n", printedBy(t, s, "cat "+oomScoreFile+" >&2"))
}
