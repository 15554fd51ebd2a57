package releaseagent

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const hookPrefix = "release_"

// Limits on a path that a caller gives.
const (
	maxArgumentDepth = 4096
	maxArgumentBytes = 64 << 10
)

// Locate turns the kernel's call of a hook into directories for [Agent.Release].
// program is the hook's path, and cgroup its argument: a path below the mount
// point, or else a whole one.
//
// A program named release_<controller> serves that controller's hierarchy. Any
// other serves those that it is installed in or, if there are none, all.
func (a *Agent) Locate(program, cgroup string) ([]string, error) {
	dirs, err := a.locate(program, cgroup)
	return dirs, wrap("locate", cgroup, err)
}

func (a *Agent) locate(program, cgroup string) ([]string, error) {
	path, err := cleanPath(cgroup)
	if err != nil {
		return nil, err
	}
	served, err := a.servedBy(program)
	if err != nil {
		return nil, err
	}
	if a.mountOf(path) != nil {
		return []string{path}, nil
	}
	var dirs []string
	for _, h := range served {
		names, ok := cgroupfs.Below(h.Root, path)
		if ok {
			dirs = append(dirs, h.Top().Child(names...).Dir)
		}
	}
	// A whole path that leads elsewhere must not pass for a cgroup that has gone.
	leadsElsewhere := a.exists(path) && !slices.ContainsFunc(dirs, a.exists)
	if len(dirs) == 0 || leadsElsewhere {
		return nil, errNoCgroup
	}
	return dirs, nil
}

var errNoCgroup = fmt.Errorf("%w: it is not in a mounted cgroup hierarchy (symbolic links are not followed)", ErrRefused)

func (a *Agent) exists(path string) bool { return cgroupfs.Exists(a.sys, path) }

// controllerOf returns the controller in a name such as release_net_cls.
func controllerOf(program string) (controller string, ok bool) {
	controller, ok = strings.CutPrefix(filepath.Base(program), hookPrefix)
	return controller, ok && controller != "" && controller != "agent"
}

func (a *Agent) servedBy(program string) (cgroupfs.Mounts, error) {
	controller, named := controllerOf(program)
	if named {
		h, err := a.hierarchyOf(controller)
		return cgroupfs.Mounts{h}, err
	}
	hooked := slices.DeleteFunc(slices.Clone(a.mounts), func(h *cgroupfs.Hierarchy) bool {
		installed, _ := a.installedHook(h)
		return installed == "" || installed != program
	})
	if len(hooked) == 0 {
		return a.mounts, nil
	}
	return hooked, nil
}

// hierarchyOf returns the widest mount of a v1 controller or named hierarchy.
func (a *Agent) hierarchyOf(controller string) (*cgroupfs.Hierarchy, error) {
	var widest *cgroupfs.Hierarchy
	for _, h := range a.mounts {
		matches := h.Has(controller) || h.Has("name="+controller)
		isWider := widest == nil || len(h.Root) < len(widest.Root)
		if matches && isWider {
			widest = h
		}
	}
	if widest != nil {
		return widest, nil
	}
	fallback := filepath.Join(a.mountpoint, controller)
	h := a.mountOf(fallback)
	if h != nil && h.Mount == fallback {
		return h, nil
	}
	return nil, fmt.Errorf("no cgroup v1 hierarchy of %.40q is in the mount table or at %q (CgroupMountpoint); on v2, watch or sweep instead: %w",
		controller, fallback, errors.ErrUnsupported)
}

// addUnlistedMounts takes each <CgroupMountpoint>/<controllers> for a v1 mount.
func (a *Agent) addUnlistedMounts() {
	if a.exists(a.mountpoint + "/cgroup.procs") {
		return // it is a cgroup itself, as on v2
	}
	names, _ := a.sys.Subdirs(a.mountpoint)
	slices.Sort(names)
	for _, name := range names {
		dir := filepath.Join(a.mountpoint, name)
		if a.mountOf(dir) == nil && a.exists(dir+"/"+hookFile) {
			a.mounts = append(a.mounts, &cgroupfs.Hierarchy{Mount: dir, Root: "/", Options: strings.Split(name, ",")})
		}
	}
}

// mountOf returns the hierarchy that a clean path lies in, or nil. A cgroup file
// system has no symbolic links, so the text of the path decides.
func (a *Agent) mountOf(path string) *cgroupfs.Hierarchy {
	var nearest *cgroupfs.Hierarchy
	for _, h := range a.mounts {
		if cgroupfs.IsWithin(h.Mount, path) && (nearest == nil || len(h.Mount) > len(nearest.Mount)) {
			nearest = h
		}
	}
	return nearest
}

// cgroupsAt returns the cgroup at dir, which need not exist, or else the tops of
// the hierarchies that are mounted directly in dir.
func (a *Agent) cgroupsAt(dir string) ([]cgroupfs.Cgroup, error) {
	path, err := cleanPath(dir)
	if err != nil {
		return nil, err
	}
	mount := a.mountOf(path)
	if mount != nil {
		return []cgroupfs.Cgroup{{Hierarchy: mount, Dir: path}}, nil
	}
	var tops []cgroupfs.Cgroup
	for _, h := range a.mounts {
		if filepath.Dir(h.Mount) == path {
			tops = append(tops, h.Top())
		}
	}
	if len(tops) == 0 {
		return nil, errNoCgroup
	}
	return tops, nil
}

// cleanPath drops "." and spare slashes, and refuses what could lead elsewhere.
func cleanPath(path string) (string, error) {
	switch {
	case !filepath.IsAbs(path):
		return "", fmt.Errorf("%w: the path must start with /", ErrRefused)
	case len(path) > maxArgumentBytes || strings.Count(path, "/") > maxArgumentDepth:
		return "", fmt.Errorf("%w: nested past %d levels or %d bytes", ErrRefused, maxArgumentDepth, maxArgumentBytes)
	case strings.Contains(path+"/", "/../") || strings.Contains(path, "\x00"):
		return "", fmt.Errorf(`%w: the path must have no ".." or NUL`, ErrRefused)
	}
	return filepath.Clean(path), nil
}
