package cgroupfs

import (
	"context"
	"errors"
	"io/fs"
	"syscall"
)

// A job may nest its own cgroups thousands deep, under names of thousands of
// bytes. Paths would then cost the square of that, in time and in memory. So
// whatever goes inside a task moves a Cursor instead: one descriptor and a few
// system calls for each cgroup, and no memory but the names.

// Cursor stands in one cgroup. Each name is that of a file or child there.
type Cursor interface {
	ReadFile(name string) ([]byte, error)
	WriteFile(name, data string) error
	Subdirs() ([]string, error)
	Rmdir(name string) error
	Chmod(name string, mode fs.FileMode) error
	// Down moves to a child, or stays if it fails.
	Down(name string) error
	// Up undoes a Down, even if the child has been removed.
	Up() error
	// Dir is for messages: the middle of a long path is left out.
	Dir() string
	Close()
}

// Walk visits dir and every cgroup below it, each before its children. What
// vanishes meanwhile is passed over. visit may end the walk with [fs.SkipAll].
func Walk(sys Files, dir string, visit func(Cursor) error) error {
	err := walker{
		enter:   visit,
		descend: Cursor.Down,
		leave:   func(Cursor, string) error { return nil },
	}.walk(sys, dir)
	if errors.Is(err, fs.SkipAll) {
		return nil
	}
	return err
}

// RemoveBelow removes every cgroup below dir. It fails with EBUSY at the first
// one that has a process. It needs no [Lock] if dir is a claimed step, or a
// job's own.
func RemoveBelow(ctx context.Context, sys Files, dir string) error {
	return walker{
		enter: func(Cursor) error { return nil },
		descend: func(c Cursor, child string) error {
			if err := ctx.Err(); err != nil {
				return err
			}
			// Nearly every cgroup is a leaf, for which one call is enough.
			err := c.Rmdir(child)
			if err == nil {
				return fs.ErrNotExist // so there is nothing to go into
			}
			if !errors.Is(err, syscall.EBUSY) {
				return err
			}
			// A job of the manager's own user can shut it out, unless that is root.
			_ = c.Chmod(child, 0o755)
			return c.Down(child)
		},
		leave: Cursor.Rmdir,
	}.walk(sys, dir)
}

// RemoveTree is [RemoveBelow] and then the removal of dir.
func RemoveTree(ctx context.Context, sys Files, dir string) error {
	if err := RemoveBelow(ctx, sys, dir); err != nil {
		return err
	}
	return IgnoreGone(sys.Rmdir(dir))
}

// walker says what to do on the way. An error that [IsGone] skips one cgroup.
type walker struct {
	enter   func(Cursor) error                // in each cgroup, before it is listed
	descend func(c Cursor, name string) error // moves c to a child
	leave   func(c Cursor, name string) error // back in the parent
}

// walk does not recurse, because a goroutine's stack has a limit too.
func (w walker) walk(sys Files, dir string) error {
	c, err := sys.OpenCursor(dir)
	if err != nil {
		return IgnoreGone(err)
	}
	defer c.Close()
	type level struct {
		name    string
		pending []string // its children that are still to come
	}
	children, err := w.list(c)
	levels := []level{{pending: children}}
	for err == nil {
		current := &levels[len(levels)-1]
		if len(current.pending) > 0 {
			name := current.pending[0]
			current.pending = current.pending[1:]
			if err := w.descend(c, name); IsGone(err) {
				continue
			} else if err != nil {
				return err
			}
			children, err = w.list(c)
			levels = append(levels, level{name, children})
			continue
		}
		if len(levels) == 1 {
			return nil
		}
		if err := c.Up(); err != nil {
			return err
		}
		err = IgnoreGone(w.leave(c, current.name))
		levels = levels[:len(levels)-1]
	}
	return err
}

func (w walker) list(c Cursor) ([]string, error) {
	if err := IgnoreGone(w.enter(c)); err != nil {
		return nil, err
	}
	names, err := c.Subdirs()
	return names, IgnoreGone(err)
}
