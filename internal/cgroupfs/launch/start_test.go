package launch

import (
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A fork, even one that fails, write-protects every page of the caller.
func TestProbingForClone3DoesNotFork(t *testing.T) {
	const pages = 1024
	memory, err := unix.Mmap(-1, 0, pages*os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(memory)) }()
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // fails on a kernel that has none
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	faultsOfWriting := func() int {
		var before, after unix.Rusage
		require.NoError(t, unix.Getrusage(unix.RUSAGE_THREAD, &before))
		clear(memory)
		require.NoError(t, unix.Getrusage(unix.RUSAGE_THREAD, &after))
		return int(after.Minflt - before.Minflt)
	}

	faultsOfWriting()
	CanCloneInto()
	assert.Less(t, faultsOfWriting(), pages/2)
}
