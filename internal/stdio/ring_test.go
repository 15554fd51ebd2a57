package stdio

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestRingKeepsTheLastBytes(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		r := NewRing(rapid.IntRange(1, 40).Draw(t, "limit"))
		sinceSkip, end := []byte{}, int64(0)
		for _, data := range rapid.SliceOf(rapid.SliceOf(rapid.Byte())).Draw(t, "writes") {
			skip := rapid.Int64Range(-10, 3).Draw(t, "skip")
			r.SkipTo(end + skip)
			if skip > 0 {
				sinceSkip, end = []byte{}, end+skip
			}
			r.Append(data)
			sinceSkip, end = append(sinceSkip, data...), end+int64(len(data))
			kept := []byte{}
			for at := r.Start(); at < r.End(); at = r.Start() + int64(len(kept)) {
				kept = append(kept, r.Peek(at, 7)...)
			}
			require.Equal(t, end, r.End())
			require.Equal(t, sinceSkip[max(len(sinceSkip)-r.Limit(), 0):], kept)
			require.Empty(t, r.Peek(r.Start()-1, 7))
			require.LessOrEqual(t, len(r.buf), r.Limit())
		}
	})
}

func TestRingGrowsOnlyAsItIsFilled(t *testing.T) {
	r := NewRing(1 << 30)
	r.SkipTo(1 << 40)
	r.Append([]byte("abc"))
	require.Len(t, r.buf, 4)
	r.Clear()
	require.Empty(t, r.Peek(1<<40, 3))
	require.EqualValues(t, 1<<40+3, r.Start())
}
