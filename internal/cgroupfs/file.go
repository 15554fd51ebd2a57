package cgroupfs

import (
	"fmt"
	"io/fs"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxFileSize = 1 << 20

// Budget is a number of descriptors that Files may keep open. A nil one has none.
type Budget struct{ left atomic.Int64 }

// NewBudget returns a budget of n descriptors.
func NewBudget(n int) *Budget {
	b := new(Budget)
	b.left.Store(int64(n))
	return b
}

func (b *Budget) take() bool {
	if b == nil {
		return false
	}
	for left := b.left.Load(); left > 0; left = b.left.Load() {
		if b.left.CompareAndSwap(left, left-1) {
			return true
		}
	}
	return false
}

// File is a control file that is read again and again. On the [Host] a read
// allocates nothing: the descriptor stays open while the budget lasts, and is
// opened anew each time otherwise. It is not safe for concurrent use.
type File struct {
	sys    System
	budget *Budget
	path   string // ends in NUL, ready for the kernel
	fd     int    // -1 unless it is held
}

// NewFile prepares to read path, which need not exist yet.
func NewFile(sys System, path string, budget *Budget) *File {
	return &File{sys, budget, path + "\x00", -1}
}

// Path returns the file's path.
func (f *File) Path() string { return f.path[:len(f.path)-1] }

// Read returns the whole file, in buffer if it fits.
func (f *File) Read(buffer []byte) ([]byte, error) {
	if !f.isDirect() {
		return f.sys.ReadFile(f.Path())
	}
	fd, err := f.open()
	if err != nil {
		return nil, err
	}
	defer f.release(fd)
	return f.pread(fd, buffer)
}

// HasSubdirs is [Info.HasSubdirs] for a File that is a directory.
func (f *File) HasSubdirs() (bool, error) {
	if !f.isDirect() {
		info, err := f.sys.Stat(f.Path())
		return info.HasSubdirs, err
	}
	fd, err := f.open()
	if err != nil {
		return false, err
	}
	defer f.release(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return false, &fs.PathError{Op: "stat", Path: f.Path(), Err: err}
	}
	return st.Nlink != 2, nil
}

func (f *File) isDirect() bool {
	_, isHost := f.sys.(Host)
	return isHost && len(f.path) <= unix.PathMax
}

func (f *File) open() (int, error) {
	if f.fd >= 0 {
		return f.fd, nil
	}
	cwd := unix.AT_FDCWD
	fd, _, errno := unix.Syscall(unix.SYS_OPENAT, uintptr(cwd), uintptr(unsafe.Pointer(unsafe.StringData(f.path))),
		unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK)
	if errno != 0 {
		return -1, &fs.PathError{Op: "open", Path: f.Path(), Err: errno}
	}
	if f.budget.take() {
		f.fd = int(fd)
	}
	return int(fd), nil
}

func (f *File) release(fd int) {
	if fd != f.fd {
		_ = unix.Close(fd)
	}
}

func (f *File) pread(fd int, buffer []byte) ([]byte, error) {
	for {
		n, err := unix.Pread(fd, buffer, 0)
		switch err {
		case nil:
		case unix.EINTR:
			continue
		case unix.ENODEV: // the cgroup was removed
			return nil, &fs.PathError{Op: "read", Path: f.Path(), Err: unix.ENOENT}
		default:
			return nil, &fs.PathError{Op: "read", Path: f.Path(), Err: err}
		}
		if n < len(buffer) {
			return buffer[:n], nil
		}
		if n >= maxFileSize {
			return nil, fmt.Errorf("%s: larger than %d bytes, so not a cgroup file", f.Path(), maxFileSize)
		}
		buffer = make([]byte, 4*len(buffer))
	}
}

// Close gives a held descriptor back to the budget.
func (f *File) Close() {
	if f.fd >= 0 {
		_ = unix.Close(f.fd)
		f.fd = -1
		f.budget.left.Add(1)
	}
}

// OnCgroupFS reports whether dir is a real cgroup. Only there is a held
// descriptor sure to show the file's current content.
func OnCgroupFS(dir string) bool {
	var st unix.Statfs_t
	return unix.Statfs(dir, &st) == nil && (st.Type == unix.CGROUP_SUPER_MAGIC || st.Type == unix.CGROUP2_SUPER_MAGIC)
}
