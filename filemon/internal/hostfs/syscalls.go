package hostfs

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/filemon/internal/childcall"
)

// These are the calls that can block on a mount. For a remote one they are made
// in a child process, so that a call that never returns cannot keep this process
// from ending. The wrappers in package unix could not do that, and would
// allocate a C string for each check.

// syscall makes a call that opens nothing, and uses no descriptor but fd.
//
//go:uintptrescapes
func (p *Prober) syscall(number uintptr, fd int, a2, a3, a4, a5 uintptr) (int, error) {
	if p.remote {
		result, errno, made := childcall.Syscall(fd, number, uintptr(fd), a2, a3, a4, a5)
		if made {
			return result, errorOf(errno)
		}
	}
	result, _, errno := unix.Syscall6(number, uintptr(fd), a2, a3, a4, a5, 0)
	return int(result), errorOf(errno)
}

// open makes a call that returns a descriptor. A child cannot hand one over, so
// it only goes first, and this thread repeats a look-up that has just succeeded.
//
//go:uintptrescapes
func (p *Prober) open(number uintptr, dirFD int, a2, a3, a4 uintptr) (int, error) {
	if p.remote {
		_, errno, _ := childcall.Syscall(dirFD, number, uintptr(dirFD), a2, a3, a4, 0)
		if errno != 0 {
			return -1, errno
		}
	}
	fd, _, errno := unix.Syscall6(number, uintptr(dirFD), a2, a3, a4, 0, 0)
	return int(fd), errorOf(errno)
}

func (p *Prober) openat(dirFD int, name string, flags int) (int, error) {
	return p.open(unix.SYS_OPENAT, dirFD, uintptr(unsafe.Pointer(p.cString(name))), uintptr(flags), 0)
}

func (p *Prober) openDirWithoutLinks(dir string) (int, error) {
	p.how = unix.OpenHow{Flags: dirFlags, Resolve: unix.RESOLVE_NO_SYMLINKS}
	return p.open(unix.SYS_OPENAT2, unix.AT_FDCWD,
		uintptr(unsafe.Pointer(p.cString(dir))), uintptr(unsafe.Pointer(&p.how)), unix.SizeofOpenHow)
}

// openAndClose opens a file for reading, only to see whether that can be done.
func (p *Prober) openAndClose(path string, keep int) error {
	const flags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC
	cwd := unix.AT_FDCWD
	_, errno, made := childcall.Syscall(keep, unix.SYS_OPENAT, uintptr(cwd), uintptr(unsafe.Pointer(p.cString(path))), flags, 0, 0)
	if made {
		return errorOf(errno)
	}
	fd, err := unix.Open(path, flags, 0)
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

// statx returns a buffer that is good until the next call.
func (p *Prober) statx(dirFD int, name string, flags, mask int) (*unix.Statx_t, error) {
	_, err := p.syscall(unix.SYS_STATX, dirFD,
		uintptr(unsafe.Pointer(p.cString(name))), uintptr(flags), uintptr(mask), uintptr(unsafe.Pointer(&p.statxBuffer)))
	return &p.statxBuffer, err
}

func (p *Prober) readlinkat(dirFD int, name string) (string, error) {
	if p.linkBuffer == nil {
		p.linkBuffer = make([]byte, MaxPath+1)
	}
	n, err := p.syscall(unix.SYS_READLINKAT, dirFD,
		uintptr(unsafe.Pointer(p.cString(name))), uintptr(unsafe.Pointer(&p.linkBuffer[0])), uintptr(len(p.linkBuffer)), 0)
	if err != nil {
		return "", err
	}
	return string(p.linkBuffer[:n]), nil
}

func (p *Prober) fstatfs(fd int) error {
	var ignored unix.Statfs_t
	_, err := p.syscall(unix.SYS_FSTATFS, fd, uintptr(unsafe.Pointer(&ignored)), 0, 0, 0)
	return err
}

// cString returns s with a NUL after it, good until the next call.
func (p *Prober) cString(s string) *byte {
	p.nameBuffer = append(append(p.nameBuffer[:0], s...), 0)
	return &p.nameBuffer[0]
}

func errorOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
