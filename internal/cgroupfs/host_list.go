package cgroupfs

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Subdirs implements [System]. A cgroup has dozens of files, for each of which
// os.ReadDir would allocate.
func (Host) Subdirs(dir string) (names []string, err error) {
	err = at("list", dir, func(parent int, name string) error {
		fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer closeDir(fd)
		names = nil
		var buffer [8 << 10]byte // a cgroup's name may be as long as a path
		for {
			n, err := unix.Getdents(fd, buffer[:])
			if n <= 0 {
				return err
			}
			names = appendSubdirs(names, buffer[:n])
		}
	})
	return names, err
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
		if entries[typeAt] == unix.DT_DIR {
			if name, _, _ := bytes.Cut(entries[nameAt:size], []byte{0}); string(name) != "." && string(name) != ".." {
				names = append(names, string(name))
			}
		}
		entries = entries[size:]
	}
	return names
}
