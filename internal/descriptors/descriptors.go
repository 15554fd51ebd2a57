// Package descriptors has the one rule by which the library spares the process's
// file descriptors: once half of them are in use, it keeps none for mere speed.
package descriptors

import (
	"math"

	"golang.org/x/sys/unix"
)

// Limit returns how many descriptors the process may have open.
func Limit() int {
	// A process that may not ask is taken to have the usual limit.
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur, math.MaxInt32))
}

// Scarce reports whether about half of [Limit], or more, is in use.
//
// It tries a few numbers that are spread over the whole range. Counting them all
// would take a descriptor, and time for each that is open.
func Scarce() bool {
	const tries = 15
	limit, inUse := int64(Limit()), 0
	for i := range int64(tries) {
		number := limit * (i + 1) / (tries + 1)
		if _, err := unix.FcntlInt(uintptr(number), unix.F_GETFD, 0); err == nil {
			inUse++
		}
	}
	return inUse > tries/2
}
