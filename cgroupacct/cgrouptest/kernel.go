package cgrouptest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep"
	kernelapi "github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/proctree"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const (
	mountRoot = "/sys/fs/cgroup"
	ownCgroup = "/system.slice/manager.service"
)

// kernel is the fake's state, and a [cgroupfs.System]. Its exported methods
// take mu; the others need it.
type kernel struct {
	cfg      Config
	commands *proctree.Table

	mu          sync.Mutex
	hierarchies []*hierarchy // memory first
	controllers []controller
	cgroups     map[string]*cgroup // by path
	steps       map[jobstep.StepID][]*cgroup
	processes   map[int]*process
	running     map[*process]bool   // those that are real commands
	expected    map[string]expected // by their first cgroup
	signals     map[int][]syscall.Signal
	faults      []*fault
	flocks      map[string]*flock // by directory
	byteLocks   map[lockedByte]*byteLocks
	inodes      uint64
	madeUpPids  int
}

type hierarchy struct {
	index       int
	controllers []string // of v1; nil is v2
	top         *cgroup
}

func (h *hierarchy) isV2() bool                 { return h.controllers == nil }
func (h *hierarchy) has(controller string) bool { return slices.Contains(h.controllers, controller) }

// inode is what a directory and a file have in common.
type inode struct {
	number  uint64
	mode    fs.FileMode
	uid     uint32
	changed time.Time
	watches map[*notifier]watch
}

type cgroup struct {
	inode
	hierarchy *hierarchy
	dir       string
	parent    *cgroup
	children  map[string]*cgroup
	builtIn   bool

	descendants int

	files          map[string]*inode // those that have been looked at
	values         map[string]string // of files that only store one
	handedDown     []string          // cgroup.subtree_control
	processes      map[*process]bool
	population     int // processes in and below it
	peakPopulation int

	devices []kernelapi.DeviceRules // each of which must allow a device

	own, total quantities
	peak       uint64
}

func newKernel(cfg Config) (*kernel, error) {
	commands, err := proctree.Open()
	if err != nil {
		return nil, err
	}
	cfg.Layout = cmp.Or(cfg.Layout, V2)
	k := &kernel{
		cfg: cfg, commands: commands, controllers: builtInControllers(), cgroups: map[string]*cgroup{}, steps: map[jobstep.StepID][]*cgroup{},
		processes: map[int]*process{}, running: map[*process]bool{}, expected: map[string]expected{}, signals: map[int][]syscall.Signal{},
	}
	k.dropLocks()
	switch cfg.Layout {
	case V2:
		k.mount(mountRoot, nil)
	case V1, Hybrid:
		for _, controllers := range []string{"memory", "cpu,cpuacct", "cpuset", "freezer", "pids", "devices", "hugetlb", "blkio"} {
			k.mount(mountRoot+"/"+controllers, strings.Split(controllers, ","))
		}
		if cfg.Layout == Hybrid {
			k.mount(mountRoot+"/unified", nil)
		}
	default:
		return nil, fmt.Errorf("unknown layout %q", cfg.Layout)
	}

	self := k.newProcess(os.Getpid())
	for _, h := range k.hierarchies {
		if h.has("cpuset") {
			continue
		}
		own, _ := k.mkdirAll(h.top.dir + ownCgroup)
		own.builtIn, own.parent.builtIn = true, true
		if cfg.Layout == V2 {
			k.delegateAll()
		}
		self.place(own)
	}
	return k, nil
}

func (k *kernel) mount(dir string, controllers []string) {
	h := &hierarchy{index: len(k.hierarchies), controllers: controllers}
	h.top = k.newCgroup(h, nil, dir, 0o555)
	h.top.builtIn = true
	if h.has("cpuset") {
		h.top.values[cgroupfs.CPUsFile], h.top.values[cgroupfs.MemsFile] = allOf(cgroupfs.CPUsFile), allOf(cgroupfs.MemsFile)
	}
	k.hierarchies = append(k.hierarchies, h)
}

func (k *kernel) newInode(mode fs.FileMode) inode {
	k.inodes++
	return inode{number: k.inodes, mode: mode, changed: time.Now()}
}

func (k *kernel) newCgroup(h *hierarchy, parent *cgroup, dir string, mode fs.FileMode) *cgroup {
	c := &cgroup{
		inode: k.newInode(mode | fs.ModeDir), hierarchy: h, dir: dir, parent: parent, children: map[string]*cgroup{},
		files: map[string]*inode{}, values: map[string]string{}, processes: map[*process]bool{},
	}
	k.cgroups[dir] = c
	if parent == nil {
		return c
	}
	parent.children[path.Base(dir)] = c
	parent.countDescendants(+1)
	parent.notify(cgroupfs.Created, path.Base(dir))
	value, ok := parent.values["notify_on_release"]
	if ok {
		c.values["notify_on_release"] = value
	}
	id, ok := c.stepID()
	if ok {
		k.steps[id] = append(k.steps[id], c)
	}
	return c
}

func (c *cgroup) stepID() (jobstep.StepID, bool) {
	return cgroupfs.ParseStepNames(path.Base(path.Dir(c.dir)), path.Base(c.dir))
}

func (k *kernel) stepCgroups(id jobstep.StepID) []*cgroup {
	return slices.SortedStableFunc(slices.Values(k.steps[id]), func(a, b *cgroup) int {
		return cmp.Compare(a.hierarchy.index, b.hierarchy.index)
	})
}

func (k *kernel) mkdir(dir string, mode fs.FileMode) (*cgroup, error) {
	parent := k.cgroups[path.Dir(dir)]
	switch {
	case parent == nil:
		return nil, syscall.ENOENT
	case k.cgroups[dir] != nil || k.hasFile(parent, path.Base(dir)):
		return nil, syscall.EEXIST
	case strings.Contains(dir, "\n"):
		return nil, syscall.EINVAL
	case !parent.hasRoomForChild():
		return nil, syscall.EAGAIN
	}
	c := k.newCgroup(parent.hierarchy, parent, dir, mode)
	if swappiness, isSet := parent.values["memory.swappiness"]; isSet {
		c.values["memory.swappiness"] = swappiness
	}
	return c, nil
}

// hasRoomForChild applies cgroup.max.depth and cgroup.max.descendants.
func (c *cgroup) hasRoomForChild() bool {
	for depth := 1; c != nil; depth++ {
		if c.exceeds("cgroup.max.depth", depth) || c.exceeds("cgroup.max.descendants", c.descendants+1) {
			return false
		}
		c = c.parent
	}
	return true
}

func (c *cgroup) exceeds(file string, n int) bool {
	most, notANumber := strconv.Atoi(c.values[file])
	return notANumber == nil && n > most
}

func (c *cgroup) countDescendants(change int) {
	for ; c != nil; c = c.parent {
		c.descendants += change
	}
}

func (k *kernel) mkdirAll(dir string) (*cgroup, error) {
	c := k.cgroups[dir]
	if c != nil {
		return c, nil
	}
	if dir != path.Clean(dir) || !strings.HasPrefix(dir, mountRoot+"/") {
		return nil, fmt.Errorf("%s is not a clean path below a mount point", dir)
	}
	parent, err := k.mkdirAll(path.Dir(dir))
	if err != nil {
		return nil, err
	}
	c, err = k.mkdir(dir, 0o755)
	if err != nil {
		return nil, &fs.PathError{Op: "mkdir", Path: dir, Err: err}
	}
	if c.hierarchy.has("cpuset") {
		c.values[cgroupfs.CPUsFile], c.values[cgroupfs.MemsFile] = parent.values[cgroupfs.CPUsFile], parent.values[cgroupfs.MemsFile]
	}
	return c, nil
}

// rmdir leaves the cgroup's charges and counters in its parents' totals.
func (k *kernel) rmdir(dir string) error {
	k.reap()
	c := k.cgroups[dir]
	switch {
	case c == nil:
		return syscall.ENOENT
	case c.parent == nil || len(c.children) > 0 || c.population > 0:
		return syscall.EBUSY
	}
	delete(k.cgroups, dir)
	delete(c.parent.children, path.Base(dir))
	c.parent.countDescendants(-1)
	c.parent.notify(cgroupfs.Deleted, path.Base(dir))
	id, ok := c.stepID()
	if ok {
		k.steps[id] = slices.DeleteFunc(k.steps[id], func(other *cgroup) bool { return other == c })
		if len(k.steps[id]) == 0 {
			delete(k.steps, id)
		}
	}
	return nil
}

type fault struct {
	op      Op
	pattern string
	err     error
}

func (k *kernel) addFault(f *fault) error {
	if _, err := path.Match(f.pattern, ""); err != nil {
		return fmt.Errorf("pattern %q: %w", f.pattern, err)
	}
	if !slices.Contains([]Op{OpRead, OpWrite, OpMkdir, OpRmdir, OpLock, OpStart}, f.op) {
		return fmt.Errorf("unknown kind of access %q", f.op)
	}
	if f.err == nil {
		return errors.New("a failure needs an error; call restore to end one")
	}
	k.faults = append(k.faults, f)
	return nil
}

// check returns the error that an access meets before it has any effect.
func (k *kernel) check(op Op, name string) error {
	for _, f := range k.faults {
		names := strings.Split(name, "/")
		tail := strings.Join(names[max(0, len(names)-strings.Count(f.pattern, "/")-1):], "/")
		matches, _ := path.Match(f.pattern, tail)
		if matches && f.op == op {
			return f.err
		}
	}
	if k.cfg.ReadOnly && op != OpRead && op != OpLock {
		return syscall.EACCES
	}
	return nil
}
