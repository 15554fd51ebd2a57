package cgroupfs

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// Host is the [System] of the running kernel.
type Host struct{}

// at runs a *at system call on path. A job can nest its own cgroups until
// their paths pass PATH_MAX, so a long path is resolved in pieces.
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
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = call(dir, rest)
		}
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

func open(path string, flags int) (*os.File, error) {
	var fd int
	err := at("open", path, func(dir int, name string) (err error) {
		fd, err = unix.Openat(dir, name, flags|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// ReadFile implements [System].
func (Host) ReadFile(path string) ([]byte, error) {
	f, err := open(path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(f)
}

// WriteFile implements [System]. It writes to nothing but a cgroup file.
func (Host) WriteFile(path, data string) error {
	if len(path) < unix.PathMax {
		return cgroups.WriteFile(filepath.Dir(path), filepath.Base(path), data)
	}
	dir, err := open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close()
	return cgroups.WriteFile("/proc/self/fd/"+strconv.Itoa(int(dir.Fd())), filepath.Base(path), data)
}

// Stat implements [System].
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
		info.HasSubdirs = st.Nlink != 2 // one link for each child, where the file system counts them
	case unix.S_IFLNK:
		info.Mode |= fs.ModeSymlink
	}
	return info, nil
}

// Writable implements [System].
func (Host) Writable(path string) bool {
	return unix.Faccessat(unix.AT_FDCWD, path, unix.W_OK, unix.AT_EACCESS) == nil
}

// Mkdir implements [System].
func (Host) Mkdir(dir string, mode fs.FileMode) error { return os.Mkdir(dir, mode) }

// Rmdir implements [System].
func (Host) Rmdir(dir string) error {
	return at("rmdir", dir, func(parent int, name string) error {
		return unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	})
}

// Chmod implements [System].
func (Host) Chmod(path string, mode fs.FileMode) error { return os.Chmod(path, mode) }

// Chown implements [System].
func (Host) Chown(path string, uid uint32) error { return os.Lchown(path, int(uid), -1) }

// Signal implements [System].
func (Host) Signal(pid int, signal syscall.Signal) error { return unix.Kill(pid, signal) }

// Self implements [System].
func (Host) Self() int { return os.Getpid() }
