package fsacct

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzLustreStats checks that where a read stops never changes the result.
func FuzzLustreStats(f *testing.F) {
	f.Add([]byte("snapshot_time 1.2 secs.usecs\nstart_time 1.1\nread_bytes 3 samples [bytes] 28 40 96 3168\nwrite_bytes 1 samples [bytes] 7 7 77\n"), 118)
	f.Add([]byte("open 3 samples [regs]\nread_bytes 0 samples [bytes]"), 3)
	f.Add([]byte("read_bytes 0 samples [bytes]\nwrite_bytes 0 samples [bytes]\nunlink 2 samples\ninode_permission 9 samples\nrmdir 1 samples\n"), 90)
	f.Fuzz(func(t *testing.T, data []byte, cut int) {
		whole, done, wholeErr := parseLustreStats(data, true)
		require.True(t, done)
		if wholeErr != nil {
			require.ErrorIs(t, wholeErr, ErrMalformed)
		}
		if part, done, err := parseLustreStats(data[:max(0, min(cut, len(data)))], false); done {
			require.Equal(t, wholeErr, err)
			require.Equal(t, whole, part)
		}
	})
}

func FuzzMountTables(f *testing.F) {
	f.Add([]byte("device s:/a mounted on /a\\040b with fstype nfs4 statvers=1.1\n\tage:\t3\n\tbytes:\t1 2 3 4 5 6 7 8\n READ: 1 1\n WRITE: 2 2\n"))
	f.Add([]byte("30 1 0:50 / /home\\134 rw shared:1 - nfs s:/home rw\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, device := range parseMountinfo(data) {
			require.Regexp(t, `^-?\d+:-?\d+$`, device.number)
		}
		blocks, err := parseMountstats(data)
		if err != nil {
			require.ErrorIs(t, err, ErrMalformed)
		}
		for _, b := range blocks {
			require.True(t, b.Err != nil || b.bytesLines == 1)
		}
	})
}
