package fsacct

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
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

	maxStatsSize = 1 << 20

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
		cfg:        cfg,
		dirs:       [2]lustreDir{{path: newCPath(cfg.path(lustreDebugfsDir))}, {path: newCPath(cfg.path(lustreProcDir))}},
		targetDirs: [2]lustreDir{{path: newCPath(cfg.path(targetsDebugfsDir))}, {path: newCPath(cfg.path(targetsProcDir))}},
		known:      map[string]*lustreMount{},
		dirents:    make([]byte, 4096),
		text:       make([]byte, 4096),
	}
	return OpenGatherer(context.Background(), "lustre", reader, cfg)
}

// lustreReader keeps files open between readings. mu guards everything below it.
// Close must not wait for a reading that hangs, so it only sets closed, and
// whoever unlocks mu after that releases the files.
type lustreReader struct {
	cfg    Config
	closed atomic.Bool

	mu            sync.Mutex
	idle          *time.Timer // releases the descriptors
	dirs          [2]lustreDir
	targetDirs    [2]lustreDir
	known         map[string]*lustreMount // by directory name
	filters       filterWatch
	round         uint64 // counts the readings
	dirents, text []byte
	name          []byte // room to put a name or a path together
}

// lustreDir is one of the places where mounts or targets are listed.
type lustreDir struct {
	path cPath
	file heldFile
}

// lustreMount keeps what a reading of a mount needs, so that it allocates nothing.
type lustreMount struct {
	id, fsName   string
	statsPath    cPath // relative to the llite directory
	stats        heldFile
	filter       mountFilter
	parent       fileID // the directory in which stats was last looked for
	round        uint64 // in which it was last listed
	position     int    // in that round's list
	targetFailed uint64 // the latest round in which one of its targets could not be read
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
	r.filters.poll(r.text)
	before := len(mounts)
	var errs [len(r.dirs)]error
	for i := range r.dirs {
		var partial bool
		mounts, partial, errs[i] = r.readDir(&r.dirs[i], mounts)
		if partial {
			r.release()
			return mounts[:before], &fs.PathError{Op: "list", Path: r.dirs[i].path.String(), Err: errs[i]}
		}
	}
	listed := mounts[before:]
	if len(r.known) > len(listed) {
		r.forgetUnlisted()
	}
	for i := range listed {
		if !errors.Is(listed[i].Err, fs.ErrNotExist) {
			r.addNetworkBytes(mounts)
			return mounts, nil // there is a stats file
		}
	}
	r.release()
	if err := r.diagnose(errs[0], errs[1]); err != nil {
		return mounts[:before], err
	}
	return mounts, nil
}

func (*lustreReader) readsMetadata() {}

func (r *lustreReader) forgetUnlisted() {
	for name, m := range r.known {
		if m.round != r.round {
			m.stats.close()
			delete(r.known, name)
		}
	}
	r.filters.close() // or their watches would pile up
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
	if !r.closed.Load() {
		return
	}
	if locked := r.mu.TryLock(); locked {
		defer r.mu.Unlock()
		r.release()
	}
}

func (r *lustreReader) release() {
	if r.idle != nil {
		r.idle.Stop()
	}
	r.filters.close()
	for i := range r.dirs {
		r.dirs[i].file.close()
		r.targetDirs[i].file.close()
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
		outOfSight := d.file.absent || errors.Is(err, unix.ENOTDIR) || errors.Is(err, fs.ErrPermission)
		return mounts, !outOfSight, err
	}
	err = eachSubdirectory(dir, r.dirents, func(name []byte, inode uint64) {
		m := r.mountNamed(name)
		if m.round != r.round {
			m.round, m.position = r.round, len(mounts)
			mounts = append(mounts, Mount{})
		} else if !errors.Is(mounts[m.position].Err, fs.ErrNotExist) {
			return // the other location has its counters
		}
		r.readMount(d, dir, inode, m, &mounts[m.position])
		if len(mounts) > maxHeldMounts {
			m.stats.close()
		}
	})
	return mounts, err != nil, err
}

// readMount reads the mount whose directory in d has the given inode, or 0 if unknown.
func (r *lustreReader) readMount(d *lustreDir, dir int, inode uint64, m *lustreMount, into *Mount) {
	parent := d.file.id
	parent.inode = inode
	sameParent := inode != 0 && parent == m.parent
	m.parent = parent
	if !sameParent {
		m.filter.version = 0 // a new mount may have the old one's name
	}

	wasHeld := m.stats.held
	stats, err := r.readStats(dir, m, sameParent)
	if err != nil && wasHeld {
		m.stats.close()
		stats, err = r.readStats(dir, m, false)
	}
	*into = Mount{ID: m.id, Name: m.fsName}
	if err != nil {
		m.stats.close()
		into.Err = r.advise(&fs.PathError{Op: "read", Path: d.path.String() + "/" + m.statsPath.String(), Err: err})
		return
	}
	into.Counters, into.metadata, into.Epoch = stats.counters, stats.metadata, stats.epoch
	if stats.timedWrites > stats.counters.Writes {
		into.Counters.Writes = stats.timedWrites
		into.skippedWrites = stats.timedWrites - stats.counters.Writes
	}
	into.filtered = r.filters.isActive(&m.filter)
}

// mountNamed knows a directory "<fsname>-<instance>". The fsname may hold dashes.
func (r *lustreReader) mountNamed(name []byte) *lustreMount {
	if m, ok := r.known[string(name)]; ok {
		return m
	}
	id := string(name)
	m := &lustreMount{id: id, fsName: id, statsPath: newCPath(id + "/stats")}
	for i, dir := range [...]string{lustreSysfsDir, lustreProcDir} {
		m.filter.dirs[i] = newCPath(filepath.Join(r.cfg.path(dir), id))
	}
	if dash := strings.LastIndexByte(id, '-'); dash > 0 {
		m.fsName = id[:dash]
	}
	r.known[id] = m
	return m
}

func (r *lustreReader) readStats(dir int, m *lustreMount, sameParent bool) (lustreStats, error) {
	fd, err := m.stats.open(dir, m.statsPath, 0, sameParent)
	if err != nil {
		return lustreStats{}, err
	}
	return r.readOpenStats(fd)
}

// readOpenStats reads until it has the lines that it needs, or to the end. The size
// that the kernel gives for the file means nothing.
func (r *lustreReader) readOpenStats(fd int) (lustreStats, error) {
	for size := 0; size <= maxStatsSize; {
		n, err := unix.Pread(fd, r.text[size:], int64(size))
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
