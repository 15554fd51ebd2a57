package cgroupfs

import (
	"errors"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/errkind"
)

// rootLockFile has a byte for each hierarchy. No file in a cgroup mount would do:
// whoever can read a file can keep others from locking it.
const rootLockFile = "/run/jobstep.lock"

// TryLock implements [Flocks].
func (h Host) TryLock(dir string) (func(), error) { return h.flock(dir, unix.LOCK_EX) }

// TrySharedLock implements [Flocks].
func (h Host) TrySharedLock(dir string) (func(), error) { return h.flock(dir, unix.LOCK_SH) }

func (h Host) flock(dir string, kind int) (unlock func(), err error) {
	fd, err := h.openDescriptor(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(fd, kind|unix.LOCK_NB); err != nil {
		h.closeDescriptor(fd)
		return nil, &fs.PathError{Op: "flock", Path: dir, Err: err}
	}
	return sync.OnceFunc(func() {
		// Closing is not enough while a child between fork and exec shares fd.
		_ = unix.Flock(fd, unix.LOCK_UN)
		h.closeDescriptor(fd)
	}), nil
}

// TryRootLock implements [Flocks].
func (h Host) TryRootLock(mount string) (func(), error) {
	if os.Geteuid() != 0 {
		return func() {}, nil
	}
	var st unix.Stat_t
	if err := unix.Stat(mount, &st); err != nil {
		return nil, &fs.PathError{Op: "stat", Path: mount, Err: err}
	}
	var fd int
	err := h.Budget.retry(func() (err error) {
		fd, err = unix.Open(rootLockFile, unix.O_WRONLY|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
		return err
	})
	if errkind.OutOfDescriptors(err) {
		return nil, &fs.PathError{Op: "open", Path: rootLockFile, Err: err}
	}
	if fd < 0 {
		return func() {}, nil // a container may have no /run to write in
	}
	locks, offset := ofdLocks{h, os.NewFile(uintptr(fd), rootLockFile)}, int64(st.Dev)
	if _, err := locks.fcntl(unix.F_OFD_SETLK, unix.F_WRLCK, offset); err != nil {
		_ = locks.Close()
		return nil, err
	}
	return func() {
		_ = locks.Unlock(offset)
		_ = locks.Close()
	}, nil
}

// OpenByteLocks implements [ClaimFiles]. The file stays open for as long as a step
// lives, so it does not draw on the reserve.
func (h Host) OpenByteLocks(path string) (ByteLocks, error) {
	h.Budget.MakeRoom()
	f, err := Host{}.open(path, unix.O_WRONLY)
	if err != nil {
		return nil, err
	}
	return ofdLocks{h, f}, nil
}

// ProbeByteLocks implements [ClaimFiles].
func (h Host) ProbeByteLocks(path string) (ByteProbe, error) {
	f, err := h.open(path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	return ofdLocks{h, f}, nil
}

// ofdLocks belong to the open file, not the process, so that two nodes in one
// process exclude each other.
type ofdLocks struct {
	host Host
	file *os.File
}

func (l ofdLocks) Close() error {
	l.host.close(l.file)
	return nil
}

func (l ofdLocks) fcntl(command int, lockType int16, offset int64) (unix.Flock_t, error) {
	lock := unix.Flock_t{Type: lockType, Start: offset, Len: 1}
	if err := unix.FcntlFlock(l.file.Fd(), command, &lock); err != nil {
		return lock, &fs.PathError{Op: "fcntl", Path: l.file.Name(), Err: err}
	}
	return lock, nil
}

func (l ofdLocks) TryLock(offset int64) (bool, error) {
	_, err := l.fcntl(unix.F_OFD_SETLK, unix.F_WRLCK, offset)
	if errors.Is(err, unix.EAGAIN) {
		return false, nil
	}
	return err == nil, err
}

func (l ofdLocks) Unlock(offset int64) error {
	_, err := l.fcntl(unix.F_OFD_SETLK, unix.F_UNLCK, offset)
	return err
}

func (l ofdLocks) Locked(offset int64) (bool, error) {
	lock, err := l.fcntl(unix.F_OFD_GETLK, unix.F_RDLCK, offset)
	return lock.Type != unix.F_UNLCK, err
}
