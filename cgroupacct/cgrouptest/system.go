package cgrouptest

import (
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing/fstest"
	"time"

	kernelapi "github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

var (
	_ cgroupfs.System  = (*kernel)(nil)
	_ kernelapi.Kernel = (*kernel)(nil)
)

// access runs work unless a fault is in the way, and names the path in an error.
func (k *kernel) access(op Op, name string, work func() error) error {
	err := k.check(op, name)
	if err == nil {
		err = work()
	}
	if err != nil {
		return &fs.PathError{Op: string(op), Path: name, Err: err}
	}
	return nil
}

func (k *kernel) onCgroup(op Op, dir string, work func(*cgroup) error) error {
	return k.access(op, dir, func() error {
		c := k.cgroups[dir]
		if c != nil {
			return work(c)
		}
		return syscall.ENOENT
	})
}

func (k *kernel) onFile(op Op, name string, work func(c *cgroup, file string) error) error {
	return k.access(op, name, func() error {
		c := k.cgroups[path.Dir(name)]
		if c != nil && k.hasFile(c, path.Base(name)) {
			return work(c, path.Base(name))
		}
		return syscall.ENOENT
	})
}

func (k *kernel) inodeAt(name string) (*inode, error) {
	c := k.cgroups[name]
	if c != nil {
		return &c.inode, nil
	}
	c, file := k.cgroups[path.Dir(name)], path.Base(name)
	if c == nil || !k.hasFile(c, file) {
		return nil, syscall.ENOENT
	}
	if c.files[file] == nil {
		c.files[file] = new(k.newInode(0o644))
	}
	return c.files[file], nil
}

func (k *kernel) ReadFile(name string) ([]byte, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	name = "/" + strings.TrimPrefix(name, "/") // fs.ReadFile calls this too
	content, ok := k.readProc(name)
	if ok {
		return []byte(content), k.access(OpRead, name, func() error { return nil })
	}
	err := k.onFile(OpRead, name, func(c *cgroup, file string) (err error) {
		content, err = k.read(c, file)
		return err
	})
	return []byte(content), err
}

func (k *kernel) WriteFile(name, data string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.onFile(OpWrite, name, func(c *cgroup, file string) error { return k.write(c, file, data) })
}

func (k *kernel) Subdirs(dir string) (names []string, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	err = k.onCgroup(OpRead, dir, func(c *cgroup) error {
		names = slices.Collect(maps.Keys(c.children))
		return nil
	})
	return names, err
}

func (k *kernel) Stat(name string) (cgroupfs.Info, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	node, err := k.inodeAt(name)
	if err != nil {
		return cgroupfs.Info{}, &fs.PathError{Op: "stat", Path: name, Err: err}
	}
	c := k.cgroups[name]
	return cgroupfs.Info{Inode: node.number, Mode: node.mode, UID: node.uid, HasSubdirs: c != nil && len(c.children) > 0, Changed: node.changed}, nil
}

func (k *kernel) Writable(name string) bool {
	_, err := k.Stat(name)
	return err == nil && !k.cfg.ReadOnly
}

func (k *kernel) Mkdir(dir string, mode fs.FileMode) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.cgroups[dir] != nil {
		return &fs.PathError{Op: "mkdir", Path: dir, Err: syscall.EEXIST}
	}
	return k.access(OpMkdir, dir, func() error {
		_, err := k.mkdir(dir, mode)
		return err
	})
}

func (k *kernel) Rmdir(dir string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.access(OpRmdir, dir, func() error { return k.rmdir(dir) })
}

func (k *kernel) changeInode(name string, change func(*inode)) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.access(OpWrite, name, func() error {
		node, err := k.inodeAt(name)
		if err == nil {
			change(node)
			node.changed = time.Now()
		}
		return err
	})
}

func (k *kernel) Chmod(name string, mode fs.FileMode) error {
	return k.changeInode(name, func(node *inode) { node.mode = node.mode&fs.ModeDir | mode })
}

func (k *kernel) Chown(name string, uid uint32) error {
	return k.changeInode(name, func(node *inode) { node.uid = uid })
}

func (k *kernel) Freeze(c cgroupfs.Cgroup) error { return k.writeFreezer(c, "FROZEN", "1") }
func (k *kernel) Thaw(c cgroupfs.Cgroup) error   { return k.writeFreezer(c, "THAWED", "0") }

func (k *kernel) writeFreezer(c cgroupfs.Cgroup, v1, v2 string) error {
	if c.V2 {
		return k.WriteFile(c.File("cgroup.freeze"), v2)
	}
	return k.WriteFile(c.File("freezer.state"), v1)
}

// Open implements [fs.FS] with a snapshot of one file or directory.
func (k *kernel) Open(name string) (fs.File, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.access(OpRead, "/"+name, func() error { return nil }); err != nil {
		return nil, err
	}
	snapshot := fstest.MapFS{}
	content, ok := k.readProc("/" + name)
	if ok {
		snapshot[name] = &fstest.MapFile{Data: []byte(content), Mode: 0o444}
	}
	addDir := func(c *cgroup) { snapshot[c.dir[1:]] = &fstest.MapFile{Mode: c.mode, ModTime: c.changed} }
	addFile := func(c *cgroup, file string) {
		if node, err := k.inodeAt(c.dir + "/" + file); err == nil {
			content, _ := k.read(c, file) // one that can only be written is empty
			snapshot[c.dir[1:]+"/"+file] = &fstest.MapFile{Data: []byte(content), Mode: node.mode, ModTime: node.changed}
		}
	}
	for _, h := range k.hierarchies {
		addDir(h.top)
	}
	c, parent := k.cgroups["/"+name], k.cgroups["/"+path.Dir(name)]
	if c != nil {
		addDir(c)
		for _, child := range c.children {
			addDir(child)
		}
		for _, file := range k.filesOf(c) {
			addFile(c, file)
		}
	} else if parent != nil {
		addFile(parent, path.Base(name))
	}
	return snapshot.Open(name)
}
