// Package survey finds out what steps could do on a host, and leaves it as it was.
package survey

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"

	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
	"github.com/jobstep/jobstep/cgroupacct/internal/systemd"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Survey is the facts that cgroupacct.Check draws its findings from.
type Survey struct {
	Sys    cgroupfs.System
	Mounts cgroupfs.Mounts

	Right   systemd.Delegation
	Refusal error // what Open would fail with
	Prefix  string

	Memory, CPU, Freezer, Cpuset *Snapshot // nil where there is no hierarchy for it
	// Controllers has those that a limit may need.
	Controllers map[string]Availability
}

// Host tries the prefix, and undoes that.
func Host(ctx context.Context, cfg hierarchy.Config) (*Survey, error) {
	sys, err := cgroupfs.SystemOf(cfg.FS)
	if err != nil {
		return nil, err
	}
	if _, err := hierarchy.SplitPrefix(cfg.Prefix); err != nil {
		return nil, err
	}
	s := &Survey{Sys: sys}
	s.Mounts, s.Refusal = cgroupfs.ReadMounts(sys)
	if s.Refusal == nil {
		s.Right, s.Refusal = systemd.Find(ctx, sys, s.Mounts, cfg.ForSystemd())
	}
	if s.Refusal == nil && s.Right.Scope == nil {
		cfg.SystemdScope = false
		s.Refusal = s.tryPrefix(ctx, cfg)
	}
	if s.Refusal != nil || s.Right.Scope != nil {
		s.lookAround()
	}
	return s, ctx.Err()
}

// tryPrefix opens a driver, and looks at the prefix in each of its hierarchies.
func (s *Survey) tryPrefix(ctx context.Context, cfg hierarchy.Config) (err error) {
	restore := s.noteControllers(cfg)
	defer func() { err = errors.Join(err, restore(context.WithoutCancel(ctx))) }()
	d, err := hierarchy.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	s.tryControllers(ctx, d)
	memory, cpu, freezer, cpuset := d.AccountingSites()
	// Several may be one hierarchy, and the zero Site is none.
	snapshots := map[hierarchy.Site]*Snapshot{{}: nil}
	for _, site := range []hierarchy.Site{memory, cpu, freezer, cpuset} {
		if _, isTaken := snapshots[site]; isTaken {
			continue
		}
		err := site.WithPrefix(ctx, func(prefix cgroupfs.Cgroup) error {
			snapshots[site] = takeSnapshot(s.Sys, prefix)
			return nil
		})
		if err != nil {
			return err
		}
	}
	s.Cpuset = snapshots[cpuset]
	if s.Cpuset != nil && s.Cpuset.V2 {
		s.Cpuset = takeSnapshot(s.Sys, cpuset.Base()) // a step hands the controller down from there
	}
	s.Memory, s.CPU, s.Freezer = snapshots[memory], snapshots[cpu], snapshots[freezer]
	s.Prefix = s.Memory.Dir
	return nil
}

// noteControllers returns a function that turns off the memory controller where
// the way to the prefix did not hand it down before. A Node would leave it on.
func (s *Survey) noteControllers(cfg hierarchy.Config) (restore func(context.Context) error) {
	h := s.Mounts.V2(s.Sys)
	var off []string // deepest first
	isOn := func(file string) bool {
		on, _ := cgroupfs.Lists(s.Sys, file, "memory")
		return on
	}
	if h != nil {
		base := h.Top()
		if home, err := hierarchy.Home(s.Sys, h); err == nil && !filepath.IsAbs(cfg.Prefix) {
			base = home
		}
		names, _ := cgroupfs.SplitPrefix(cfg.Prefix)
		for depth := len(names); depth >= 0; depth-- {
			if file := base.Child(names[:depth]...).File(cgroupfs.SubtreeControl); cgroupfs.Exists(s.Sys, file) && !isOn(file) {
				off = append(off, file)
			}
		}
	}
	return func(ctx context.Context) error {
		if !slices.ContainsFunc(off, isOn) {
			return nil
		}
		return cgroupfs.NewLock(s.Sys, h.Mount, cfg.LockTimeout).Do(ctx, func() error {
			for _, file := range off {
				_ = s.Sys.WriteFile(file, "-memory") // the kernel refuses if a step has come to need it
			}
			return nil
		})
	}
}

// lookAround makes do with the cgroups that are there, and writes nothing.
func (s *Survey) lookAround() {
	v1 := func(controller string) *cgroupfs.Hierarchy { return s.Mounts.V1(s.Sys, controller) }
	unified := s.Mounts.V2(s.Sys)
	s.Memory = s.nearby(cmp.Or(v1("memory"), unified), "memory.current")
	s.CPU = s.nearby(cmp.Or(unified, v1("cpuacct")), "cgroup.events")
	s.Freezer = s.nearby(cmp.Or(unified, v1("freezer")), "cgroup.events")
	s.lookForControllers()
	s.Cpuset = nil
	if h := cmp.Or(v1("cpuset"), unified); h != nil {
		c := h.Top()
		if s.Right.Scope != nil {
			c = s.Right.Scope.Parent(h)
		}
		s.Cpuset = takeSnapshot(s.Sys, c)
	}
}

// nearby looks for a cgroup with a file that the top of a v2 hierarchy lacks:
// the caller's own, one above that, or one just below the top.
func (s *Survey) nearby(h *cgroupfs.Hierarchy, file string) *Snapshot {
	if h == nil {
		return nil
	}
	var candidates []cgroupfs.Cgroup
	if own, err := h.Own(s.Sys); err == nil {
		for ; own.Dir != h.Mount; own = own.Parent() {
			candidates = append(candidates, own)
		}
	}
	children, _ := s.Sys.Subdirs(h.Mount)
	for _, name := range children {
		candidates = append(candidates, h.Top().Child(name))
	}
	for _, c := range candidates {
		if cgroupfs.Exists(s.Sys, c.File(file)) {
			return takeSnapshot(s.Sys, c)
		}
	}
	return takeSnapshot(s.Sys, h.Top())
}
