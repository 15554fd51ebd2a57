package childcall

import (
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// stepsToClose returns the steps by which a child closes every descriptor but
// keep, and the flags that it must be cloned with.
func stepsToClose(keep int) (steps []step, cloneFlags uintptr, err error) {
	if !hasCloseRange() {
		steps, err = stepsToCloseEach(keep)
		return steps, 0, err
	}
	// The child begins with the caller's own table of descriptors. With this flag
	// it takes a copy first, of little more than those that are to stay open.
	const unshare = unix.CLOSE_RANGE_UNSHARE
	steps = make([]step, 0, 4)
	steps = append(steps, step{number: unix.SYS_CLOSE_RANGE, args: [5]uintptr{uintptr(max(keep+1, 0)), math.MaxUint32, unshare}})
	if keep > 0 {
		steps = append(steps, step{number: unix.SYS_CLOSE_RANGE, args: [5]uintptr{0, uintptr(keep - 1), unshare}})
	}
	return steps, unix.CLONE_FILES, nil
}

// hasCloseRange reports whether the kernel has close_range, from Linux 5.9.
func hasCloseRange() bool { return unix.CloseRange(math.MaxUint32, math.MaxUint32, 0) == nil }

// stepsToCloseEach is for a child that is cloned with a copy of the whole table.
func stepsToCloseEach(keep int) ([]step, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return nil, err
	}
	var tableSize int
	_, field, _ := strings.Cut(string(status), "\nFDSize:")
	if _, err := fmt.Sscan(field, &tableSize); err != nil {
		return nil, err
	}
	steps := make([]step, 0, tableSize+2)
	for fd := range tableSize {
		if fd != keep {
			steps = append(steps, step{number: unix.SYS_CLOSE, args: [5]uintptr{uintptr(fd)}, mayFail: true})
		}
	}
	return steps, nil
}
