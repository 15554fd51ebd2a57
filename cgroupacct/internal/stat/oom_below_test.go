package stat

import (
	"fmt"
	"os"
	"testing"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// countedHost has a node's count of OOM kills that the test sets, and counts walks.
type countedHost struct {
	cgroupfs.Host
	nodeKills, walks int
}

func (h *countedHost) ReadFile(string) ([]byte, error) {
	return fmt.Appendf(nil, "pgfault 9\noom_kill %d\nnuma_hit 9\n", h.nodeKills), nil
}

func (h *countedHost) OpenCursor(dir string) (cgroupfs.Cursor, error) {
	h.walks++
	return h.Host.OpenCursor(dir)
}

func TestALargeTreeIsWalkedOnlyAfterAnOOMKill(t *testing.T) {
	top := cgroupfs.Cgroup{Hierarchy: new(cgroupfs.Hierarchy), Dir: t.TempDir()}
	for n := range largeTree {
		require.NoError(t, os.Mkdir(fmt.Sprint(top.Dir, "/", n), 0o755))
	}
	sys := new(countedHost)
	var below oomKillsBelow
	kills := func() uint64 {
		sum, err := below.read(sys, top)
		require.NoError(t, err)
		return sum
	}
	for range 10 {
		require.Zero(t, kills())
	}
	assert.Equal(t, 3, sys.walks)

	sys.nodeKills++
	require.Zero(t, kills(), "the cgroup's count comes a moment later")
	require.NoError(t, os.WriteFile(top.File("7/memory.oom_control"), []byte("oom_kill 1\n"), 0o600))
	for range 10 {
		require.EqualValues(t, 1, kills())
	}
	assert.Equal(t, 5, sys.walks)
}
