package statefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const kind = "test.state"

type sample struct {
	Name  string
	Count uint64
	Path  []byte
}

var golden = sample{"a <b>", math.MaxUint64, []byte("/\xff")}

func encode(t require.TestingT, version int, state sample) []byte {
	data, err := Encode(kind, version, state)
	require.NoError(t, err)
	return data
}

func TestGolden(t *testing.T) {
	data, err := os.ReadFile("testdata/golden/v1.json")
	require.NoError(t, err)
	got, err := Decode[sample](data, kind, 2)
	require.NoError(t, err)
	assert.Equal(t, golden, got)
	assert.Equal(t, string(data), string(encode(t, 1, golden))+"\n")
}

func TestSurvivesEmbeddingInIndentedJSON(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		want := sample{rapid.String().Draw(t, "name"), rapid.Uint64().Draw(t, "count"), rapid.SliceOfN(rapid.Byte(), 1, 20).Draw(t, "path")}
		outer, err := json.MarshalIndent([]json.RawMessage{encode(t, 1, want)}, "", "\t")
		require.NoError(t, err)
		var states []json.RawMessage
		require.NoError(t, json.Unmarshal(outer, &states))
		got, err := Decode[sample](states[0], kind, 1)
		require.NoError(t, err)
		require.Equal(t, want, got)
	})
}

func TestEveryTruncationIsCorrupt(t *testing.T) {
	data := encode(t, 1, golden)
	for n := range data {
		_, err := Decode[sample](data[:n], kind, 1)
		require.ErrorIs(t, err, ErrCorrupt, "%d bytes", n)
	}
}

func TestNoFlippedBitGivesAnotherState(t *testing.T) {
	data := encode(t, 1, golden)
	for bit := range 8 * len(data) {
		flipped := bytes.Clone(data)
		flipped[bit/8] ^= 1 << (bit % 8)
		// A flip may only change the case of a field's name, which is harmless.
		if got, err := Decode[sample](flipped, kind, 1); err == nil {
			require.Equal(t, golden, got, "%s", flipped)
		}
	}
}

func TestDecodeNamesTheCause(t *testing.T) {
	good := string(encode(t, 1, golden))
	otherShape, err := Encode(kind, 1, []int{1})
	require.NoError(t, err)
	for data, want := range map[string]string{
		strings.Replace(good, kind, "other", 1):         `of kind "other"`,
		strings.Replace(good, `"version":1,`, "", 1):    "no format version",
		strings.Replace(good, "551615", "551614", 1):    "checksum",
		`{"kind":"test.state","version":1}`:             "checksum",
		good + good:                                     "after top-level value",
		string(otherShape):                              "cannot unmarshal",
		good + strings.Repeat(" ", maxSize-len(good)+1): "larger than 64 MiB",
	} {
		got, err := Decode[sample]([]byte(data), kind, 1)
		assert.ErrorIs(t, err, ErrCorrupt)
		assert.ErrorContains(t, err, want)
		assert.Zero(t, got)
	}
	_, err = Decode[sample](encode(t, 2, golden), kind, 1)
	assert.ErrorIs(t, err, ErrTooNew)
	assert.NotErrorIs(t, err, ErrCorrupt)
}

func TestEncodeRefusesWhatCouldNotBeRead(t *testing.T) {
	_, err := Encode(kind, 0, golden)
	assert.ErrorContains(t, err, "formats start at 1")
	_, err = Encode(kind, 1, math.NaN())
	assert.ErrorContains(t, err, "NaN")
	_, err = Encode(kind, 1, strings.Repeat("x", maxSize))
	assert.ErrorContains(t, err, "larger than 64 MiB")
}

func FuzzDecode(f *testing.F) {
	f.Add(encode(f, 1, golden))
	f.Add(encode(f, 2, sample{}))
	f.Fuzz(func(t *testing.T, data []byte) {
		got, err := Decode[sample](data, kind, 1)
		if err != nil {
			require.NotEqual(t, errors.Is(err, ErrCorrupt), errors.Is(err, ErrTooNew))
			require.Zero(t, got)
			return
		}
		again, err := Decode[sample](encode(t, 1, got), kind, 1)
		require.NoError(t, err)
		require.Equal(t, got, again)
	})
}
