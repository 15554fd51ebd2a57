package cgroupfs

import (
	"fmt"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"
)

const cursorFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW

// hostCursor holds one descriptor, however deep it goes. It can return through
// "..", because the kernel never gives a cgroup another parent.
type hostCursor struct {
	host  Host
	fd    int
	top   string
	names []string // from top down to fd
}

// OpenCursor implements [Files].
func (h Host) OpenCursor(dir string) (Cursor, error) {
	fd, err := h.openDescriptor(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	return &hostCursor{host: h, fd: fd, top: dir}, nil
}

func (c *hostCursor) Dir() string {
	const mostShown = 4
	var dir strings.Builder
	dir.WriteString(c.top)
	for _, name := range c.names[:min(len(c.names), mostShown)] {
		fmt.Fprintf(&dir, "/%.80s", name)
	}
	if len(c.names) > mostShown {
		fmt.Fprintf(&dir, "/(%d more levels)", len(c.names)-mostShown)
	}
	return dir.String()
}

func (c *hostCursor) wrap(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: fmt.Sprintf("%s/%.80s", c.Dir(), name), Err: err}
}

func (c *hostCursor) open(name string, flags int) (fd int, err error) {
	err = c.host.Budget.retry(func() error {
		return ignoringEINTR(func() (err error) {
			fd, err = unix.Openat(c.fd, name, flags|unix.O_CLOEXEC, 0)
			return err
		})
	})
	return fd, c.wrap("open", name, err)
}

func (c *hostCursor) ReadFile(name string) ([]byte, error) {
	fd, err := c.open(name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK)
	if err != nil {
		return nil, err
	}
	defer c.host.closeDescriptor(fd)
	data, err := readAll(fd)
	return data, c.wrap("read", name, err)
}

func (c *hostCursor) WriteFile(name, data string) error {
	fd, err := c.open(name, unix.O_WRONLY|unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer c.host.closeDescriptor(fd)
	return c.wrap("write", name, ignoringEINTR(func() error {
		_, err := unix.Write(fd, []byte(data))
		return err
	}))
}

func (c *hostCursor) Subdirs() ([]string, error) {
	var st unix.Stat_t
	if err := unix.Fstat(c.fd, &st); err != nil {
		return nil, c.wrap("stat", ".", err)
	}
	if !hasSubdirs(&st) {
		return nil, nil
	}
	if _, err := unix.Seek(c.fd, 0, unix.SEEK_SET); err != nil {
		return nil, c.wrap("list", ".", err)
	}
	names, err := listSubdirs(c.fd)
	return names, c.wrap("list", ".", err)
}

func (c *hostCursor) Rmdir(name string) error {
	return c.wrap("rmdir", name, ignoringEINTR(func() error { return unix.Unlinkat(c.fd, name, unix.AT_REMOVEDIR) }))
}

func (c *hostCursor) Chmod(name string, mode fs.FileMode) error {
	return c.wrap("chmod", name, unix.Fchmodat(c.fd, name, uint32(mode.Perm()), 0))
}

func (c *hostCursor) Down(name string) error {
	err := c.move(name)
	if err == nil {
		c.names = append(c.names, name)
	}
	return err
}

func (c *hostCursor) Up() error {
	err := c.move("..")
	if err == nil {
		c.names = c.names[:len(c.names)-1]
	}
	return err
}

func (c *hostCursor) move(name string) error {
	fd, err := c.open(name, cursorFlags)
	if err != nil {
		return err
	}
	c.Close()
	c.fd = fd
	return nil
}

func (c *hostCursor) Close() { c.host.closeDescriptor(c.fd) }
