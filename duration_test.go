package jobstep_test

import (
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]string{
		"0": "0s", "30": "30s", "0.5": "500ms", "1h30m": "1h30m0s", "2d": "48h0m0s", "1.5d": "36h0m0s", "1d12h30m": "36h30m0s",
		"90:05": "1h30m5s", "1:30:00": "1h30m0s", "100:08:09": "100h8m9s",
		"2-0": "48h0m0s", "2-00:00": "48h0m0s", "1-2:03": "26h3m0s", "1-02:03:04": "26h3m4s",
	} {
		got, err := jobstep.ParseDuration(text)
		require.NoError(t, err)
		assert.Equal(t, want, got.String(), text)
	}
	for _, text := range []string{"", ".", "-5s", "-1", "1:", "1:2:3:4", "1-", "1,5h", "5 min", "1M", "106752-0", "106751-24", "99999999999999999999"} {
		_, err := jobstep.ParseDuration(text)
		assert.ErrorContains(t, err, "such as 90s", text)
	}
}

func FuzzParseDuration(f *testing.F) {
	f.Add("1-02:03:04")
	f.Add("1.5d12h")
	f.Fuzz(func(t *testing.T, text string) {
		if d, err := jobstep.ParseDuration(text); err == nil {
			require.GreaterOrEqual(t, d, time.Duration(0))
			again, err := jobstep.ParseDuration(d.String())
			require.NoError(t, err)
			require.Equal(t, d, again)
		}
	})
}
