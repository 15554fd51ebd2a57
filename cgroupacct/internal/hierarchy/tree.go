package hierarchy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/errkind"
)

const (
	openMode    fs.FileMode = 0o755
	privateMode fs.FileMode = 0o700 // of a directory that is not ready yet
)

// tree is our part of one hierarchy: the prefix, and the way to it.
type tree struct {
	*cgroupfs.Hierarchy
	sys    cgroupfs.System
	kernel kernel.Kernel
	lock   *cgroupfs.Lock

	base, prefix cgroupfs.Cgroup // base was there before us
	delegates    bool            // this is v2, and hands the memory controller down

	ours map[string]bool // the directories down to prefix that we may remove; under lock
}

// SplitPrefix is [cgroupfs.SplitPrefix] for a prefix that is to be made.
func SplitPrefix(prefix string) ([]string, error) {
	names, err := cgroupfs.SplitPrefix(prefix)
	if slices.Contains(names, cgroupfs.ManagerLeaf) {
		return nil, fmt.Errorf("prefix %.80q: %q cannot be part of it", prefix, cgroupfs.ManagerLeaf)
	}
	return names, err
}

// newTree finds the prefix in a hierarchy, and changes nothing.
func newTree(sys cgroupfs.System, h *cgroupfs.Hierarchy, cfg Config, delegates bool) (*tree, error) {
	t := &tree{
		Hierarchy: h, sys: sys, kernel: kernel.Of(sys), lock: cgroupfs.NewLock(sys, h.Mount, cfg.LockTimeout),
		base: h.Top(), delegates: delegates, ours: map[string]bool{},
	}
	names, err := SplitPrefix(cfg.Prefix)
	if err != nil {
		return nil, err
	}
	if !filepath.IsAbs(cfg.Prefix) {
		t.base, err = Home(t.sys, t.Hierarchy)
		if err != nil {
			return nil, err
		}
	}
	t.prefix = t.base.Child(names...)
	t.ours[t.prefix.Dir] = cgroupfs.IsDefaultPrefix(cfg.Prefix)
	return t, nil
}

// openTree is newTree with a proof that the prefix can be made.
func openTree(ctx context.Context, sys cgroupfs.System, h *cgroupfs.Hierarchy, cfg Config, delegates bool) (*tree, error) {
	t, err := newTree(sys, h, cfg, delegates)
	if err != nil {
		return nil, err
	}
	if err := t.checkAccess(); err != nil {
		return nil, err
	}
	err = t.kernel.CheckStart(t.prefix)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, failure.Mendable{
			Problem: "no task could start: " + err.Error(),
			Remedy:  "allow clone3 or ptrace: see the seccomp filter and kernel.yama.ptrace_scope",
		}
	}
	if err != nil {
		return nil, err
	}
	err = t.lock.Do(ctx, func() error {
		err := errors.Join(retryIfGone(t.makePrefix), t.prune(t.prefix))
		if err != nil {
			err = errors.Join(err, t.leaveManagerLeaf())
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return t, nil
}

// Home returns the caller's own cgroup, or its parent if that is the manager's leaf.
// A relative prefix begins there.
func Home(sys cgroupfs.Files, h *cgroupfs.Hierarchy) (cgroupfs.Cgroup, error) {
	own, err := h.Own(sys)
	if err == nil && h.V2 && own.Dir != h.Mount && filepath.Base(own.Dir) == cgroupfs.ManagerLeaf {
		own = own.Parent()
	}
	return own, err
}

// checkAccess refuses early what the kernel would refuse at the first start, and
// spares a user who cannot write the wait for the lock.
func (t *tree) checkAccess() error {
	refusal := func(path string) error { return errkind.New(path+" is not writable", fs.ErrPermission) }
	// The deepest directory that exists on the way to the prefix must be writable.
	for c := t.prefix; ; c = c.Parent() {
		found, err := t.sys.Stat(c.Dir)
		if t.sys.Writable(c.Dir) {
			break
		}
		// We have no lock, so another Node may have pruned it just then.
		still, stillErr := t.sys.Stat(c.Dir)
		existedThroughout := err == nil && stillErr == nil && still.Inode == found.Inode
		if existedThroughout || c.Dir == t.base.Dir {
			return refusal(c.Dir)
		}
	}
	if own, err := t.Own(t.sys); err == nil && t.V2 {
		// A move on v2 takes the right to write where both ends meet.
		for !cgroupfs.IsWithin(own.Dir, t.prefix.Dir) {
			own = own.Parent()
		}
		if procs := own.File("cgroup.procs"); !t.sys.Writable(procs) {
			return refusal(procs)
		}
	}
	return nil
}

// makePrefix needs the lock, as does every method below.
func (t *tree) makePrefix() error {
	if err := t.handDownMemory(t.base); err != nil {
		return err
	}
	if leaf, inLeaf := t.managerLeaf(); inLeaf && leaf.Parent().Dir == t.base.Dir {
		t.handDownCpusetEarly(t.base)
	}
	names, _ := cgroupfs.Below(t.base.Dir, t.prefix.Dir)
	c := t.base
	for _, name := range names {
		c = c.Child(name)
		made, err := t.makeInner(c, openMode)
		t.ours[c.Dir] = t.ours[c.Dir] || made
		if err == nil && t.Has("cpuset") {
			err = cgroupfs.InheritCpuset(t.sys, c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// makeInner makes sure of a cgroup that is to hold others, and reports whether
// it had to make it.
func (t *tree) makeInner(c cgroupfs.Cgroup, mode fs.FileMode) (made bool, err error) {
	made, err = t.mkdir(c, mode)
	if err != nil {
		return made, err
	}
	if t.Has("memory") {
		// Old kernels add nothing up unless they are told to.
		flag, err := t.sys.ReadFile(c.File("memory.use_hierarchy"))
		if err == nil && strings.TrimSpace(string(flag)) == "0" {
			return made, t.sys.WriteFile(c.File("memory.use_hierarchy"), "1")
		}
	}
	if err := t.handDownMemory(c); err != nil || !made {
		return made, err
	}
	t.handDownCpusetEarly(c)
	return made, nil
}

func (t *tree) mkdir(c cgroupfs.Cgroup, mode fs.FileMode) (made bool, err error) {
	switch err := t.sys.Mkdir(c.Dir, mode); {
	case errors.Is(err, fs.ErrExist):
		return false, nil
	case errors.Is(err, syscall.EAGAIN):
		return false, fmt.Errorf("%w (an ancestor's cgroup.max.descendants or cgroup.max.depth is reached)", err)
	case errors.Is(err, syscall.ENOSPC):
		return false, fmt.Errorf("%w (the kernel is out of cgroup ids; sweep stale cgroups)", err)
	case err != nil:
		return false, err
	}
	return true, t.sys.Chmod(c.Dir, mode) // whatever the umask
}

// prune removes c and its parents, as far as they are unused and ours.
func (t *tree) prune(c cgroupfs.Cgroup) error {
	for ; c.Dir != t.base.Dir; c = c.Parent() {
		leadsToPrefix := cgroupfs.IsWithin(c.Dir, t.prefix.Dir)
		if leadsToPrefix && !t.ours[c.Dir] && cgroupfs.Exists(t.sys, c.Dir) {
			return nil
		}
		err := t.sys.Rmdir(c.Dir)
		if errors.Is(err, syscall.EBUSY) {
			return nil // another step uses it, and so all above it
		}
		if cgroupfs.IgnoreGone(err) != nil {
			return err
		}
	}
	return nil
}

// close takes the lock only if there is something to undo.
func (t *tree) close() error {
	if _, inLeaf := t.managerLeaf(); !inLeaf {
		return nil
	}
	return t.lock.Do(context.Background(), t.leaveManagerLeaf)
}
