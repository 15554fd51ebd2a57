package hierarchy

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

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

// Snapshot is a copy of the files that show what a cgroup can do. The cgroup
// itself may be gone by now.
type Snapshot struct {
	cgroupfs.Cgroup
	files map[string]string
}

func takeSnapshot(sys cgroupfs.System, c cgroupfs.Cgroup) *Snapshot {
	s := &Snapshot{c, map[string]string{}}
	for _, name := range []string{
		"cgroup.controllers", "cgroup.freeze", "cgroup.kill", "cpu.stat", "cpuacct.stat", "cpuset.cpus",
		"memory.stat", "memory.current", "memory.peak", "memory.swap.current", "memory.events",
		"memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.memsw.limit_in_bytes", "memory.oom_control",
	} {
		if cgroupfs.Exists(sys, c.File(name)) {
			content, _ := sys.ReadFile(c.File(name)) // cgroup.kill cannot be read
			s.files[name] = string(content)
		}
	}
	return s
}

// Has reports whether the cgroup has a file.
func (s *Snapshot) Has(file string) bool {
	if s == nil {
		return false
	}
	_, ok := s.files[file]
	return ok
}

// Lists reports whether a file of the cgroup has a word.
func (s *Snapshot) Lists(file, word string) bool {
	return s != nil && slices.Contains(strings.Fields(s.files[file]), word)
}

// Either picks the name that suits the cgroup's version.
func (s *Snapshot) Either(v1, v2 string) string {
	if s != nil && s.V2 {
		return v2
	}
	return v1
}

// SurveyHost tries the prefix, and undoes that.
func SurveyHost(ctx context.Context, cfg Config) (*Survey, error) {
	sys, err := cgroupfs.SystemOf(cfg.FS)
	if err != nil {
		return nil, err
	}
	if _, err := SplitPrefix(cfg.Prefix); err != nil {
		return nil, err
	}
	s := &Survey{Sys: sys}
	s.Mounts, s.Refusal = cgroupfs.ReadMounts(sys)
	if s.Refusal == nil {
		s.Right, s.Refusal = systemd.Find(ctx, sys, s.Mounts, cfg.forSystemd())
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

// tryPrefix opens a driver, and looks at the prefix in each of its trees.
func (s *Survey) tryPrefix(ctx context.Context, cfg Config) (err error) {
	restore := s.noteControllers(cfg)
	defer func() { err = errors.Join(err, restore(context.WithoutCancel(ctx))) }()
	d, err := Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	snapshots := map[*tree]*Snapshot{}
	s.tryControllers(ctx, d)
	for _, t := range distinctTrees(d.memory, d.cpu, d.freezer, d.cpuset) {
		err := t.lock.Do(ctx, func() error {
			err := t.makePrefix()
			snapshots[t] = takeSnapshot(s.Sys, t.prefix)
			return errors.Join(err, t.prune(t.prefix))
		})
		if err != nil {
			return err
		}
	}
	s.Cpuset = snapshots[d.cpuset]
	if s.Cpuset != nil && s.Cpuset.V2 {
		s.Cpuset = takeSnapshot(s.Sys, d.cpuset.base) // a step hands the controller down from there
	}
	s.Prefix, s.Memory, s.CPU, s.Freezer = d.memory.prefix.Dir, snapshots[d.memory], snapshots[d.cpu], snapshots[d.freezer]
	return nil
}

// noteControllers returns a function that turns off the memory controller where
// the way to the prefix did not hand it down before. A Node would leave it on.
func (s *Survey) noteControllers(cfg Config) (restore func(context.Context) error) {
	h := s.Mounts.V2(s.Sys)
	var off []string // deepest first
	isOn := func(file string) bool {
		on, _ := cgroupfs.Lists(s.Sys, file, "memory")
		return on
	}
	if h != nil {
		base := h.Top()
		if home, err := (&tree{Hierarchy: h, sys: s.Sys}).home(); err == nil && !filepath.IsAbs(cfg.Prefix) {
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
