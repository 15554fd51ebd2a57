package jobstep_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]jobstep.Size{
		"0": 0, "4096": 4096, "010": 10, "512 B": 512, "1k": 1024,
		"32M": 32 << 20, "32mb": 32 << 20, "32Mi": 32 << 20, "512MiB": 512 << 20,
		"1.5G": 3 << 29, ".5G": 1 << 29, "2.T": 2 << 40, "1P": 1 << 50, "15E": 15 << 60,
		" 2  GiB\r\n": 2 << 30, "2\u00a0GiB": 2 << 30,
		"0.1K": 103, "0.00000001K": 1,
		"9007199254740993":     1<<53 + 1,
		"18446744073709551615": math.MaxUint64,
	} {
		got, err := jobstep.ParseSize(text)
		require.NoError(t, err)
		assert.Equal(t, want, got, "%q", text)
	}
}

func TestParseSizeRefuses(t *testing.T) {
	for _, text := range []string{
		"", "M", ".", "-1", "1.5", "1.5B", "1,5G", "1,024", "1e3", "0x10", "1X", "1iB", "1G2",
		"1 000", "NaN", "５M", "5\u212a", strings.Repeat("9", 1000),
	} {
		_, err := jobstep.ParseSize(text)
		assert.ErrorContains(t, err, "such as 32M", "%q", text)
	}
	for _, text := range []string{"16E", "18446744073709551616", "17179869184G"} {
		_, err := jobstep.ParseSize(text)
		assert.ErrorContains(t, err, "less than 16 EiB", text)
	}
	size := jobstep.Size(7)
	require.Error(t, size.UnmarshalText([]byte("lots")))
	assert.Equal(t, jobstep.Size(7), size)
}

func TestSizeString(t *testing.T) {
	for size, want := range map[jobstep.Size]string{
		0: "0 B", 1023: "1023 B", 1024: "1.0 KiB", 1<<20 - 1: "1.0 MiB",
		68157440: "65.0 MiB", 3 << 29: "1.5 GiB", math.MaxUint64: "16.0 EiB",
	} {
		assert.Equal(t, want, size.String())
	}
}

func TestSizeSuffixesAreExact(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		power := rapid.IntRange(1, 6).Draw(t, "power")
		n := rapid.Uint64Max(math.MaxUint64>>(10*power)).Draw(t, "n")
		got, err := jobstep.ParseSize(fmt.Sprintf("%d.5%c", n, " KMGTPE"[power]))
		require.NoError(t, err)
		require.Equal(t, n<<(10*power)+1<<(10*power-1), uint64(got))
	})
}

func TestSizeStringReadsBackWithinRounding(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		size := jobstep.Size(rapid.Uint64Range(1, 15<<60).Draw(t, "size"))
		got, err := jobstep.ParseSize(size.String())
		require.NoError(t, err)
		require.InEpsilon(t, float64(size), float64(got), 0.051)
	})
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{"4096", "1.5G", "512 MiB", ".1k", "16E"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := jobstep.ParseSize(text)
		if err != nil {
			return
		}
		require.Equal(t, strings.ContainsAny(text, "123456789"), size != 0)
		exact, err := size.MarshalText()
		require.NoError(t, err)
		var again jobstep.Size
		require.NoError(t, again.UnmarshalText(exact))
		require.Equal(t, size, again)
	})
}
