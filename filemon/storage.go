package filemon

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
	"github.com/jobstep/jobstep/internal/fsuser"
)

// FS stands in for the host's file systems, as filemontest.FS does. It must be
// safe for concurrent use. Paths are absolute, with no "." or empty component.
type FS interface {
	// Mount says which mount holds path. It must neither block nor call the sensor.
	Mount(path string) Mount
	// Stat examines a file, and may block for ever. An error that matches
	// [io/fs.ErrNotExist] means [Missing]. An errno that is not about the path,
	// such as EIO, means [NotAnswering], and any other error [Unreadable].
	Stat(path string, opts StatOptions) (FileState, error)
}

// Mount is a part of an [FS] that can hang by itself.
type Mount struct {
	ID             int // differs from that of every other mount
	Point          string
	LazyAccessTime bool   // a read may leave the access time as it is
	Lustre         string // the name of the file system, if it is Lustre: see [Config.KernelFiles]
}

// StatOptions are the fields of a [Request] that bear on [FS.Stat].
type StatOptions struct {
	Refresh bool
	User    *User // not to be changed
}

// storage is the host's file systems, or an FS.
type storage interface {
	// userFor returns whose ids a check is to take on, or why it cannot be made.
	userFor(user *User, refresh bool) (*fsuser.User, error)
	// Refresh reports whether the mounts have changed.
	Refresh() bool
	Find(path string) hostfs.Mount
	newProber() prober
	Close()
}

// A prober is one thread's way into a storage: see [hostfs.Prober].
type prober interface {
	Probe(hostfs.Query) (state hostfs.State, instead string, err error)
	AskNFSServer(hostfs.Query, hostfs.Mount) error
	Release()
}

type hostStorage struct {
	*hostfs.Mounts
	canRefresh bool
}

func openStorage(custom FS) (storage, error) {
	if custom != nil {
		return customStorage{custom}, nil
	}
	mounts, err := hostfs.OpenMounts()
	if err != nil {
		return nil, fmt.Errorf("filemon: the mount table is needed to contain hung mounts; is /proc mounted? %w", err)
	}
	return hostStorage{mounts, hostfs.CanRefresh()}, nil
}

func (hostStorage) newProber() prober { return &hostfs.Prober{} }

func (h hostStorage) userFor(user *User, refresh bool) (*fsuser.User, error) {
	if refresh && !h.canRefresh {
		return nil, fmt.Errorf("field Refresh needs statx, from Linux 4.11: %w", errors.ErrUnsupported)
	}
	if user == nil {
		return nil, nil
	}
	self := uint32(os.Geteuid())
	switch self {
	case 0:
		return (*fsuser.User)(user), nil
	case user.UID:
		return nil, nil // an unprivileged process neither can nor need change its ids
	}
	return nil, fmt.Errorf("only root can check as user %d, and this is user %d: %w", user.UID, self, os.ErrPermission)
}

type customStorage struct{ fs FS }

func (customStorage) Refresh() bool                                 { return false }
func (c customStorage) newProber() prober                           { return c }
func (customStorage) AskNFSServer(hostfs.Query, hostfs.Mount) error { return nil }
func (customStorage) Release()                                      {}
func (customStorage) Close()                                        {}

func (customStorage) userFor(user *User, _ bool) (*fsuser.User, error) {
	return (*fsuser.User)(user), nil
}

func (c customStorage) Find(path string) hostfs.Mount {
	m := c.fs.Mount(path)
	return hostfs.Mount{ID: m.ID, Point: m.Point, LazyAccessTime: m.LazyAccessTime, Lustre: m.Lustre}
}

func (c customStorage) Probe(q hostfs.Query) (hostfs.State, string, error) {
	state, err := c.fs.Stat(q.Path, StatOptions{Refresh: q.Refresh, User: (*User)(q.User)})
	return pack(state), "", err
}

func pack(f FileState) hostfs.State {
	state := hostfs.State{
		Size: f.Size, Inode: f.Inode,
		AccessSec: f.AccessTime.Unix(), AccessNsec: uint32(f.AccessTime.Nanosecond()),
		ModSec: f.ModTime.Unix(), ModNsec: uint32(f.ModTime.Nanosecond()),
	}
	if !f.BirthTime.IsZero() {
		state.Birth = f.BirthTime.UnixNano()
	}
	return state
}

func unpack(s hostfs.State) FileState {
	state := FileState{
		Size: s.Size, Inode: s.Inode,
		AccessTime: time.Unix(s.AccessSec, int64(s.AccessNsec)),
		ModTime:    time.Unix(s.ModSec, int64(s.ModNsec)),
	}
	if s.Birth != 0 {
		state.BirthTime = time.Unix(0, s.Birth)
	}
	return state
}
