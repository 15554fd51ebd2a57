package fsacct

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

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

	// Open files pin Lustre's kernel module, so a node that runs no step lets
	// go of them.
	idleRelease   = 2 * time.Minute
	maxHeldMounts = 64
)

// OpenLustre returns the Gatherer for Lustre 1.8 and later, which counts read
// and write calls on the client, cache hits included. Errors match
// [ErrNoFileSystem], [ErrNoDebugfs] or [fs.ErrPermission].
func OpenLustre(cfg Config) (*Gatherer, error) {
	reader := &lustreReader{
		cfg:     cfg,
		dirs:    [2]lustreDir{{path: newCPath(cfg.path(lustreDebugfsDir))}, {path: newCPath(cfg.path(lustreProcDir))}},
		known:   map[string]*lustreMount{},
		dirents: make([]byte, 4096),
		text:    make([]byte, 4096),
	}
	return OpenGatherer(context.Background(), "lustre", reader, cfg)
}

type lustreReader struct {
	cfg    Config
	closed atomic.Bool

	mu            sync.Mutex
	idle          *time.Timer // releases the descriptors
	dirs          [2]lustreDir
	known         map[string]*lustreMount // by directory name
	round         uint64
	dirents, text []byte
}

// lustreDir is one of the places where mounts are listed.
type lustreDir struct {
	path cPath
	file heldFile
}

// lustreMount keeps what a reading of a mount needs, so that it makes nothing.
type lustreMount struct {
	id, fsName string
	statsPath  cPath // relative to the llite directory
	stats      heldFile
	parent     fileID // the directory in which stats was last looked for
	round      uint64 // in which it was last listed
	position   int    // in that round's list
}

func (r *lustreReader) ReadMounts(_ context.Context, mounts []Mount) ([]Mount, error) {
	r.mu.Lock()
	defer r.unlock()
	if r.idle == nil {
		r.idle = time.AfterFunc(idleRelease, func() {
			r.mu.Lock()
			defer r.unlock()
			r.release()
		})
	}
	r.idle.Reset(idleRelease)

	r.round++
	before := len(mounts)
	var errs [len(r.dirs)]error
	for i := range r.dirs {
		var partial bool
		if mounts, partial, errs[i] = r.readDir(&r.dirs[i], mounts); partial {
			r.release()
			return mounts[:before], &fs.PathError{Op: "list", Path: r.dirs[i].path.String(), Err: errs[i]}
		}
	}
	listed := mounts[before:]
	if len(r.known) > len(listed) {
		for name, m := range r.known {
			if m.round != r.round {
				m.stats.close()
				delete(r.known, name)
			}
		}
	}
	if slices.ContainsFunc(listed, func(m Mount) bool { return !errors.Is(m.Err, fs.ErrNotExist) }) {
		return mounts, nil
	}
	r.release()
	if err := r.diagnose(errs[0], errs[1]); err != nil {
		return mounts[:before], err
	}
	return mounts, nil
}

// Close does not wait for a reading under way, which releases as it ends.
func (r *lustreReader) Close() error {
	r.closed.Store(true)
	r.releaseIfClosed()
	return nil
}

func (r *lustreReader) unlock() {
	r.mu.Unlock()
	r.releaseIfClosed()
}

func (r *lustreReader) releaseIfClosed() {
	if r.closed.Load() && r.mu.TryLock() {
		defer r.mu.Unlock()
		r.release()
	}
}

func (r *lustreReader) release() {
	if r.idle != nil {
		r.idle.Stop()
	}
	for i := range r.dirs {
		r.dirs[i].file.close()
	}
	for _, m := range r.known {
		m.stats.close()
	}
}

// readDir reads the mounts in one location. partial is true if it is there but
// not all of them could be listed.
func (r *lustreReader) readDir(d *lustreDir, mounts []Mount) (_ []Mount, partial bool, err error) {
	dir, err := d.file.open(unix.AT_FDCWD, d.path, unix.O_DIRECTORY, false)
	if err != nil {
		return mounts, !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) && !errors.Is(err, fs.ErrPermission), err
	}
	err = eachSubdirectory(dir, r.dirents, func(name []byte, inode uint64) {
		m := r.mountNamed(name)
		if m.round != r.round {
			m.round, m.position = r.round, len(mounts)
			mounts = append(mounts, Mount{})
		} else if !errors.Is(mounts[m.position].Err, fs.ErrNotExist) {
			return // the other location has its counters
		}
		parent := d.file.id
		parent.inode = inode
		wasHeld, sameParent := m.stats.held, inode != 0 && parent == m.parent
		m.parent = parent
		stats, err := r.readStats(dir, m, sameParent)
		if err != nil && wasHeld {
			m.stats.close()
			stats, err = r.readStats(dir, m, false)
		}
		if err != nil || len(mounts) > maxHeldMounts {
			m.stats.close()
		}
		if err != nil {
			err = adviseOnPermission(&fs.PathError{Op: "read", Path: d.path.String() + "/" + m.statsPath.String(), Err: err})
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
	m := &lustreMount{id: id, fsName: id, statsPath: newCPath(id + "/stats")}
	if dash := strings.LastIndexByte(id, '-'); dash > 0 {
		m.fsName = id[:dash]
	}
	r.known[id] = m
	return m
}

// readStats reads until it has both byte counters, or to the end. The size that
// the kernel gives for the file means nothing.
func (r *lustreReader) readStats(dir int, m *lustreMount, sameParent bool) (lustreStats, error) {
	fd, err := m.stats.open(dir, m.statsPath, 0, sameParent)
	if err != nil {
		return lustreStats{}, err
	}
	for size, room := 0, firstStatsRead; size <= maxStatsSize; room = len(r.text) {
		n, err := unix.Pread(fd, r.text[size:room], int64(size))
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
func (r *lustreReader) diagnose(debugfsErr, procErr error) error {
	debugfs, proc, sysfs := r.dirs[0].path.String(), r.dirs[1].path.String(), r.cfg.path(lustreSysfsDir)
	inSysfs, sysfsErr := os.ReadDir(sysfs)
	loaded := procErr == nil || sysfsErr == nil ||
		exists(r.cfg.path("sys/fs/lustre")) || exists(r.cfg.path("proc/fs/lustre")) || exists(r.cfg.path("sys/kernel/debug/lustre"))
	switch {
	case errors.Is(procErr, fs.ErrPermission):
		return adviseOnPermission(&fs.PathError{Op: "open", Path: proc, Err: procErr})
	case debugfsErr == nil:
		return nil
	case errors.Is(debugfsErr, fs.ErrPermission) && (loaded || !exists(r.cfg.path("sys/fs"))):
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
