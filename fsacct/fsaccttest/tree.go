package fsaccttest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/jobstep/jobstep/fsacct"
)

// Tree is a fake root directory with mounts of one type of file system. Every
// change shows at once and whole, also to a reader in another goroutine. A
// change that cannot be made fails the test.
type Tree struct {
	tb     testing.TB
	root   string
	format format

	mu     sync.Mutex
	mounts []*Mount
	serial int // makes instances, start times and boot ids differ
}

// format writes the kernel's files for one type of file system.
type format interface {
	// publish brings the tree's files up to date with a change of m.
	publish(t *Tree, m *Mount)
}

// Mount is one mount in a [Tree].
type Mount struct {
	tree    *Tree
	name    string
	serial  int
	mounted bool
	*superblock
}

// superblock is what bind mounts share.
type superblock struct {
	instance int
	epoch    int
	age      int // in seconds; it grows with every change
	counters fsacct.Counters
	metadata fsacct.Metadata
	corrupt  bool
}

func newTree(tb testing.TB, f format) *Tree {
	t := &Tree{tb: tb, root: tb.TempDir(), format: f}
	t.boot()
	return t
}

// Root returns the directory that holds proc/ and sys/.
func (t *Tree) Root() string { return t.root }

// Config returns the configuration that makes fsacct read this tree.
func (t *Tree) Config() fsacct.Config { return fsacct.Config{Root: t.root} }

// Mount adds a mount with counters at zero. Its name is a Lustre file system's,
// such as "scratch", or an NFS export, such as "server:/home". One name can be
// mounted twice.
func (t *Tree) Mount(name string) *Mount {
	t.mu.Lock()
	defer t.mu.Unlock()
	serial := t.next()
	return t.attach(name, &superblock{instance: serial, epoch: serial})
}

// Reboot unmounts everything and changes the boot id. A gatherer learns the boot
// id when it is opened, so open a new one afterwards.
func (t *Tree) Reboot() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, m := range slices.Clone(t.mounts) {
		t.detach(m)
	}
	t.boot()
}

// Add adds traffic to the mount's counters.
func (m *Mount) Add(traffic fsacct.Counters) {
	m.change(func() {
		m.counters.Reads += traffic.Reads
		m.counters.ReadBytes += traffic.ReadBytes
		m.counters.Writes += traffic.Writes
		m.counters.WriteBytes += traffic.WriteBytes
	})
}

// AddMetadata adds operations to the mount's counters.
func (m *Mount) AddMetadata(calls fsacct.Metadata) {
	m.change(func() {
		m.metadata.Opens += calls.Opens
		m.metadata.Stats += calls.Stats
		m.metadata.Removes += calls.Removes
		m.metadata.NameChanges += calls.NameChanges
	})
}

// Clear sets the counters to zero, as "lctl set_param llite.*.stats=clear" does.
// For NFS it is a remount that gets the same device number.
func (m *Mount) Clear() {
	m.change(func() {
		m.counters, m.metadata, m.epoch, m.age = fsacct.Counters{}, fsacct.Metadata{}, m.tree.next(), -1
	})
}

// SetMalformed garbles the mount's statistics, or mends them. Traffic that is
// added meanwhile shows once they are mended.
func (m *Mount) SetMalformed(malformed bool) { m.change(func() { m.corrupt = malformed }) }

// Bind makes a bind mount, which shares m's counters and keeps them alive.
func (m *Mount) Bind() *Mount {
	m.tree.mu.Lock()
	defer m.tree.mu.Unlock()
	m.mustBeMounted()
	return m.tree.attach(m.name, m.superblock)
}

// Unmount removes the mount.
func (m *Mount) Unmount() {
	m.tree.mu.Lock()
	defer m.tree.mu.Unlock()
	m.mustBeMounted()
	m.tree.detach(m)
}

func (m *Mount) change(apply func()) {
	m.tree.mu.Lock()
	defer m.tree.mu.Unlock()
	m.mustBeMounted()
	apply()
	m.age++
	m.tree.format.publish(m.tree, m)
}

func (m *Mount) mustBeMounted() {
	if !m.mounted {
		m.tree.tb.Fatalf("fsaccttest: %s is not mounted", m.name)
	}
}

func (t *Tree) attach(name string, sb *superblock) *Mount {
	m := &Mount{tree: t, name: name, serial: t.next(), mounted: true, superblock: sb}
	t.mounts = append(t.mounts, m)
	t.format.publish(t, m)
	return m
}

func (t *Tree) detach(m *Mount) {
	m.mounted = false
	t.mounts = slices.DeleteFunc(t.mounts, func(other *Mount) bool { return other == m })
	t.format.publish(t, m)
}

func (t *Tree) next() int {
	t.serial++
	return t.serial
}

func (t *Tree) boot() {
	t.write("proc/sys/kernel/random/boot_id", fmt.Sprintf("00000000-0000-4000-8000-%012x\n", t.next()))
}

func (t *Tree) path(name string) string { return filepath.Join(t.root, name) }

// write replaces a file by rename, so that no reader sees part of it.
func (t *Tree) write(name, text string) {
	t.must(os.MkdirAll(filepath.Dir(t.path(name)), 0o755))
	t.must(os.WriteFile(t.path("incoming"), []byte(text), 0o644))
	t.must(os.Rename(t.path("incoming"), t.path(name)))
}

func (t *Tree) must(err error) {
	if err != nil {
		t.tb.Fatalf("fsaccttest: %v", err)
	}
}
