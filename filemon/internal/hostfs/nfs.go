package hostfs

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strconv"

	"golang.org/x/sys/unix"
)

// ErrMountRefused means that the server refuses the whole mount, whatever the path,
// as it can while it starts or reloads its exports.
var ErrMountRefused = errors.New("the server refuses the mount")

// AskNFSServer makes requests that the client cannot answer from its cache, and
// so blocks or fails if the server does not serve. It follows a Probe of q.
//
// A stat is no such request. With softreval, which softerr implies, it returns
// the old attributes after a timeout, even if told to ask the server.
func (p *Prober) AskNFSServer(q Query, mount Mount) error {
	point, err := p.openPath(mount.Point)
	if err != nil {
		return err
	}
	err = p.fstatfs(point)
	_ = unix.Close(point)
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w: %w", ErrMountRefused, err)
	}
	if err != nil || !mount.NFS4 {
		return err
	}
	return p.openRegularFile(q.Path)
}

// openRegularFile waits out the grace period of an NFS 4 server that has
// restarted. For that time, often 90 s, it answers stat and statfs, and makes
// every open and write wait.
func (p *Prober) openRegularFile(name string) error {
	fd, err := p.openPath(name)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	attributes, err := p.statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE)
	if err != nil {
		return err
	}
	if attributes.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}
	// Going by the descriptor, the job cannot put a device in the file's place.
	return p.openAndClose("/proc/self/fd/"+strconv.Itoa(fd), fd)
}

// openPath returns an O_PATH descriptor, without following any link.
func (p *Prober) openPath(name string) (int, error) {
	dir, base := path.Split(name)
	dirFD, instead, err := p.openDir(dir[:len(dir)-1])
	switch {
	case err != nil:
		return -1, err
	case instead != "":
		return -1, unix.ELOOP
	case base == "":
		return dirFD, nil
	}
	defer unix.Close(dirFD)
	return p.openat(dirFD, base, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC)
}
