package cgroupfs

import (
	"fmt"
	"io/fs"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxFileSize = 1 << 20

const noDescriptor = -1

// File is a control file that is read again and again. On the [Host] a read
// allocates nothing: the descriptor stays open while the budget allows, and is
// opened anew each time otherwise. It is not safe for concurrent use.
type File struct {
	sys    Files
	budget *Budget
	path   string // ends in NUL, ready for the kernel
	// cached is taken out for the length of a read, so that the budget, which may
	// close it from any goroutine, never closes one that is in use.
	cached atomic.Int32
}

// NewFile prepares to read path, which need not exist yet.
func NewFile(sys Files, path string, budget *Budget) *File {
	f := &File{sys: sys, budget: budget, path: path + "\x00"}
	f.cached.Store(noDescriptor)
	return f
}

// Path returns the file's path.
func (f *File) Path() string { return f.path[:len(f.path)-1] }

// Read returns the whole file, in buffer if it fits.
func (f *File) Read(buffer []byte) ([]byte, error) {
	if !f.isDirect() {
		return f.sys.ReadFile(f.Path())
	}
	fd, keep, err := f.open()
	if err != nil {
		return nil, err
	}
	defer f.release(fd, keep)
	return f.pread(fd, buffer)
}

// HasSubdirs is [Info.HasSubdirs] for a File that is a directory.
func (f *File) HasSubdirs() (bool, error) {
	if !f.isDirect() {
		info, err := f.sys.Stat(f.Path())
		return info.HasSubdirs, err
	}
	fd, keep, err := f.open()
	if err != nil {
		return false, err
	}
	defer f.release(fd, keep)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return false, &fs.PathError{Op: "stat", Path: f.Path(), Err: err}
	}
	return hasSubdirs(&st), nil
}

func (f *File) isDirect() bool {
	_, isHost := f.sys.(Host)
	return isHost && len(f.path) <= unix.PathMax
}

func (f *File) open() (fd int, keep bool, err error) {
	fd = int(f.cached.Swap(noDescriptor))
	if fd != noDescriptor {
		return fd, true, nil
	}
	err = f.budget.retry(func() error {
		cwd := unix.AT_FDCWD
		result, _, errno := unix.Syscall(unix.SYS_OPENAT, uintptr(cwd), uintptr(unsafe.Pointer(unsafe.StringData(f.path))),
			unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK)
		if errno != 0 {
			return &fs.PathError{Op: "open", Path: f.Path(), Err: errno}
		}
		fd = int(result)
		return nil
	})
	if err != nil {
		return noDescriptor, false, err
	}
	return fd, f.budget.admit(f), nil
}

func (f *File) release(fd int, keep bool) {
	if keep {
		f.cached.Store(int32(fd))
		return
	}
	_ = unix.Close(fd)
	f.budget.refill()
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
	if f.budget == nil {
		return
	}
	f.budget.mu.Lock()
	defer f.budget.mu.Unlock()
	f.budget.evict(f)
}

// OnCgroupFS reports whether dir is a real cgroup. Only there is a held
// descriptor sure to show the file's current content.
func OnCgroupFS(dir string) bool {
	var st unix.Statfs_t
	if err := unix.Statfs(dir, &st); err != nil {
		return false
	}
	return st.Type == unix.CGROUP_SUPER_MAGIC || st.Type == unix.CGROUP2_SUPER_MAGIC
}
