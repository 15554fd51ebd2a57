package stat

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParseNumber(f *testing.F) {
	for _, seed := range []string{"0\n", "18446744073709551615", "18446744073709551616", "-4096", " 7\r\n", "max", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		digits, negative := strings.CutPrefix(strings.TrimSpace(text), "-")
		want, err := strconv.ParseUint(digits, 10, 64)
		got, ok := parseNumber([]byte(text))
		require.Equal(t, err == nil, ok)
		if negative {
			want = 0
		}
		if ok {
			require.Equal(t, want, got)
		}
	})
}

func FuzzParseStats(f *testing.F) {
	f.Add("anon 1\nfile 2\n", uint64(5))
	f.Add("\ufeff total_rss\t3 \r\npgmajfault", uint64(1<<63))
	f.Fuzz(func(t *testing.T, before string, value uint64) {
		var s stats
		if s.parse([]byte(before+"\ntotal_pgmajfault "+strconv.FormatUint(value, 10)+"\npgmajfault 0")) == nil {
			require.Equal(t, reading{value, true}, s[keyMajorFaults])
		} else {
			require.NotNil(t, new(stats).parse([]byte(before)), "only the fuzzed lines can be malformed")
		}
	})
}
