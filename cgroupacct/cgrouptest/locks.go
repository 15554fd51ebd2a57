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
	k.flocks, k.byteLocks = map[string]*flock{}, map[lockedByte]*byteLocks{}
}

// flock is one holder's lock.
type flock struct {
	user int // the pid of an ordinary user's process, or 0 for a manager or agent
}

// takeLock needs mu.
func (k *kernel) takeLock(name string, holder *flock) (unlock func(), err error) {
	if k.flocks[name] != nil {
		return nil, syscall.EWOULDBLOCK
	}
	k.flocks[name] = holder
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.flocks[name] == holder {
			delete(k.flocks, name)
		}
	}, nil
}

func (k *kernel) flockAs(dir string, holder *flock) (unlock func(), err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	err = k.onCgroup(OpLock, dir, func(*cgroup) (err error) {
		unlock, err = k.takeLock(dir, holder)
		return err
	})
	return unlock, err
}

func (k *kernel) TryLock(dir string) (func(), error) { return k.flockAs(dir, &flock{}) }

// TrySharedLock is exclusive too: the fake has no second holder to share with.
func (k *kernel) TrySharedLock(dir string) (func(), error) { return k.TryLock(dir) }

// TryLockAsUser lets this module's tests act as an ordinary user.
func (k *kernel) TryLockAsUser(dir string) (func(), error) {
	return k.flockAs(dir, &flock{user: firstMadeUpPid - 1})
}

func (k *kernel) TryRootLock(mount string) (func(), error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.takeLock("root's lock for "+mount, &flock{})
}

// FlockHolders takes a lock that [Tree.Fail] stands in for as root's.
func (k *kernel) FlockHolders(dir string, _ bool) (cgroupfs.Holders, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	holder := k.flocks[dir]
	if holder == nil || holder.user == 0 {
		return cgroupfs.Holders{Trusted: true}, nil
	}
	return cgroupfs.Holders{Pids: []int{holder.user}}, nil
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
