package cgroupfs

import (
	"encoding/binary"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const lockTable = `1: POSIX  ADVISORY  WRITE 5 00:1b:1 0 EOF
2: FLOCK  ADVISORY  READ 70 00:1b:1 0 EOF
2: -> FLOCK  ADVISORY  WRITE 6 00:1b:1 0 EOF
3: FLOCK  ADVISORY  WRITE 8 00:1b:12 0 EOF
lock:	1: FLOCK  ADVISORY  READ 7 00:1b:1 0 EOF
`

func TestFlockTakersLeavesOutWaitersAndOtherLocks(t *testing.T) {
	assert.Equal(t, []int{7, 70}, flockTakers(lockTable, "00:1b:1"))
}

func TestOurOwnIdsAreRead(t *testing.T) {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	uid, ok := realUID(string(status))
	require.True(t, ok)
	assert.EqualValues(t, os.Getuid(), uid)

	auxv, err := os.ReadFile("/proc/self/auxv")
	require.NoError(t, err)
	uid, ok = uidAtExec(auxv)
	require.True(t, ok)
	assert.EqualValues(t, os.Getuid(), uid)
}

func FuzzHolderFiles(f *testing.F) {
	f.Add(lockTable, uint32(1000))
	f.Fuzz(func(t *testing.T, text string, uid uint32) {
		pids := flockTakers(text, "00:1b:1")
		require.True(t, slices.IsSorted(pids))
		require.LessOrEqual(t, len(pids), strings.Count(text, "FLOCK"))

		// A process chooses its name, but the kernel escapes a newline in that.
		name := strings.ReplaceAll(text, "\n", `\n`)
		got, ok := realUID("Name:\t" + name + "\nUid:\t7\t0\t0\t0\n")
		require.True(t, ok)
		require.EqualValues(t, 7, got)

		pair := binary.NativeEndian.AppendUint64(binary.NativeEndian.AppendUint64(nil, 11), uint64(uid))
		got, ok = uidAtExec(append(pair, text...))
		require.True(t, ok)
		require.EqualValues(t, uid, got)
		_, _ = uidAtExec([]byte(text))
	})
}
