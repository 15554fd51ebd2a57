package fsacct

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	lustreDebugfsDir = "sys/kernel/debug/lustre/llite" // from 2.12
	lustreProcDir    = "proc/fs/lustre/llite"          // up to 2.11
	lustreSysfsDir   = "sys/fs/lustre/llite"           // lists the mounts, but has no counters

	// The kernel formats only as many lines as a read has room for, and those
	// that count bytes come first.
	firstStatsRead = 512
	maxStatsSize   = 1 << 20
)

// OpenLustre returns the Gatherer for Lustre 1.8 and later, which counts read
// and write calls on the client, cache hits included. Errors match
// [ErrNoFileSystem], [ErrNoDebugfs] or [fs.ErrPermission].
func OpenLustre(cfg Config) (*Gatherer, error) {
	reader := &lustreReader{
		cfg:     cfg,
		dirs:    [2]cPath{newCPath(cfg.path(lustreDebugfsDir)), newCPath(cfg.path(lustreProcDir))},
		known:   map[string]*lustreMount{},
		dirents: make([]byte, 4096),
		text:    make([]byte, 4096),
	}
	return OpenGatherer(context.Background(), "lustre", reader, cfg)
}

// lustreReader holds no descriptor between readings: one would pin the Lustre
// module, and keep debugfs from being unmounted.
type lustreReader struct {
	cfg           Config
	dirs          [2]cPath
	known         map[string]*lustreMount // by directory name
	round         uint64
	dirents, text []byte
}

// lustreMount keeps the strings of a mount, so that a reading makes none.
type lustreMount struct {
	id, fsName string
	stats      cPath  // relative to the llite directory
	round      uint64 // in which it was last listed
	position   int    // in that round's list
}

func (r *lustreReader) ReadMounts(_ context.Context, mounts []Mount) ([]Mount, error) {
	r.round++
	before := len(mounts)
	var errs [len(r.dirs)]error
	for i, dir := range r.dirs {
		var partial bool
		if mounts, partial, errs[i] = r.readDir(dir, mounts); partial {
			return mounts[:before], &fs.PathError{Op: "list", Path: dir.String(), Err: errs[i]}
		}
	}
	listed := mounts[before:]
	if len(r.known) > len(listed) {
		for name, m := range r.known {
			if m.round != r.round {
				delete(r.known, name)
			}
		}
	}
	if slices.ContainsFunc(listed, func(m Mount) bool { return !errors.Is(m.Err, fs.ErrNotExist) }) {
		return mounts, nil
	}
	if err := r.diagnose(errs[0], errs[1], len(listed)); err != nil {
		return mounts[:before], err
	}
	return mounts, nil
}

// readDir reads the mounts in one location. partial is true if it is there but
// not all of them could be listed.
func (r *lustreReader) readDir(path cPath, mounts []Mount) (_ []Mount, partial bool, err error) {
	dir, err := openAt(unix.AT_FDCWD, path, unix.O_DIRECTORY)
	if err != nil {
		return mounts, !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) && !errors.Is(err, fs.ErrPermission), err
	}
	defer unix.Close(dir)
	err = eachSubdirectory(dir, r.dirents, func(name []byte) {
		m := r.mountNamed(name)
		if m.round != r.round {
			m.round, m.position = r.round, len(mounts)
			mounts = append(mounts, Mount{})
		} else if !errors.Is(mounts[m.position].Err, fs.ErrNotExist) {
			return // the other location has its counters
		}
		stats, err := r.readStats(dir, m.stats)
		if err != nil {
			err = adviseOnPermission(&fs.PathError{Op: "read", Path: path.String() + "/" + m.stats.String(), Err: err})
		}
		mounts[m.position] = Mount{ID: m.id, Name: m.fsName, Counters: stats.counters, Epoch: stats.epoch, Err: err}
	})
	return mounts, err != nil, err
}

// mountNamed knows a directory "<fsname>-<instance>". The fsname may hold dashes.
func (r *lustreReader) mountNamed(name []byte) *lustreMount {
	if m, ok := r.known[string(name)]; ok {
		return m
	}
	id := string(name)
	m := &lustreMount{id: id, fsName: id, stats: newCPath(id + "/stats")}
	if dash := strings.LastIndexByte(id, '-'); dash > 0 {
		m.fsName = id[:dash]
	}
	r.known[id] = m
	return m
}

// readStats reads until it has both byte counters, or to the end. The size that
// the kernel gives for the file means nothing.
func (r *lustreReader) readStats(dir int, path cPath) (lustreStats, error) {
	fd, err := openAt(dir, path, 0)
	if err != nil {
		return lustreStats{}, err
	}
	defer unix.Close(fd)
	for size, room := 0, firstStatsRead; size <= maxStatsSize; room = len(r.text) {
		n, err := unix.Read(fd, r.text[size:room])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return lustreStats{}, err
		}
		size += n
		if stats, done, err := parseLustreStats(r.text[:size], n == 0); done {
			return stats, err
		}
		if size == len(r.text) {
			r.text = append(r.text, make([]byte, size)...)
		}
	}
	return lustreStats{}, fmt.Errorf("%w: larger than %d MiB", ErrMalformed, maxStatsSize>>20)
}

// diagnose says why no stats file was found, given the errors from opening the
// two locations. It returns nil if the list of mounts is right as it is.
func (r *lustreReader) diagnose(debugfsErr, procErr error, listed int) error {
	debugfs, proc, sysfs := r.dirs[0].String(), r.dirs[1].String(), r.cfg.path(lustreSysfsDir)
	inSysfs, sysfsErr := os.ReadDir(sysfs)
	mounted := listed > 0 || slices.ContainsFunc(inSysfs, fs.DirEntry.IsDir)
	loaded := procErr == nil || sysfsErr == nil ||
		exists(r.cfg.path("sys/fs/lustre")) || exists(r.cfg.path("proc/fs/lustre")) || exists(r.cfg.path("sys/kernel/debug/lustre"))
	switch {
	case errors.Is(procErr, fs.ErrPermission):
		return adviseOnPermission(&fs.PathError{Op: "open", Path: proc, Err: procErr})
	case debugfsErr == nil:
		return nil
	case errors.Is(debugfsErr, fs.ErrPermission) && (mounted || loaded || !exists(r.cfg.path("sys/fs"))):
		// Debugfs is closed to users on every host, so only sys/fs can tell
		// that there is no Lustre behind it.
		return adviseOnPermission(&fs.PathError{Op: "open", Path: debugfs, Err: debugfsErr})
	case slices.ContainsFunc(inSysfs, fs.DirEntry.IsDir):
		return fmt.Errorf("%w: %s lists mounts, but there is no %s; run \"mount -t debugfs none /sys/kernel/debug\"", ErrNoDebugfs, sysfs, debugfs)
	case loaded:
		return nil
	}
	return fmt.Errorf("%w: no Lustre client in %s or %s", ErrNoFileSystem, debugfs, proc)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func adviseOnPermission(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run as root or with CAP_DAC_READ_SEARCH", err)
	}
	return err
}
