// Package cgrouptest has fake cgroup trees, on which cgroupacct and releaseagent
// run their real code without root. Tests of them may run in parallel.
//
// A tree lives in memory and follows the kernel's rules: files appear with their
// directory, a busy cgroup cannot be removed, controllers are handed down, and
// usage adds up. A command given to Step.Start really runs, and Kill really ends
// it, but nothing is measured or limited: the test sets the usage, and
// [Tree.Allows] says what the limits would let through. For a task without
// a command, attach a process from [Tree.Spawn].
package cgrouptest

import (
	"io/fs"
	"slices"
	"testing"

	"github.com/jobstep/jobstep/cgroupacct"
)

// Layout is the way a host mounts its cgroups.
type Layout string

// The layouts, all under /sys/fs/cgroup.
const (
	V1     Layout = "v1"     // memory, "cpu,cpuacct", cpuset, freezer, pids, devices, hugetlb and blkio
	V2     Layout = "v2"     // one unified hierarchy
	Hybrid Layout = "hybrid" // as V1, and "unified" without controllers
)

// Config describes a fake host. It has CPUs 0-3 and memory node 0, huge pages of
// 2 MiB and 1 GiB, and a device at any path in /dev. The caller is in
// /system.slice/manager.service, except in the cpuset hierarchy.
type Config struct {
	Layout Layout // the default is V2
	// NoPeakFile leaves out memory.peak, as Linux before 5.19 does on v2.
	NoPeakFile bool
	// NoKillFile leaves out cgroup.kill, as Linux before 5.14 does.
	NoKillFile bool
	// ReadOnly refuses every change, as an ordinary user finds.
	ReadOnly bool
}

// Tree is a fake host. It is safe for concurrent use. A method that is given a
// task or path that does not exist fails the test.
type Tree struct {
	tb     testing.TB
	kernel *kernel
}

// New returns a tree. When the test ends, it kills the commands still running.
func New(tb testing.TB, cfg Config) *Tree {
	tb.Helper()
	k, err := newKernel(cfg)
	if err != nil {
		tb.Fatalf("cgrouptest: %v", err)
	}
	tb.Cleanup(k.shutDown)
	return &Tree{tb, k}
}

// NewV1 returns a tree with the [V1] layout.
func NewV1(tb testing.TB) *Tree { return New(tb, Config{Layout: V1}) }

// NewV2 returns a tree with the [V2] layout.
func NewV2(tb testing.TB) *Tree { return New(tb, Config{Layout: V2}) }

// Config returns a configuration that opens a node on this tree.
func (t *Tree) Config() cgroupacct.Config { return cgroupacct.Config{FS: t.kernel} }

// FS returns the tree for the FS field of a Config. It can also be read, at
// paths such as "sys/fs/cgroup/cgroup.procs".
func (t *Tree) FS() fs.FS { return t.kernel }

// Cgroups returns the sorted paths of the cgroups that were not there at first.
// Once every node is closed, any that remain are leaks.
func (t *Tree) Cgroups() []string {
	t.kernel.mu.Lock()
	defer t.kernel.mu.Unlock()
	var dirs []string
	for dir, c := range t.kernel.cgroups {
		if !c.builtIn {
			dirs = append(dirs, dir)
		}
	}
	slices.Sort(dirs)
	return dirs
}

// Mkdir makes a cgroup and its parents, as a job or another program would. A new
// v1 cpuset gets its parent's CPUs.
func (t *Tree) Mkdir(dir string) {
	t.tb.Helper()
	t.do(func() error {
		_, err := t.kernel.mkdirAll(dir)
		return err
	})
}

// Op is a kind of access that can be made to fail.
type Op string

// The kinds of access.
const (
	OpRead  Op = "read"  // of a file
	OpWrite Op = "write" // to a file; also chmod and chown
	OpMkdir Op = "mkdir"
	OpRmdir Op = "rmdir"
	OpLock  Op = "flock" // of a mount point; EWOULDBLOCK means that it is held
	OpStart Op = "start" // of a command in a task's directory
)

// Fail makes an access fail with err until restore is called, wherever the end
// of the path matches pattern: "memory.stat", or "step_0/task_*". The syntax is
// that of [path.Match].
func (t *Tree) Fail(op Op, pattern string, err error) (restore func()) {
	t.tb.Helper()
	f := &fault{op, pattern, err}
	t.do(func() error { return t.kernel.addFault(f) })
	return func() {
		t.do(func() error {
			t.kernel.faults = slices.DeleteFunc(t.kernel.faults, func(other *fault) bool { return other == f })
			return nil
		})
	}
}

func (t *Tree) do(change func() error) {
	t.tb.Helper()
	t.kernel.mu.Lock()
	err := change()
	t.kernel.mu.Unlock()
	if err != nil {
		t.tb.Errorf("cgrouptest: %v", err)
	}
}
