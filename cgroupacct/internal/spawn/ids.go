//go:build !386 && !arm

package spawn

import "golang.org/x/sys/unix"

const (
	sysSetGroups = unix.SYS_SETGROUPS
	sysSetGID    = unix.SYS_SETRESGID
	sysSetUID    = unix.SYS_SETRESUID
)
