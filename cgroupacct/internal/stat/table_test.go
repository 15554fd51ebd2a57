package stat

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParseTable(f *testing.F) {
	f.Add("some avg10=0.00 total=7\nnr_periods 3\n", uint64(5))
	f.Add("8:16 \n7:0 8:0 rbytes=1 depth=max\n8:0 Read 4096\nTotal", uint64(1<<63))
	f.Fuzz(func(t *testing.T, before string, value uint64) {
		rows, err := parseTable(fmt.Appendf(nil, "%s\n7:1 8:0 rbytes=%[2]d\n8:0 Read %[2]d\nnr_periods %[2]d", before, value))
		if err != nil {
			_, err = parseTable([]byte(before))
			require.Error(t, err, "only the fuzzed lines can be malformed")
			return
		}
		require.Equal(t, []uint64{value, value, value}, []uint64{rows["8:0"]["rbytes"], rows["8:0"]["Read"], rows["nr_periods"][""]})
	})
}
