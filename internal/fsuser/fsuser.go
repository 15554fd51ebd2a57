// Package fsuser lets a goroutine of a privileged process use files with the
// permissions of a job's user.
package fsuser

import (
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// User is whose permissions a thread has.
type User struct {
	UID, GID uint32
	Groups   []uint32
}

// Equal reports whether u and other, which may be nil, grant the same.
func (u *User) Equal(other *User) bool {
	if u == nil || other == nil || u == other {
		return u == other
	}
	return u.UID == other.UID && u.GID == other.GID && slices.Equal(u.Groups, other.Groups)
}

// Thread switches the file system ids of one thread. Only those change, so
// the user can neither signal nor trace the thread.
type Thread struct {
	user   *User // nil unless the switch is complete
	locked bool  // the thread's ids may not be the process's own
	groups []int // the process's own
}

// Is reports whether the calling goroutine has the ids of user, or for nil the process's.
func (t *Thread) Is(user *User) bool {
	return user.Equal(t.user) && t.locked == (user != nil)
}

// Become gives the calling goroutine the ids of user, or for nil the process's.
func (t *Thread) Become(user *User) error {
	t.user = nil
	if user == nil {
		return t.restore()
	}
	if !t.locked {
		groups, err := unix.Getgroups()
		if err != nil {
			return fmt.Errorf("read own groups: %w", err)
		}
		runtime.LockOSThread()
		t.locked, t.groups = true, groups
	}
	groups := make([]int, len(user.Groups))
	for i, gid := range user.Groups {
		groups[i] = int(gid)
	}
	if err := setThreadIDs(int(user.UID), int(user.GID), groups); err != nil {
		return fmt.Errorf("act as user %d, which needs CAP_SETUID and CAP_SETGID: %w", user.UID, err)
	}
	t.user = user
	return nil
}

// restore leaves the thread locked if it fails, so that the thread ends with
// its goroutine and never runs other code.
func (t *Thread) restore() error {
	if !t.locked {
		return nil
	}
	if err := setThreadIDs(unix.Geteuid(), unix.Getegid(), t.groups); err != nil {
		return fmt.Errorf("return to own ids: %w", err)
	}
	t.locked = false
	runtime.UnlockOSThread()
	return nil
}

func setThreadIDs(uid, gid int, groups []int) error {
	// Unlike syscall.Setgroups, this acts on the calling thread alone. It is
	// left out where it would change nothing, as it may be forbidden.
	if current, err := unix.Getgroups(); err != nil || !slices.Equal(current, groups) {
		if err := unix.Setgroups(groups); err != nil {
			return err
		}
	}
	// These two report no failure, so read the ids back.
	_, _ = unix.SetfsgidRetGid(gid)
	_, _ = unix.SetfsuidRetUid(uid)
	gotGID, _ := unix.SetfsgidRetGid(-1)
	gotUID, _ := unix.SetfsuidRetUid(-1)
	if gotUID != uid || gotGID != gid {
		return unix.EPERM
	}
	return nil
}
