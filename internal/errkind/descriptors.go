package errkind

import (
	"errors"
	"syscall"
)

// OutOfDescriptors reports whether err means that the process or the system has
// no descriptor left. It says nothing about the file that was to be opened.
func OutOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}
