package fsacct

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// filterFiles each hold an id. While one is not 0, a mount counts only the calls
// of the processes with that id, and its stats file shows no sign of it.
var filterFiles = [...]string{"stats_track_pid", "stats_track_ppid", "stats_track_gid"}

// mountFilter is what was last seen of one mount's filterFiles.
type mountFilter struct {
	dirs    [2]cPath // in sysfs and, for old releases, in /proc
	active  bool
	version uint64 // of the filterWatch, when the files were read; 0 to read them again
}

// filterWatch tells by inotify when any mount's settings are written to. Reading
// the three files of each mount every time would double the cost of a sample.
type filterWatch struct {
	fd      int
	held    bool
	version uint64 // rises when something may have changed
}

// poll takes in the changes since the last call. scratch is overwritten.
func (w *filterWatch) poll(scratch []byte) {
	if !w.held {
		fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
		w.fd, w.held = fd, err == nil
		w.version++
		return
	}
	for {
		_, err := unix.Read(w.fd, scratch)
		if err == unix.EAGAIN {
			return
		}
		w.version++
		if err != nil {
			return
		}
	}
}

// isActive reads the mount's files only if they may have changed.
func (w *filterWatch) isActive(f *mountFilter) bool {
	if f.version == w.version {
		return f.active
	}
	f.active = false
	for _, dir := range f.dirs {
		if isAbsent(unix.AT_FDCWD, dir) {
			continue
		}
		if w.watch(dir.String()) {
			f.version = w.version
		}
		f.active = f.active || hasActiveFilter(dir.String())
	}
	return f.active
}

func (w *filterWatch) watch(dir string) bool {
	if !w.held {
		return false
	}
	const changes = unix.IN_MODIFY | unix.IN_MOVE | unix.IN_DELETE | unix.IN_MOVE_SELF
	_, err := unix.InotifyAddWatch(w.fd, dir, changes)
	return err == nil
}

func (w *filterWatch) close() {
	if w.held {
		_ = unix.Close(w.fd) // it was only read
		w.held = false
	}
}

// hasActiveFilter reads files that say "1234", "0 (all)" or "untracked".
func hasActiveFilter(dir string) bool {
	for _, name := range filterFiles {
		text, _ := os.ReadFile(filepath.Join(dir, name)) // one that is absent filters nothing
		first, _ := cutField(bytes.TrimSpace(kerneltext.Clean(text)))
		if id, err := strconv.Atoi(string(first)); err == nil && id != 0 {
			return true
		}
	}
	return false
}
