package native

import (
	"testing"

	"github.com/stretchr/testify/require"
)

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
