// Package cgroupfs is what cgroupacct and releaseagent share: the mount table,
// the names in a job hierarchy, its lock and claims, and file access.
//
// Everything goes through a [System], so that a fake tree runs the same code as
// the kernel's.
package cgroupfs

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"
)

// System is what a manager and a release agent both need of the kernel. A caller
// keeps only the part that it needs.
type System interface {
	Files
	Flocks
	ClaimFiles
	NewNotifier() (Notifier, error)
}

// Files is the cgroup mounts and /proc. Paths are absolute, and errors wrap the
// kernel's errno.
type Files interface {
	ReadFile(path string) ([]byte, error)
	// WriteFile makes one write to a file that exists.
	WriteFile(path, data string) error
	// Subdirs returns the names of the directories in dir, in no order.
	Subdirs(dir string) ([]string, error)
	// Stat does not follow a symbolic link.
	Stat(path string) (Info, error)
	Writable(path string) bool
	Mkdir(dir string, mode fs.FileMode) error
	Rmdir(dir string) error
	Chmod(path string, mode fs.FileMode) error
	Chown(path string, uid uint32) error
	OpenCursor(dir string) (Cursor, error)
}

// ClaimFiles opens the files whose bytes are locked as [Claims].
type ClaimFiles interface {
	// OpenByteLocks opens a file for writing, in order to lock bytes of it.
	OpenByteLocks(path string) (ByteLocks, error)
	// ProbeByteLocks opens a file for reading, so that closing it does not look
	// like the end of a lock's holder.
	ProbeByteLocks(path string) (ByteProbe, error)
}

// ByteLocks holds exclusive locks on single bytes of a file. They end with
// Close or with the process.
type ByteLocks interface {
	// TryLock reports false if another ByteLocks has the byte.
	TryLock(offset int64) (bool, error)
	Unlock(offset int64) error
	ByteProbe
}

// ByteProbe sees the locks on a file.
type ByteProbe interface {
	// Locked reports whether another ByteLocks has the byte. Shared locks, which
	// anyone who can read the file may take, do not count.
	Locked(offset int64) (bool, error)
	Close() error
}

// Info describes a file or directory.
type Info struct {
	Inode      uint64
	Mode       fs.FileMode // permissions, fs.ModeSticky, fs.ModeDir and fs.ModeSymlink
	UID        uint32
	HasSubdirs bool
	Changed    time.Time
}

// SystemOf returns the System behind the FS field of a public Config.
func SystemOf(tree fs.FS) (System, error) {
	if tree == nil {
		return Host{}, nil
	}
	system, isFake := tree.(System)
	if isFake {
		return system, nil
	}
	return nil, fmt.Errorf("Config.FS is a %T, which cannot act as a cgroup tree: leave it nil, or take it from cgrouptest", tree)
}

// IsGone reports whether err means that a cgroup was removed. The kernel says
// ENODEV where that happened after the path was looked up.
func IsGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV)
}

// IgnoreGone returns err, or nil if it [IsGone].
func IgnoreGone(err error) error {
	if IsGone(err) {
		return nil
	}
	return err
}
