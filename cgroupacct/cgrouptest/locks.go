package cgrouptest

import (
	"maps"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

func (k *kernel) dropLocks() {
	for locked := range k.byteLocks {
		locked.file.notify(cgroupfs.WriterLeft, "")
	}
	k.flocks, k.byteLocks = map[string]*int{}, map[lockedByte]*byteLocks{}
}

func (k *kernel) TryLock(dir string) (unlock func(), err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	holder := new(int)
	err = k.onCgroup(OpLock, dir, func(*cgroup) error {
		if k.flocks[dir] != nil {
			return syscall.EWOULDBLOCK
		}
		k.flocks[dir] = holder
		return nil
	})
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.flocks[dir] == holder {
			delete(k.flocks, dir)
		}
	}, err
}

type lockedByte struct {
	file   *inode
	offset int64
}

// byteLocks is one open file.
type byteLocks struct {
	kernel *kernel
	file   *inode
	mode   Op
}

func (k *kernel) OpenByteLocks(name string) (cgroupfs.ByteLocks, error) {
	return k.openLocks(name, OpWrite)
}

func (k *kernel) ProbeByteLocks(name string) (cgroupfs.ByteProbe, error) {
	return k.openLocks(name, OpRead)
}

func (k *kernel) openLocks(name string, mode Op) (*byteLocks, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	locks := &byteLocks{kernel: k, mode: mode}
	err := k.access(mode, name, func() (err error) {
		locks.file, err = k.inodeAt(name)
		return err
	})
	return locks, err
}

func (l *byteLocks) heldByOther(offset int64) bool {
	holder := l.kernel.byteLocks[lockedByte{l.file, offset}]
	return holder != nil && holder != l
}

func (l *byteLocks) TryLock(offset int64) (bool, error) {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	if l.heldByOther(offset) {
		return false, nil
	}
	l.kernel.byteLocks[lockedByte{l.file, offset}] = l
	return true, nil
}

func (l *byteLocks) Unlock(offset int64) error {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	if !l.heldByOther(offset) {
		delete(l.kernel.byteLocks, lockedByte{l.file, offset})
	}
	return nil
}

func (l *byteLocks) Locked(offset int64) (bool, error) {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	return l.heldByOther(offset), nil
}

func (l *byteLocks) Close() error {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	maps.DeleteFunc(l.kernel.byteLocks, func(_ lockedByte, holder *byteLocks) bool { return holder == l })
	if l.mode == OpWrite {
		l.file.notify(cgroupfs.WriterLeft, "")
	}
	return nil
}
