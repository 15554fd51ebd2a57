// Package filemontest has a fake file system for testing code that uses filemon.
//
// Inside [testing/synctest.Test], a sensor on it runs in virtual time, so a
// test of a stall that takes hours returns at once.
package filemontest

import (
	"fmt"
	"io/fs"
	"maps"
	"path"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/jobstep/jobstep/filemon"
)

// FS is a [filemon.FS] that holds attributes and no data. It has neither
// directories, links nor permissions: any absolute path can name a file.
// It is safe for concurrent use.
type FS struct {
	t testing.TB

	mu     sync.Mutex
	files  map[string]filemon.FileState
	faults map[string]error
	mounts []*mount
	kernel fstest.MapFS // replaced, never changed
	inodes uint64
	skew   time.Duration
}

type mount struct {
	filemon.Mount
	hung chan struct{} // closed when the mount answers again; nil while it does
}

// New returns an empty file system with one mount, "/". Under synctest, call it
// inside the bubble. When the test ends, hung mounts answer again.
func New(t testing.TB) *FS {
	f := &FS{t: t, files: make(map[string]filemon.FileState), faults: make(map[string]error)}
	f.AddMount("/")
	t.Cleanup(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, m := range f.mounts {
			m.answer()
		}
	})
	return f
}

// Config returns the configuration of a sensor that looks at f.
func (f *FS) Config() filemon.Config { return filemon.Config{FS: f, KernelFiles: kernelFiles{f}} }

// Append adds n bytes to a file, which it creates if need be, and sets its
// modification time.
func (f *FS) Append(name string, n int64) {
	f.change(name, true, func(file *filemon.FileState, now time.Time) {
		file.Size += n
		file.ModTime = now
	})
}

// Truncate sets the size and the modification time of a file that exists.
func (f *FS) Truncate(name string, size int64) {
	f.t.Helper()
	f.change(name, false, func(file *filemon.FileState, now time.Time) { file.Size, file.ModTime = size, now })
}

// Read sets the access time of a file that exists, if its mount keeps it.
func (f *FS) Read(name string) {
	f.t.Helper()
	f.change(name, false, func(file *filemon.FileState, now time.Time) {
		if !f.mountOf(name).LazyAccessTime {
			file.AccessTime = now
		}
	})
}

// Remove deletes a file, if it exists.
func (f *FS) Remove(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.files, path.Clean(name))
}

// Rename moves a file that exists, over any that is at the new path.
func (f *FS) Rename(from, to string) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	file, ok := f.files[path.Clean(from)]
	if !ok {
		f.t.Errorf("filemontest: no file %q to rename", from)
		return
	}
	delete(f.files, path.Clean(from))
	f.files[path.Clean(to)] = file
}

// Fail makes Stat of a path return err, until it is called with nil.
func (f *FS) Fail(name string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.faults[path.Clean(name)] = err
}

// StepClock moves the clock that stamps the files, as if the server's were set.
func (f *FS) StepClock(by time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.skew += by
}

// AddMount makes the paths from dir down a mount of their own.
func (f *FS) AddMount(dir string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.mounts = append(f.mounts, &mount{Mount: filemon.Mount{ID: len(f.mounts), Point: path.Clean(dir)}})
}

// SetLustreTarget makes the mount that holds name a Lustre file system, and sets
// the client's view of one of its OSTs: "FULL" for one that serves, or for
// instance "DISCONN" or "DISCONN\tDEACTIVATED". Stat answers whatever the state,
// as it does from a client's cache.
func (f *FS) SetLustreTarget(name string, index int, state string) {
	f.setTargetFile(name, index, "ost_server_uuid", fmt.Sprintf("fs%d-OST%04x_UUID\t%s\n", f.Mount(name).ID, index, state))
}

// SetLustreRequests says how many requests are in flight to an OST that
// [FS.SetLustreTarget] has made, and how many it has completed in all. An OST that
// sits on a request has some in flight, and a total that stands still.
func (f *FS) SetLustreRequests(name string, index, inFlight, completed int) {
	f.setTargetFile(name, index, "import", fmt.Sprintf("import:\n    rpcs:\n       inflight: %d\n", inFlight))
	f.setTargetFile(name, index, "stats", fmt.Sprintf("ost_read %d samples [usecs]\n", completed))
}

func (f *FS) setTargetFile(name string, index int, file, text string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := f.mountOf(name)
	m.Lustre = fmt.Sprintf("fs%d", m.ID)
	kernel := fstest.MapFS{}
	maps.Copy(kernel, f.kernel)
	kernel[fmt.Sprintf("proc/fs/lustre/osc/%s-OST%04x-osc-ffff888004c31000/%s", m.Lustre, index, file)] = &fstest.MapFile{Data: []byte(text)}
	f.kernel = kernel
}

type kernelFiles struct{ *FS }

func (k kernelFiles) Open(name string) (fs.File, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.kernel.Open(name)
}

// NoAccessTime makes the mount that holds name act as if mounted with noatime.
func (f *FS) NoAccessTime(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.mountOf(name).LazyAccessTime = true
}

// Hang makes Stat block on the mount that holds name, until Answer.
func (f *FS) Hang(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := f.mountOf(name)
	if m.hung == nil {
		m.hung = make(chan struct{})
	}
}

// Answer undoes Hang, and lets the blocked calls return.
func (f *FS) Answer(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.mountOf(name).answer()
}

// Mount implements [filemon.FS].
func (f *FS) Mount(name string) filemon.Mount {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.mountOf(name).Mount
}

// Stat implements [filemon.FS].
func (f *FS) Stat(name string, _ filemon.StatOptions) (filemon.FileState, error) {
	name = path.Clean(name)
	f.mu.Lock()
	defer f.mu.Unlock()
	hung := f.mountOf(name).hung
	if hung != nil {
		f.mu.Unlock()
		<-hung
		f.mu.Lock()
	}
	if err := f.faults[name]; err != nil {
		return filemon.FileState{}, err
	}
	file, ok := f.files[name]
	if !ok {
		return filemon.FileState{}, syscall.ENOENT
	}
	return file, nil
}

func (f *FS) change(name string, create bool, edit func(file *filemon.FileState, now time.Time)) {
	f.t.Helper()
	name = path.Clean(name)
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now().Add(f.skew).Round(0)
	file, ok := f.files[name]
	if !ok {
		if !create {
			f.t.Errorf("filemontest: no file %q; Append creates one", name)
			return
		}
		f.inodes++
		file = filemon.FileState{Inode: f.inodes, BirthTime: now, AccessTime: now}
	}
	edit(&file, now)
	f.files[name] = file
}

func (f *FS) mountOf(name string) *mount {
	name = path.Clean(name) + "/"
	best := f.mounts[0]
	for _, m := range f.mounts {
		if len(m.Point) >= len(best.Point) && strings.HasPrefix(name, strings.TrimSuffix(m.Point, "/")+"/") {
			best = m
		}
	}
	return best
}

func (m *mount) answer() {
	if m.hung != nil {
		close(m.hung)
		m.hung = nil
	}
}
