package kerneltext

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCleanUndoesWhatEditorsDo(t *testing.T) {
	for _, typed := range []string{"\ufeffa 1\r\n\ufeffb 2\r\n", "a\t1\rb\u00a02\r"} {
		assert.Equal(t, "a 1\nb 2\n", string(Clean([]byte(typed))))
	}
	assert.Equal(t, "/a\r\ufeff\n", string(TrimMark([]byte("\ufeff/a\r\ufeff\n"))))
}

func TestKernelTextCostsNoAllocation(t *testing.T) {
	text := []byte("read_bytes      3 samples [bytes]\nanon 4096\n")
	assert.Zero(t, testing.AllocsPerRun(10, func() { text = TrimMark(Clean(text)) }))
}

func FuzzParseUint(f *testing.F) {
	for _, seed := range []string{"0", "18446744073709551615", "18446744073709551616", "-1", " 7", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		want, err := strconv.ParseUint(text, 10, 64)
		got, ok := ParseUint([]byte(text))
		require.Equal(t, err == nil, ok)
		if ok {
			require.Equal(t, want, got)
		}
	})
}
