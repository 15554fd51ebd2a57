package fsacct

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"
)

// cPath is a path that ends in NUL, so that opening it allocates nothing.
type cPath []byte

func newCPath(path string) cPath { return append(cPath(path), 0) }

func (p cPath) String() string { return string(p[:len(p)-1]) }

// openAt opens read-only, which matters: any write to a Lustre stats file
// clears it for the whole node. O_NONBLOCK keeps a FIFO from hanging it.
func openAt(dir int, path cPath, flags int) (int, error) {
	flags |= unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_LARGEFILE
	for {
		fd, _, errno := unix.Syscall6(unix.SYS_OPENAT, uintptr(dir), uintptr(unsafe.Pointer(&path[0])), uintptr(flags), 0, 0, 0)
		switch errno {
		case 0:
			return int(fd), nil
		case unix.EINTR:
		default:
			return -1, errno
		}
	}
}

// eachSubdirectory calls visit with the name of each entry of dir that may be a
// directory. The name lies in buf.
func eachSubdirectory(dir int, buf []byte, visit func(name []byte)) error {
	const lengthOffset, typeOffset, nameOffset = 16, 18, 19 // in struct linux_dirent64
	for {
		n, err := unix.Getdents(dir, buf)
		if err == unix.EINTR {
			continue
		}
		if err != nil || n == 0 {
			return err
		}
		for entries := buf[:n]; len(entries) > 0; {
			length := binary.NativeEndian.Uint16(entries[lengthOffset:])
			kind, name := entries[typeOffset], entries[nameOffset:length]
			name, entries = name[:bytes.IndexByte(name, 0)], entries[length:]
			if name[0] != '.' && (kind == unix.DT_DIR || kind == unix.DT_LNK || kind == unix.DT_UNKNOWN) {
				visit(name)
			}
		}
	}
}
