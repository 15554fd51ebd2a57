package descriptors

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestScarceFromHalfOfTheLimit(t *testing.T) {
	var before unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 400, Max: before.Max}))
	defer func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &before)) }()
	require.Equal(t, 400, Limit())

	var taken []int
	takeUpTo := func(last int) {
		for fd := 0; fd < last; {
			var err error
			fd, err = unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
			require.NoError(t, err)
			taken = append(taken, fd)
		}
	}
	giveBack := func(count int) {
		for _, fd := range taken[:count] {
			assert.NoError(t, unix.Close(fd))
		}
		taken = taken[count:]
	}
	takeUpTo(190)
	assert.False(t, Scarce())
	takeUpTo(210)
	assert.True(t, Scarce())
	takeUpTo(399)
	giveBack(3)
	assert.True(t, Scarce(), "the next descriptor would have a low number, but few are left")
	giveBack(len(taken))
	assert.False(t, Scarce())
}
