package proctree

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParseRollup(f *testing.F) {
	f.Add("00400000-7ffe0000 ---p 00000000 00:00 0  [rollup]\nRss:  884 kB\nPss_Dirty: 4 kB", uint32(385))
	f.Fuzz(func(t *testing.T, before string, size uint32) {
		got := parseRollup(fmt.Sprintf("%s\nPss:  %d kB\nPss_Anon: 3 kB\nPss_Shmem: 2 kB\nSwapPss:  1 kB\nSwap: 9 kB\n", before, size))
		require.Equal(t, Memory{Resident: uint64(size) << 10, Anonymous: 3072, Shared: 2048, Swap: 1024}, got)
	})
}
