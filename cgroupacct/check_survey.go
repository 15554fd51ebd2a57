package cgroupacct

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// survey is the facts that [Check] draws its findings from.
type survey struct {
	sys    cgroupfs.System
	mounts cgroupfs.Mounts

	right   delegation
	refusal error // what Open would fail with
	prefix  string

	memory, cpu, freezer, cpuset *specimen // nil where there is no hierarchy for it
}

// specimen is the telling files of a cgroup, which may be gone by now.
type specimen struct {
	cgroupfs.Cgroup
	files map[string]string
}

func takeSpecimen(sys cgroupfs.System, c cgroupfs.Cgroup) *specimen {
	s := &specimen{c, map[string]string{}}
	for _, name := range []string{
		"cgroup.controllers", "cgroup.freeze", "cgroup.kill", "cpu.stat", "cpuacct.stat", "cpuset.cpus",
		"memory.stat", "memory.current", "memory.peak", "memory.swap.current", "memory.events",
		"memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.memsw.limit_in_bytes", "memory.oom_control",
	} {
		if exists(sys, c.File(name)) {
			content, _ := sys.ReadFile(c.File(name)) // cgroup.kill cannot be read
			s.files[name] = string(content)
		}
	}
	return s
}

func (s *specimen) has(file string) bool {
	if s == nil {
		return false
	}
	_, ok := s.files[file]
	return ok
}

func (s *specimen) lists(file, word string) bool {
	return s != nil && slices.Contains(strings.Fields(s.files[file]), word)
}

func (s *specimen) either(v1, v2 string) string {
	if s != nil && s.V2 {
		return v2
	}
	return v1
}

func surveyHost(ctx context.Context, cfg Config) (*survey, error) {
	sys, err := cgroupfs.SystemOf(cfg.FS)
	if err != nil {
		return nil, err
	}
	if _, err := splitPrefix(cfg.Prefix); err != nil {
		return nil, err
	}
	s := &survey{sys: sys}
	if s.mounts, s.refusal = cgroupfs.ReadMounts(sys); s.refusal == nil {
		s.right, s.refusal = findDelegation(ctx, sys, s.mounts, cfg)
	}
	if s.refusal == nil && s.right.scope == nil {
		cfg.SystemdScope = false
		s.refusal = s.tryPrefix(ctx, cfg)
	}
	if s.refusal != nil || s.right.scope != nil {
		s.lookAround()
	}
	return s, ctx.Err()
}

// tryPrefix opens a driver, and looks at the prefix in each of its trees.
func (s *survey) tryPrefix(ctx context.Context, cfg Config) (err error) {
	restore := s.noteControllers(cfg)
	defer func() { err = errors.Join(err, restore(context.WithoutCancel(ctx))) }()
	d, err := openCgroupDriver(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()
	specimens := map[*tree]*specimen{}
	for _, t := range d.allTrees() {
		err := t.lock.Do(ctx, func() error {
			err := t.makePrefix()
			specimens[t] = takeSpecimen(s.sys, t.prefix)
			return errors.Join(err, t.prune(t.prefix))
		})
		if err != nil {
			return err
		}
	}
	if s.cpuset = specimens[d.cpuset]; s.cpuset != nil && s.cpuset.V2 {
		s.cpuset = takeSpecimen(s.sys, d.cpuset.base) // a step hands the controller down from there
	}
	s.prefix, s.memory, s.cpu, s.freezer = d.memory.prefix.Dir, specimens[d.memory], specimens[d.cpu], specimens[d.freezer]
	return nil
}

// noteControllers returns a function that turns off the memory controller where
// the way to the prefix did not hand it down before. A Node would leave it on.
func (s *survey) noteControllers(cfg Config) (restore func(context.Context) error) {
	h := s.mounts.V2(s.sys)
	var off []string // deepest first
	isOn := func(file string) bool {
		on, _ := cgroupfs.Lists(s.sys, file, "memory")
		return on
	}
	if h != nil {
		base := h.Top()
		if home, err := (&tree{Hierarchy: h, sys: s.sys}).home(); err == nil && !filepath.IsAbs(cfg.Prefix) {
			base = home
		}
		names, _ := splitPrefix(cfg.Prefix)
		for depth := len(names); depth >= 0; depth-- {
			if file := base.Child(names[:depth]...).File(subtreeControl); exists(s.sys, file) && !isOn(file) {
				off = append(off, file)
			}
		}
	}
	return func(ctx context.Context) error {
		if !slices.ContainsFunc(off, isOn) {
			return nil
		}
		return cgroupfs.NewLock(s.sys, h.Mount, cfg.LockTimeout).Do(ctx, func() error {
			for _, file := range off {
				_ = s.sys.WriteFile(file, "-memory") // the kernel refuses if a step has come to need it
			}
			return nil
		})
	}
}

// lookAround makes do with the cgroups that are there, and writes nothing.
func (s *survey) lookAround() {
	v1 := func(controller string) *cgroupfs.Hierarchy { return s.mounts.V1(s.sys, controller) }
	unified := s.mounts.V2(s.sys)
	s.memory = s.nearby(cmp.Or(v1("memory"), unified), "memory.current")
	s.cpu = s.nearby(cmp.Or(unified, v1("cpuacct")), "cgroup.events")
	s.freezer = s.nearby(cmp.Or(unified, v1("freezer")), "cgroup.events")
	s.cpuset = nil
	if h := cmp.Or(v1("cpuset"), unified); h != nil {
		c := h.Top()
		if s.right.scope != nil {
			c = s.right.scope.parent(h)
		}
		s.cpuset = takeSpecimen(s.sys, c)
	}
}

// nearby looks for a cgroup with a file that the top of a v2 hierarchy lacks:
// the caller's own, one above that, or one just below the top.
func (s *survey) nearby(h *cgroupfs.Hierarchy, file string) *specimen {
	if h == nil {
		return nil
	}
	var candidates []cgroupfs.Cgroup
	if own, err := h.Own(s.sys); err == nil {
		for ; own.Dir != h.Mount; own = own.Parent() {
			candidates = append(candidates, own)
		}
	}
	children, _ := s.sys.Subdirs(h.Mount)
	for _, name := range children {
		candidates = append(candidates, h.Top().Child(name))
	}
	for _, c := range candidates {
		if exists(s.sys, c.File(file)) {
			return takeSpecimen(s.sys, c)
		}
	}
	return takeSpecimen(s.sys, h.Top())
}
