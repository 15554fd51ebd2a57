package cgroupfs

import (
	"errors"
	"io/fs"
	"math"
	"sync"
)

// A live manager claims each of its steps, to keep release agents and other
// managers away. A claim is a lock on one byte of a control file in the user's
// directory, at the offset of the step directory's inode number. So it ends with
// the manager, costs one descriptor for each user, and shows across namespaces.
// The file has mode 0600, so that a job can neither forge nor block a claim.
//
// Claims are made and checked with the hierarchy's Lock held.

// KeepMode is the mode bit of a step directory that is to stay, claimed or not,
// until a manager has recovered it.
const KeepMode = fs.ModeSticky

// ErrClaimed means that a step belongs to a live manager.
var ErrClaimed = errors.New("it belongs to a live manager")

// ClaimFile returns the file that holds the claims on a user's steps.
func ClaimFile(uid Cgroup) string {
	if uid.V2 {
		return uid.File("cgroup.max.depth")
	}
	return uid.File("cgroup.clone_children")
}

// ClaimOffset returns the byte of the [ClaimFile] that stands for a step.
func ClaimOffset(step Info) int64 { return int64(step.Inode % math.MaxInt64) }

// Claims holds one manager's claims. mu guards files and all that is in it, and is
// taken after the hierarchy's Lock.
type Claims struct {
	sys   System
	mu    sync.Mutex
	files map[claimKey]*claimFile
}

type claimKey struct {
	path  string
	inode uint64 // the directory may have been removed and made again
}

type claimFile struct {
	ByteLocks
	held map[int64]bool
}

// NewClaims returns an empty set.
func NewClaims(sys System) *Claims {
	return &Claims{sys: sys, files: map[claimKey]*claimFile{}}
}

// Claim claims a step until release is called, or fails with [ErrClaimed].
func (c *Claims) Claim(step Cgroup) (release func(), err error) {
	stepInfo, err := c.sys.Stat(step.Dir)
	if err != nil {
		return nil, err
	}
	path := ClaimFile(step.Parent().Parent())
	fileInfo, err := c.sys.Stat(path)
	if err != nil {
		return nil, err
	}
	key, offset := claimKey{path, fileInfo.Inode}, ClaimOffset(stepInfo)

	c.mu.Lock()
	defer c.mu.Unlock()
	file := c.files[key]
	if file == nil {
		locks, err := c.sys.OpenByteLocks(path)
		if err != nil {
			return nil, err
		}
		file = &claimFile{locks, map[int64]bool{}}
		c.files[key] = file
	}
	defer c.closeIfIdle(key)
	if file.held[offset] {
		return nil, ErrClaimed
	}
	locked, err := file.TryLock(offset)
	if err != nil {
		return nil, err
	}
	if !locked {
		return nil, ErrClaimed
	}
	file.held[offset] = true
	return sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		_ = file.Unlock(offset) // at worst it ends with the descriptor
		delete(file.held, offset)
		c.closeIfIdle(key)
	}), nil
}

func (c *Claims) closeIfIdle(key claimKey) {
	file := c.files[key]
	if len(file.held) == 0 {
		_ = file.Close()
		delete(c.files, key)
	}
}
