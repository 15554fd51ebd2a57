//go:build !amd64

package childcall

import "golang.org/x/sys/unix"

func cloneAndRun(uintptr, *step, int) (pid int) { return -int(unix.ENOSYS) }
