package cgrouptest

import (
	"io/fs"
	"path"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// cursor goes by path, which has no limit in the fake.
type cursor struct {
	kernel *kernel
	dir    string
}

func (k *kernel) OpenCursor(dir string) (cgroupfs.Cursor, error) {
	if _, err := k.Stat(dir); err != nil {
		return nil, err
	}
	return &cursor{k, dir}, nil
}

func (c *cursor) file(name string) string { return c.dir + "/" + name }

func (c *cursor) ReadFile(name string) ([]byte, error) { return c.kernel.ReadFile(c.file(name)) }
func (c *cursor) WriteFile(name, data string) error    { return c.kernel.WriteFile(c.file(name), data) }
func (c *cursor) Subdirs() ([]string, error)           { return c.kernel.Subdirs(c.dir) }
func (c *cursor) Rmdir(name string) error              { return c.kernel.Rmdir(c.file(name)) }
func (c *cursor) Dir() string                          { return c.dir }
func (c *cursor) Close()                               {}

func (c *cursor) Chmod(name string, mode fs.FileMode) error {
	return c.kernel.Chmod(c.file(name), mode)
}

func (c *cursor) Down(name string) error {
	_, err := c.kernel.Stat(c.file(name))
	if err == nil {
		c.dir = c.file(name)
	}
	return err
}

func (c *cursor) Up() error {
	c.dir = path.Dir(c.dir)
	return nil
}
