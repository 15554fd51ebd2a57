package cgroupfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// Host is the [System] of the running kernel.
type Host struct {
	// Budget frees a descriptor when there is none left. It may be nil.
	Budget *Budget
}

func ignoringEINTR(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// at runs a *at system call on path. The path of a job's own cgroup can pass
// PATH_MAX, so a long one is resolved in pieces.
func at(op, path string, call func(dir int, name string) error) error {
	dir, rest := unix.AT_FDCWD, path
	var err error
	for len(rest) >= unix.PathMax && err == nil {
		cut := strings.LastIndexByte(rest[:unix.PathMax], '/')
		if cut <= 0 {
			break
		}
		parent := dir
		dir, err = unix.Openat(parent, rest[:cut], unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		closeDir(parent)
		rest = rest[cut+1:]
	}
	if err == nil {
		err = ignoringEINTR(func() error { return call(dir, rest) })
		closeDir(dir)
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: path, Err: err}
	}
	return nil
}

func closeDir(dir int) {
	if dir != unix.AT_FDCWD {
		_ = unix.Close(dir)
	}
}

// openDescriptor may draw on the reserve, so closeDescriptor must follow soon.
func (h Host) openDescriptor(path string, flags int) (fd int, err error) {
	err = h.Budget.retry(func() error {
		return at("open", path, func(dir int, name string) (err error) {
			fd, err = unix.Openat(dir, name, flags|unix.O_CLOEXEC, 0)
			return err
		})
	})
	return fd, err
}

func (h Host) closeDescriptor(fd int) {
	_ = unix.Close(fd)
	h.Budget.refill()
}

// open and close are openDescriptor and closeDescriptor for an [os.File].
func (h Host) open(path string, flags int) (*os.File, error) {
	fd, err := h.openDescriptor(path, flags)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (h Host) close(f *os.File) {
	_ = f.Close()
	h.Budget.refill()
}

// ReadFile implements [Files].
func (h Host) ReadFile(path string) ([]byte, error) {
	fd, err := h.openDescriptor(path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer h.closeDescriptor(fd)
	data, err := readAll(fd)
	if err != nil {
		return nil, &fs.PathError{Op: "read", Path: path, Err: err}
	}
	return data, nil
}

func readAll(fd int) ([]byte, error) {
	var data []byte
	for {
		data = slices.Grow(data, 512)
		n, err := unix.Read(fd, data[len(data):cap(data)])
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return nil, err
		case n == 0:
			return data, nil
		}
		data = data[:len(data)+n]
	}
}

// WriteFile implements [Files]. It writes to nothing but a cgroup file.
func (h Host) WriteFile(path, data string) error {
	dir, name := filepath.Dir(path), filepath.Base(path)
	if len(path) >= unix.PathMax {
		fd, err := h.openDescriptor(dir, unix.O_PATH|unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer h.closeDescriptor(fd)
		dir = "/proc/self/fd/" + strconv.Itoa(fd)
	}
	return h.Budget.Borrow(func() error { return cgroups.WriteFile(dir, name, data) })
}

// hasSubdirs goes by the link that each child has to its parent.
func hasSubdirs(dir *unix.Stat_t) bool { return dir.Nlink != 2 }

// Stat implements [Files].
func (Host) Stat(path string) (Info, error) {
	var st unix.Stat_t
	err := at("stat", path, func(dir int, name string) error {
		return unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW)
	})
	if err != nil {
		return Info{}, err
	}
	info := Info{Inode: st.Ino, Mode: fs.FileMode(st.Mode).Perm(), UID: st.Uid, Changed: time.Unix(st.Ctim.Unix())}
	if st.Mode&unix.S_ISVTX != 0 {
		info.Mode |= fs.ModeSticky
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		info.Mode |= fs.ModeDir
		info.HasSubdirs = hasSubdirs(&st)
	case unix.S_IFLNK:
		info.Mode |= fs.ModeSymlink
	}
	return info, nil
}

// Writable implements [Files].
func (Host) Writable(path string) bool {
	return unix.Faccessat(unix.AT_FDCWD, path, unix.W_OK, unix.AT_EACCESS) == nil
}

// Mkdir implements [Files].
func (Host) Mkdir(dir string, mode fs.FileMode) error { return os.Mkdir(dir, mode) }

// Rmdir implements [Files].
func (Host) Rmdir(dir string) error {
	return at("rmdir", dir, func(parent int, name string) error {
		return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	})
}

// Chmod implements [Files].
func (Host) Chmod(path string, mode fs.FileMode) error { return os.Chmod(path, mode) }

// Chown implements [Files].
func (Host) Chown(path string, uid uint32) error { return os.Lchown(path, int(uid), -1) }
