package probes

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// format is the version of a set's names and layouts.
type format int

const (
	trafficOnlyFormat format = 1
	currentFormat     format = 2
)

// place tells the sets apart: by where in the cgroup tree their steps are, and
// by their format.
type place struct {
	format  format
	version int // 1 for the memory hierarchy, 2 for the unified one
	depth   int // the root's is 0
}

const setNameFormat = "format%d_v%d_depth%d"

func (p place) setName() string { return fmt.Sprintf(setNameFormat, p.format, p.version, p.depth) }

func parseSetName(name string) (p place, ok bool) {
	_, err := fmt.Sscanf(name, setNameFormat, &p.format, &p.version, &p.depth)
	known := p.format == trafficOnlyFormat || p.format == currentFormat
	return p, err == nil && known && name == p.setName()
}

// locate returns the place and the id of a cgroup. dir has no symbolic links.
func locate(dir string) (at place, id uint64, err error) {
	at.format = currentFormat
	switch fileSystemMagic(dir) {
	case unix.CGROUP2_SUPER_MAGIC:
		at.version = 2
	case unix.CGROUP_SUPER_MAGIC:
		at.version = 1
	default:
		return place{}, 0, fmt.Errorf("%s is not a cgroup", dir)
	}
	const rootID = 1
	var own unix.Stat_t
	if err := unix.Stat(dir, &own); err != nil {
		return place{}, 0, &fs.PathError{Op: "stat", Path: dir, Err: err}
	}
	for path, ancestor := dir, own; ancestor.Ino != rootID; at.depth++ {
		path = filepath.Dir(path)
		if err := unix.Stat(path, &ancestor); err != nil {
			return place{}, 0, &fs.PathError{Op: "stat", Path: path, Err: err}
		}
		if ancestor.Dev != own.Dev || path == "/" {
			return place{}, 0, fmt.Errorf("the ancestors of %s are hidden; run in the host's cgroup namespace: %w", dir, errors.ErrUnsupported)
		}
	}
	return at, own.Ino, nil
}

// cgroupIsGone is false if in doubt, as for a sweep in a container that cannot
// see the hierarchy.
func cgroupIsGone(dir string, at place, id uint64) bool {
	var stat unix.Stat_t
	err := unix.Stat(dir, &stat)
	if err == nil && stat.Ino == id {
		return false
	}
	if ignoreAbsent(err) != nil {
		return false
	}
	root := dir
	for range at.depth {
		root = filepath.Dir(root)
	}
	seen, _, err := locate(root)
	return err == nil && seen.version == at.version && seen.depth == 0
}

// fileSystemMagic returns 0 for a path that cannot be reached.
func fileSystemMagic(path string) uint32 {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return 0
	}
	return uint32(stat.Type)
}
