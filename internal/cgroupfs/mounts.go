package cgroupfs

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/moby/sys/mountinfo"
)

// Hierarchy is one mounted cgroup tree.
type Hierarchy struct {
	Mount string // where it is mounted
	Root  string // the cgroup at Mount, as /proc/self/cgroup would name it
	V2    bool
	// Options are the mount's options, which on v1 include its controllers.
	Options []string
}

// Has reports whether a v1 hierarchy carries a controller.
func (h *Hierarchy) Has(controller string) bool {
	return !h.V2 && slices.Contains(h.Options, controller)
}

// Top returns the cgroup at the mount point.
func (h *Hierarchy) Top() Cgroup { return Cgroup{h, h.Mount} }

// Own returns the cgroup that the calling process is in. The error matches
// [errors.ErrUnsupported] if that lies outside the mounted part of the tree.
func (h *Hierarchy) Own(sys Files) (Cgroup, error) { return h.listedIn(sys, "/proc/self/cgroup") }

// Of is [Hierarchy.Own] for another process.
func (h *Hierarchy) Of(sys Files, pid int) (Cgroup, error) {
	return h.listedIn(sys, fmt.Sprintf("/proc/%d/cgroup", pid))
}

func (h *Hierarchy) listedIn(sys Files, path string) (Cgroup, error) {
	table, err := sys.ReadFile(path)
	if err != nil {
		return Cgroup{}, err
	}
	for line := range strings.Lines(string(table)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) < 3 {
			continue
		}
		first, _, _ := strings.Cut(fields[1], ",")
		isUnified := h.V2 && fields[0] == "0"
		if isUnified || h.Has(first) {
			below, ok := Below(h.Root, fields[2])
			if !ok || slices.Contains(below, "..") {
				return Cgroup{}, errkind.Mendable{
					Problem: fmt.Sprintf("the process's cgroup %s is not below %s, which is mounted on %s", fields[2], h.Root, h.Mount),
					Remedy:  "mount the hierarchy again inside this cgroup namespace",
				}
			}
			return h.Top().Child(below...), nil
		}
	}
	return Cgroup{}, fmt.Errorf("%s has no line for %s: %w", path, h.Mount, errors.ErrUnsupported)
}

// Below returns the names that lead from dir down to path, and false if path is
// neither dir nor inside it.
func Below(dir, path string) ([]string, bool) {
	if path == dir {
		return nil, true
	}
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(dir, "/")+"/")
	if !ok {
		return nil, false
	}
	return strings.Split(rest, "/"), true
}

// IsWithin reports whether path is dir or inside it.
func IsWithin(dir, path string) bool {
	rest, ok := strings.CutPrefix(path, strings.TrimSuffix(dir, "/"))
	return ok && (rest == "" || rest[0] == '/')
}

// Mounts is the cgroup mounts that the caller can reach, in mount order.
type Mounts []*Hierarchy

// ReadMounts reads the mount table.
func ReadMounts(sys Files) (Mounts, error) {
	table, err := sys.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return nil, err
	}
	mounts, err := parseMounts(table)
	// A mount on a parent directory hides the ones that were beneath it.
	return slices.DeleteFunc(mounts, func(h *Hierarchy) bool {
		_, err := sys.Stat(h.Top().File("cgroup.procs"))
		return err != nil
	}), err
}

func parseMounts(table []byte) (Mounts, error) {
	var mounts Mounts
	for line := range bytes.Lines(table) {
		// Other lines can be too long for the parser: overlayfs lists its layers.
		if !bytes.Contains(line, []byte(" - cgroup ")) && !bytes.Contains(line, []byte(" - cgroup2 ")) {
			continue
		}
		entries, err := mountinfo.GetMountsFromReader(bytes.NewReader(line), mountinfo.FSTypeFilter("cgroup", "cgroup2"))
		if err != nil {
			return nil, fmt.Errorf("/proc/self/mountinfo: %w", err)
		}
		for _, e := range entries {
			h := &Hierarchy{Mount: filepath.Clean(e.Mountpoint), Root: e.Root, V2: e.FSType == "cgroup2", Options: strings.Split(e.VFSOptions, ",")}
			mounts = slices.DeleteFunc(mounts, func(covered *Hierarchy) bool { return covered.Mount == h.Mount })
			mounts = append(mounts, h)
		}
	}
	return mounts, nil
}

// V1 returns the v1 hierarchy of a controller, or nil.
func (m Mounts) V1(sys Files, controller string) *Hierarchy {
	return m.best(sys, func(h *Hierarchy) bool { return h.Has(controller) })
}

// V2 returns the unified hierarchy, or nil.
func (m Mounts) V2(sys Files) *Hierarchy {
	return m.best(sys, func(h *Hierarchy) bool { return h.V2 })
}

// best picks among several mounts of one tree: first one that shows the
// caller's own cgroup, then one on which that is writable, then the widest.
func (m Mounts) best(sys Files, match func(*Hierarchy) bool) *Hierarchy {
	var best *Hierarchy
	bestRank := -1
	for _, h := range m {
		if !match(h) {
			continue
		}
		rank := 0
		if own, err := h.Own(sys); err == nil {
			rank = 1
			if sys.Writable(own.Dir) {
				rank = 2
			}
		}
		winsTie := rank == bestRank && len(h.Root) < len(best.Root)
		if rank > bestRank || winsTie {
			best, bestRank = h, rank
		}
	}
	return best
}
