package proc

import (
	"time"

	"golang.org/x/sys/unix"
)

// Clock tells the time in nanoseconds since 1970 as it would be had nobody set the
// node's clock. It is the time at which the monotonic clock was zero, so it reads
// the same in every process until the node restarts. The zero Clock is the node's.
type Clock int64

// NewClock returns a Clock that reads the same as the node's does now.
func NewClock() Clock { return Clock(time.Now().UnixNano() - monotonic()) }

// Now returns the time.
func (c Clock) Now() int64 {
	if c == 0 {
		return time.Now().UnixNano()
	}
	return int64(c) + monotonic()
}

func monotonic() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // every Linux has it
	return now.Nano()
}
