package filemon

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// A job chooses its threads' names.
func FuzzThreadName(f *testing.F) {
	f.Add("a) D 1 2 3")
	f.Fuzz(func(t *testing.T, name string) {
		parseBlocked(name)
		cpuTime, isBlocked := parseBlocked("7 (" + name + ") S 1 7 7 0 -1 0 0 0 0 0 5 6 0 0\n")
		require.Equal(t, "5 6", cpuTime)
		require.False(t, isBlocked)
	})
}
