package cgrouptest

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

const unlimitedV1 = "9223372036854771712"

// controller is one whose files only store values. For each version it has their
// names and first values.
type controller struct {
	name   string
	v1, v2 map[string]string
}

func builtInControllers() []controller {
	pids := map[string]string{"pids.max": "max"}
	return []controller{
		{"cpu",
			map[string]string{"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000", "cpu.shares": "1024"},
			map[string]string{"cpu.max": "max 100000", "cpu.weight": "100"}},
		{"hugetlb",
			map[string]string{"hugetlb.2MB.limit_in_bytes": unlimitedV1, "hugetlb.1GB.limit_in_bytes": unlimitedV1},
			map[string]string{"hugetlb.2MB.max": "max", "hugetlb.1GB.max": "max"}},
		{"io", nil, nil},
		{"pids", pids, pids},
	}
}

// hasController reports whether c has a controller's files.
func (k *kernel) hasController(c *cgroup, name string) bool {
	if c.hierarchy.isV2() {
		return c.parent != nil && slices.Contains(k.controllersOf(c), name)
	}
	return c.hierarchy.has(name)
}

// controllerFiles returns the first value of each file that c has from k.controllers.
func (k *kernel) controllerFiles(c *cgroup) map[string]string {
	var files map[string]string
	for _, ctl := range k.controllers {
		if !k.hasController(c, ctl.name) {
			continue
		}
		if files == nil {
			files = map[string]string{}
		}
		if c.hierarchy.isV2() {
			maps.Copy(files, ctl.v2)
		} else {
			maps.Copy(files, ctl.v1)
		}
	}
	return files
}

// AddController gives the host a further controller, for Config.Controllers in
// cgroupacct. Its files, such as "rdma.max", begin with the given values and keep
// what is written to them. Call it before any node is opened.
func (t *Tree) AddController(name string, files map[string]string) {
	t.tb.Helper()
	t.do(func() error {
		k := t.kernel
		isMounted := slices.ContainsFunc(k.hierarchies, func(h *hierarchy) bool { return h.has(name) })
		if isMounted || slices.Contains(k.controllersOf(k.hierarchies[0].top), name) {
			return fmt.Errorf("the host has a %s controller already", name)
		}
		if name == "" || strings.ContainsAny(name, " ,./\n") {
			return errors.New("a controller's name is one word")
		}
		k.controllers = append(k.controllers, controller{name, maps.Clone(files), maps.Clone(files)})
		if k.cfg.Layout == V2 {
			k.delegateAll()
			return nil
		}
		k.mount(mountRoot+"/"+name, []string{name})
		for _, p := range k.processes {
			p.cgroups = append(p.cgroups, nil)
			p.place(k.hierarchies[len(k.hierarchies)-1].top)
		}
		return nil
	})
}

// delegateAll hands every v2 controller down to the caller's own cgroup.
func (k *kernel) delegateAll() {
	own := k.cgroups[mountRoot+ownCgroup]
	top := own.hierarchy.top
	top.handedDown, own.parent.handedDown = k.controllersOf(top), k.controllersOf(top)
}
