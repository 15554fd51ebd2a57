package native

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func TestRingKeepsTheLastBytes(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		r := ring{limit: rapid.IntRange(1, 40).Draw(t, "limit")}
		all := []byte{}
		for _, data := range rapid.SliceOf(rapid.SliceOf(rapid.Byte())).Draw(t, "writes") {
			r.write(data)
			all = append(all, data...)
			kept := []byte{}
			for at := r.start(); at < r.end; at = r.start() + int64(len(kept)) {
				kept = append(kept, r.peek(at, 7)...)
			}
			require.Equal(t, all[max(len(all)-r.limit, 0):], kept)
			require.LessOrEqual(t, len(r.buf), r.limit)
			require.GreaterOrEqual(t, r.replayStart(10), max(r.start(), r.end-10))
			require.LessOrEqual(t, r.replayStart(10), r.end)
		}
	})
}

func TestExpandAddress(t *testing.T) {
	for text, want := range map[string][]address{
		"unix:/run/a,b[1]:7": {{"unix", "/run/a,b[1]:7"}},
		"unix:///run/s":      {{"unix", "/run/s"}},
		"[::1]:7000":         {{"tcp", "[::1]:7000"}},
		"\tn1:7000\r":        {{"tcp", "n1:7000"}},
		"a,n[1-2]:7000":      {{"tcp", "a:7000"}, {"tcp", "n1:7000"}, {"tcp", "n2:7000"}},
	} {
		got, err := expandAddress(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got)
	}
}

func FuzzExpandAddress(f *testing.F) {
	f.Add("n[1-3]:7000")
	f.Add("unix:/run/s")
	f.Fuzz(func(t *testing.T, text string) {
		addresses, err := expandAddress(text)
		if err != nil {
			return
		}
		again, err := parseAddress(addresses[0].String())
		require.NoError(t, err)
		require.Equal(t, addresses[0], again)
	})
}
