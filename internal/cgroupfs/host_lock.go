package cgroupfs

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// TryLock implements [System].
func (Host) TryLock(dir string) (func(), error) {
	f, err := open(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = f.Close()
		return nil, &fs.PathError{Op: "flock", Path: dir, Err: err}
	}
	return func() {
		// Closing is not enough while a child between fork and exec shares f.
		_ = unix.Flock(int(f.Fd()), unix.LOCK_UN)
		_ = f.Close()
	}, nil
}

// OpenByteLocks implements [System].
func (Host) OpenByteLocks(path string) (ByteLocks, error) {
	f, err := open(path, unix.O_WRONLY)
	if err != nil {
		return nil, err
	}
	return ofdLocks{f}, nil
}

// ProbeByteLocks implements [System].
func (Host) ProbeByteLocks(path string) (ByteProbe, error) {
	f, err := open(path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	return ofdLocks{f}, nil
}

// ofdLocks belong to the open file, not the process, so that two nodes in one
// process exclude each other.
type ofdLocks struct{ *os.File }

func (l ofdLocks) fcntl(command int, lockType int16, offset int64) (unix.Flock_t, error) {
	lock := unix.Flock_t{Type: lockType, Start: offset, Len: 1}
	if err := unix.FcntlFlock(l.Fd(), command, &lock); err != nil {
		return lock, &fs.PathError{Op: "fcntl", Path: l.Name(), Err: err}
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
