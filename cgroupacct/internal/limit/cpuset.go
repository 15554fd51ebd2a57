package limit

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// eachCpusetFile calls set for the CPUs and then for the memory nodes of a step or
// job, with the members that it is to have. On v2 none means those of its parent.
// A set that limits neither has nor lifts is passed over, unless v1 needs it filled in.
func (w Writer) eachCpusetFile(c cgroupfs.Cgroup, limits Limits, set func(file string, wanted cgroupfs.Set) error) error {
	for _, kind := range []struct {
		file, what string
		wanted     cgroupfs.Set
		lift       bool
	}{{cgroupfs.CPUsFile, "CPUs", limits.CPUs, limits.Lift.CPUs}, {cgroupfs.MemsFile, "memory nodes", limits.MemoryNodes, limits.Lift.MemoryNodes}} {
		if len(kind.wanted) == 0 && !kind.lift {
			has, err := cgroupfs.ReadSet(w.Files, c.File(kind.file))
			if err != nil {
				return err
			}
			if c.V2 || len(has) > 0 {
				continue
			}
		}
		source := w.Prefix.File(kind.file)
		if c.V2 {
			// v2 would accept CPUs that the parent lacks, and silently use others.
			source = c.Parent().File(kind.file + ".effective")
		} else if w.Tree.IsHeld(c.Parent()) {
			source = c.Parent().File(kind.file)
		}
		available, err := cgroupfs.ReadSet(w.Files, source)
		if err != nil {
			return err
		}
		if !available.Contains(kind.wanted) {
			return fmt.Errorf("%s %s are wanted, but %s has only %s", kind.what, kind.wanted, source, available)
		}
		if len(kind.wanted) == 0 && !c.V2 {
			kind.wanted = available
		}
		if err := set(kind.file, kind.wanted); err != nil {
			return err
		}
	}
	return nil
}

// prepareCpuset confines a step or job. If it has a v1 cpuset already, that is left
// to changeCpuset. It needs the hierarchy's lock.
func (w Writer) prepareCpuset(c cgroupfs.Cgroup, limits Limits) error {
	return w.eachCpusetFile(c, limits, func(file string, wanted cgroupfs.Set) error {
		if c.V2 {
			return w.writeCpusetV2(c, file, wanted)
		}
		// On v1 a child must lie within its parent, which an agent may have narrowed.
		names, _ := cgroupfs.Below(w.Prefix.Dir, c.Dir)
		for depth := 1; depth < len(names); depth++ {
			if _, err := w.widen(w.Prefix.Child(names[:depth]...), file, wanted); err != nil {
				return err
			}
		}
		has, err := cgroupfs.ReadSet(w.Files, c.File(file))
		if err != nil || len(has) > 0 {
			return err
		}
		return cgroupfs.WriteSet(w.Files, c.File(file), wanted)
	})
}

func (w Writer) writeCpusetV2(c cgroupfs.Cgroup, file string, wanted cgroupfs.Set) error {
	err := cgroupfs.WriteSet(w.Files, c.File(file), wanted)
	if len(wanted) > 0 || !errors.Is(err, syscall.ENOSPC) {
		return err
	}
	// A set cannot be emptied while it has processes, so it is given all there is.
	all, err := cgroupfs.ReadSet(w.Files, w.Base.File(file+".effective"))
	if err != nil {
		return err
	}
	return cgroupfs.WriteSet(w.Files, c.File(file), all)
}

// widen adds wanted to a v1 cpuset, and returns what that had before.
func (w Writer) widen(c cgroupfs.Cgroup, file string, wanted cgroupfs.Set) (cgroupfs.Set, error) {
	had, err := cgroupfs.ReadSet(w.Files, c.File(file))
	if err == nil && !had.Contains(wanted) {
		err = cgroupfs.WriteSet(w.Files, c.File(file), cgroupfs.Union(had, wanted))
	}
	return had, err
}

// changeCpuset follows prepareCpuset. On v1 each cgroup below has a copy of the set,
// and the job chooses how many there are, so the lock must not be held.
func (w Writer) changeCpuset(c cgroupfs.Cgroup, limits Limits) error {
	if c.V2 {
		return nil
	}
	return w.eachCpusetFile(c, limits, func(file string, wanted cgroupfs.Set) error { return w.resize(c, file, wanted) })
}

// resize widens from the top down and narrows from the bottom up, as v1 demands. A
// child that had all of c's set gets the new one. Any other keeps what it can of
// its own, as on v2.
func (w Writer) resize(c cgroupfs.Cgroup, file string, wanted cgroupfs.Set) error {
	had, err := w.widen(c, file, wanted)
	if err != nil || slices.Equal(had, wanted) {
		return err
	}
	children, err := w.Files.Subdirs(c.Dir)
	if err != nil {
		return err
	}
	for _, name := range children {
		own, err := cgroupfs.ReadSet(w.Files, c.Child(name).File(file))
		if err == nil && len(own) > 0 {
			kept := slices.DeleteFunc(slices.Clone(own), func(n int) bool { return !slices.Contains(wanted, n) })
			if len(kept) == 0 || slices.Equal(own, had) {
				kept = wanted
			}
			err = w.resize(c.Child(name), file, kept)
		}
		if err := cgroupfs.IgnoreGone(err); err != nil {
			return err
		}
	}
	return cgroupfs.WriteSet(w.Files, c.File(file), wanted)
}
