package cgroupfs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Subdirs implements [Files].
func (h Host) Subdirs(dir string) ([]string, error) {
	fd, err := h.openDescriptor(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer h.closeDescriptor(fd)
	names, err := listSubdirs(fd)
	if err != nil {
		return nil, &fs.PathError{Op: "list", Path: dir, Err: err}
	}
	return names, nil
}

// listSubdirs passes over a cgroup's dozens of files, for each of which
// os.ReadDir would allocate.
func listSubdirs(dir int) (names []string, err error) {
	var buffer [8 << 10]byte // a cgroup's name may be as long as a path
	for {
		n, err := unix.Getdents(dir, buffer[:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return names, err
		}
		names = appendSubdirs(names, buffer[:n])
	}
}

// appendSubdirs reads a run of struct linux_dirent64.
func appendSubdirs(names []string, entries []byte) []string {
	const (
		sizeAt = unsafe.Offsetof(unix.Dirent{}.Reclen)
		typeAt = unsafe.Offsetof(unix.Dirent{}.Type)
		nameAt = int(unsafe.Offsetof(unix.Dirent{}.Name))
	)
	for len(entries) > nameAt {
		size := int(binary.NativeEndian.Uint16(entries[sizeAt:]))
		if size <= nameAt || size > len(entries) {
			break
		}
		name, _, _ := bytes.Cut(entries[nameAt:size], []byte{0})
		if entries[typeAt] == unix.DT_DIR && string(name) != "." && string(name) != ".." {
			names = append(names, string(name))
		}
		entries = entries[size:]
	}
	return names
}
