package hostfs

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/fsuser"
)

// ErrProcLink refuses links such as /proc/self and /proc/PID/root. They lead
// to the manager's own files, or somewhere other than their text says.
var ErrProcLink = errors.New("links in /proc are not followed: give the file's own path")

// ErrSwitchUser means that the process could not take on the ids of [Query.User].
var ErrSwitchUser = errors.New("cannot check as the job's user")

// State is a file's attributes, packed small because each watch keeps one.
type State struct {
	Size                int64
	Inode               uint64
	Birth               int64 // Unix nanoseconds; 0 where it is not kept
	AccessSec, ModSec   int64
	AccessNsec, ModNsec uint32
}

// Query is one question to a [Prober].
type Query struct {
	Path    string       // from [Tidy]
	User    *fsuser.User // nil is the process
	Refresh bool         // bypass the client's attribute cache
	Remote  bool         // as in the path's [Mount]
	// RefreshFrom, unless empty, is the path's mount point. The client's caches are
	// then bypassed, where the kernel can, for the file and for each name below it.
	RefreshFrom string
	// Round is shared only by queries that were all due before the first of them
	// was asked. They may share one look-up of their directory.
	Round uint64
}

// A Prober belongs to one goroutine, which calls Release when it is done.
// The zero Prober is ready to use.
type Prober struct {
	identity fsuser.Thread
	remote   bool // as in the latest query

	dirOpen  bool
	dirFD    int
	dirPath  string
	dirRound uint64

	noOpenat2 bool // before Linux 5.6
	noStatx   bool // before Linux 4.11

	// Arguments of system calls, kept so that a check allocates nothing.
	nameBuffer, linkBuffer []byte
	statxBuffer            unix.Statx_t
	how                    unix.OpenHow
}

const dirFlags = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC

// Probe returns the state of q.Path, or else the path to ask about instead.
func (p *Prober) Probe(q Query) (state State, instead string, err error) {
	if !p.identity.Is(q.User) {
		p.closeDir()
		if err := p.identity.Become(q.User); err != nil {
			return State{}, "", fmt.Errorf("%w: %w", ErrSwitchUser, err)
		}
	}
	p.remote = q.Remote
	if q.RefreshFrom != "" && CanRefresh() {
		p.closeDir()
		p.refreshDirectories(q.RefreshFrom, q.Path)
		q.Refresh = true
	}
	for {
		state, instead, err = p.probe(q)
		if err == nil || !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if len(instead) > MaxPath {
		return State{}, "", unix.ENAMETOOLONG
	}
	return state, instead, err
}

// Release closes the directory and gives the thread its own ids back.
func (p *Prober) Release() {
	p.closeDir()
	_ = p.identity.Become(nil) // on failure the thread ends with the goroutine
}

func (p *Prober) probe(q Query) (State, string, error) {
	dir, rest := cutDotDot(q.Path)
	name := "." // before "..", to learn whether the directory may be searched
	if rest == "" && q.Path != "/" {
		slash := strings.LastIndexByte(dir, '/')
		dir, rest = dir[:slash], dir[slash:]
		name = rest[1:]
	}
	if !p.dirOpen || p.dirRound != q.Round || p.dirPath != dir {
		p.closeDir()
		fd, instead, err := p.openDir(dir)
		if err != nil {
			return State{}, "", err
		}
		if instead != "" {
			return State{}, Tidy(instead + rest), nil
		}
		p.dirOpen, p.dirFD, p.dirPath, p.dirRound = true, fd, dir, q.Round
	}

	state, isLink, err := p.lstat(name, q.Refresh)
	switch {
	case err != nil:
		return State{}, "", err
	case isLink:
		instead, err := p.followLink(p.dirFD, dir, name)
		if errors.Is(err, unix.EINVAL) {
			err = unix.ENOENT // the link was replaced this instant
		}
		return State{}, instead, err
	case name == "." && rest != "":
		return State{}, join(dir, rest), nil
	}
	return state, "", nil
}

// refreshDirectories asks the server about each directory on the way from a mount
// point to a file. A client forgets what it knew of the names in one that has
// changed, such as that a name was missing. It stops at a link or an error, which
// the look-up then meets too.
func (p *Prober) refreshDirectories(mountPoint, path string) {
	path, _ = cutDotDot(path)
	below, isBelow := strings.CutPrefix(path, strings.TrimSuffix(mountPoint, "/")+"/")
	if !isBelow {
		return
	}
	fd, err := p.openPath(mountPoint)
	if err != nil {
		return
	}
	for {
		_, _ = p.statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_MTIME)
		name, rest, isDirectory := strings.Cut(below, "/")
		if !isDirectory {
			_ = unix.Close(fd)
			return
		}
		child, err := p.openat(fd, name, dirFlags|unix.O_NOFOLLOW)
		_ = unix.Close(fd)
		if err != nil {
			return
		}
		fd, below = child, rest
	}
}

// openDir opens dir ("" is the root), or says where its first link leads.
func (p *Prober) openDir(dir string) (fd int, instead string, err error) {
	if !p.noOpenat2 && dir != "" {
		fd, err := p.openDirWithoutLinks(dir)
		switch {
		case err == nil:
			return fd, "", nil
		case errors.Is(err, unix.ENOSYS), errors.Is(err, unix.EPERM): // EPERM is how older seccomp filters say it
			p.noOpenat2 = true
		case errors.Is(err, unix.ELOOP): // the walk finds the link
		default:
			return -1, "", err
		}
	}
	return p.walkDir(dir)
}

// walkDir is openDir, one component at a time.
func (p *Prober) walkDir(dir string) (fd int, instead string, err error) {
	fd, err = unix.Open("/", dirFlags, 0)
	for done := 0; err == nil && done < len(dir); {
		name, rest, _ := strings.Cut(dir[done+1:], "/")
		parent := fd
		fd, err = p.openat(parent, name, dirFlags|unix.O_NOFOLLOW)
		if errors.Is(err, unix.ENOTDIR) {
			instead, err = p.followLink(parent, dir[:done], name)
			if errors.Is(err, unix.EINVAL) {
				err = unix.ENOTDIR
			}
		}
		_ = unix.Close(parent)
		if instead != "" {
			return -1, instead + "/" + rest, nil
		}
		done += 1 + len(name)
	}
	return fd, "", err
}

// followLink returns the path that a link in dir, open as dirFD, leads to.
func (p *Prober) followLink(dirFD int, dir, name string) (string, error) {
	target, err := p.readlinkat(dirFD, name)
	if err != nil {
		return "", err
	}
	if onProc(dirFD) {
		return "", ErrProcLink
	}
	if strings.HasPrefix(target, "/") {
		dir = ""
	}
	return join(dir, target), nil
}

// onProc reports whether fd is in a proc file system. Asking for the type can
// cost a request to a server, so it first rules out what it can from the cache.
func onProc(fd int) bool {
	const procBlockSize = 1024
	var stx unix.Statx_t
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stx)
	if err == nil && (stx.Dev_major != 0 || stx.Blksize != procBlockSize) {
		return false
	}
	var fs unix.Statfs_t
	return unix.Fstatfs(fd, &fs) == nil && fs.Type == unix.PROC_SUPER_MAGIC
}

func (p *Prober) lstat(name string, refresh bool) (state State, isLink bool, err error) {
	const mask = unix.STATX_TYPE | unix.STATX_SIZE | unix.STATX_INO | unix.STATX_ATIME | unix.STATX_MTIME | unix.STATX_BTIME
	if p.noStatx {
		return p.oldLstat(name)
	}
	flags := unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	if refresh {
		flags |= unix.AT_STATX_FORCE_SYNC
	}
	s, err := p.statx(p.dirFD, name, flags, mask)
	if errors.Is(err, unix.ENOSYS) && !refresh {
		p.noStatx = true
		return p.oldLstat(name)
	}
	if err != nil {
		return State{}, false, err
	}
	state = State{
		Size: int64(s.Size), Inode: s.Ino,
		AccessSec: s.Atime.Sec, AccessNsec: s.Atime.Nsec,
		ModSec: s.Mtime.Sec, ModNsec: s.Mtime.Nsec,
	}
	if s.Mask&unix.STATX_BTIME != 0 {
		state.Birth = s.Btime.Sec*1e9 + int64(s.Btime.Nsec)
	}
	return state, s.Mode&unix.S_IFMT == unix.S_IFLNK, nil
}

func (p *Prober) oldLstat(name string) (state State, isLink bool, err error) {
	var s unix.Stat_t
	if err := unix.Fstatat(p.dirFD, name, &s, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT); err != nil {
		return State{}, false, err
	}
	accessSec, accessNsec := s.Atim.Unix()
	modSec, modNsec := s.Mtim.Unix()
	return State{
		Size: s.Size, Inode: s.Ino,
		AccessSec: accessSec, AccessNsec: uint32(accessNsec),
		ModSec: modSec, ModNsec: uint32(modNsec),
	}, s.Mode&unix.S_IFMT == unix.S_IFLNK, nil
}

// CanRefresh reports whether the kernel has statx, which Query.Refresh needs.
func CanRefresh() bool {
	var stx unix.Statx_t
	return !errors.Is(unix.Statx(-1, "", unix.AT_EMPTY_PATH, 0, &stx), unix.ENOSYS)
}

func (p *Prober) closeDir() {
	if p.dirOpen {
		_ = unix.Close(p.dirFD)
		p.dirOpen = false
	}
}
