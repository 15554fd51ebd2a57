//go:build 386 || arm

package spawn

import "golang.org/x/sys/unix"

// The calls without 32 in their names would cut an id to 16 bits.
const (
	sysSetGroups = unix.SYS_SETGROUPS32
	sysSetGID    = unix.SYS_SETRESGID32
	sysSetUID    = unix.SYS_SETRESUID32
)
