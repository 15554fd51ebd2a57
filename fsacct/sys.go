package fsacct

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"time"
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

func isAbsent(dir int, path cPath) bool {
	_, _, errno := unix.Syscall(unix.SYS_FACCESSAT, uintptr(dir), uintptr(unsafe.Pointer(&path[0])), unix.F_OK)
	return errno == unix.ENOENT
}

// fileID tells a file from one that has taken its name.
type fileID struct {
	major, minor uint32
	inode        uint64
}

func identify(dir int, path cPath, flags int) (id fileID, ok bool) {
	var stat unix.Statx_t
	_, _, errno := unix.Syscall6(unix.SYS_STATX, uintptr(dir), uintptr(unsafe.Pointer(&path[0])), uintptr(flags),
		unix.STATX_INO, uintptr(unsafe.Pointer(&stat)), 0)
	return fileID{stat.Dev_major, stat.Dev_minor, stat.Ino}, errno == 0
}

// heldFile stays open between readings, for as long as its path leads to it.
type heldFile struct {
	fd     int
	id     fileID
	held   bool
	absent bool // the last attempt to open it found nothing
	// ctime, unless zero, is the file's at a time when its path was seen to lead
	// to it. Renaming or unlinking the file changes it.
	ctime unix.Timespec
}

// open returns a descriptor for what path names now; on a kernel without statx,
// always a new one. sameParent says that the directories in path are those of
// the previous call, which allows a check that is cheaper than walking it.
func (f *heldFile) open(dir int, path cPath, flags int, sameParent bool) (int, error) {
	if f.held {
		var stat unix.Stat_t
		linked := sameParent && unix.Fstat(f.fd, &stat) == nil && stat.Nlink > 0
		if linked && stat.Ctim == f.ctime && f.ctime != (unix.Timespec{}) {
			return f.fd, nil
		}
		settled := linked && hasSettled(stat.Ctim)
		// A symbolic link has an id of its own, and so is followed anew each time.
		if id, ok := identify(dir, path, unix.AT_SYMLINK_NOFOLLOW); ok && id == f.id {
			f.ctime = unix.Timespec{}
			if settled {
				f.ctime = stat.Ctim
			}
			return f.fd, nil
		}
		f.close()
	}
	// One of Lustre's two locations is absent at every reading, and asking for a
	// file costs less than failing to open it.
	if f.absent && isAbsent(dir, path) {
		return -1, unix.ENOENT
	}
	fd, err := openAt(dir, path, flags)
	if err != nil {
		f.absent = errors.Is(err, unix.ENOENT)
		return -1, err
	}
	id, _ := identify(fd, cPath{0}, unix.AT_EMPTY_PATH)
	*f = heldFile{fd: fd, id: id, held: true}
	return fd, nil
}

// hasSettled reports whether any later change must get another time stamp. The
// stamps move in ticks of up to 10 ms, or on some file systems in seconds.
func hasSettled(ctime unix.Timespec) bool {
	tick := 50 * time.Millisecond
	if ctime.Nsec == 0 {
		tick = 3 * time.Second
	}
	return time.Since(time.Unix(ctime.Unix())) > tick
}

func (f *heldFile) close() {
	if f.held {
		_ = unix.Close(f.fd) // it was only read
		f.held = false
	}
}

// eachSubdirectory calls visit for each entry of dir that may be a directory. The
// name lies in buf, and inode is 0 unless the entry is known to be one.
func eachSubdirectory(dir int, buf []byte, visit func(name []byte, inode uint64)) error {
	const lengthOffset, typeOffset, nameOffset = 16, 18, 19 // in struct linux_dirent64
	if _, err := unix.Seek(dir, 0, io.SeekStart); err != nil {
		return err
	}
	for {
		n, err := unix.Getdents(dir, buf)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return err
		}
		for entries := buf[:n]; len(entries) > 0; {
			length := binary.NativeEndian.Uint16(entries[lengthOffset:])
			kind, name := entries[typeOffset], entries[nameOffset:length]
			name = name[:bytes.IndexByte(name, 0)]
			switch {
			case name[0] == '.':
			case kind == unix.DT_DIR:
				visit(name, binary.NativeEndian.Uint64(entries))
			case kind == unix.DT_LNK, kind == unix.DT_UNKNOWN:
				visit(name, 0)
			}
			entries = entries[length:]
		}
	}
}
