package cgrouptest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// controllersOf is cgroup.controllers.
func (k *kernel) controllersOf(c *cgroup) []string {
	switch {
	case c.parent != nil:
		return c.parent.handedDown
	case k.cfg.Layout == V2:
		names := []string{"cpuset", "memory"}
		for _, ctl := range k.controllers {
			names = append(names, ctl.name)
		}
		return names
	}
	return nil
}

// filesOf lists a cgroup's control files.
func (k *kernel) filesOf(c *cgroup) []string {
	h, inner := c.hierarchy, c.parent != nil
	names := slices.AppendSeq([]string{"cgroup.procs"}, maps.Keys(k.controllerFiles(c)))
	add := func(present bool, more ...string) {
		if present {
			names = append(names, more...)
		}
	}
	add(k.hasController(c, "pids"), "pids.current")
	names = append(names, k.detailFiles(c)...)
	if !h.isV2() {
		add(true, "tasks", "cgroup.clone_children", "notify_on_release")
		add(!inner, "release_agent")
		add(h.has("memory"), "memory.stat", "memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control",
			"memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.use_hierarchy", "memory.force_empty",
			"memory.swappiness", "memory.soft_limit_in_bytes")
		add(h.has("cpuacct"), "cpuacct.stat", "cpuacct.usage")
		add(h.has("freezer") && inner, "freezer.state", "freezer.self_freezing")
		add(h.has("cpuset"), cgroupfs.CPUsFile, cgroupfs.MemsFile)
		return names
	}
	memory, cpuset := slices.Contains(k.controllersOf(c), "memory"), slices.Contains(k.controllersOf(c), "cpuset")
	add(true, "cgroup.threads", "cgroup.controllers", "cgroup.subtree_control", "cgroup.max.depth", "cgroup.max.descendants", "cpu.stat")
	add(inner, "cgroup.events", "cgroup.freeze")
	add(inner && !k.cfg.NoKillFile, "cgroup.kill")
	add(memory && inner, "memory.stat", "memory.current", "memory.events", "memory.max", "memory.swap.current", "memory.swap.max", "memory.oom.group")
	add(memory && inner && !k.cfg.NoPeakFile, "memory.peak")
	add(cpuset, cgroupfs.CPUsFile+".effective", cgroupfs.MemsFile+".effective")
	add(cpuset && inner, cgroupfs.CPUsFile, cgroupfs.MemsFile)
	return names
}

func (k *kernel) hasFile(c *cgroup, name string) bool { return slices.Contains(k.filesOf(c), name) }

// storedDefault is the first value of a file that only stores one.
func (k *kernel) storedDefault(c *cgroup, name string) (value string, stores bool) {
	switch name {
	case "memory.max", "memory.swap.max", "cgroup.max.depth", "cgroup.max.descendants":
		return "max", true
	case "memory.swappiness":
		return "60", true
	case "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.soft_limit_in_bytes":
		return unlimitedV1, true
	case "memory.use_hierarchy":
		return "1", true
	case "cgroup.clone_children", "notify_on_release", "cgroup.freeze", "memory.oom.group":
		return "0", true
	case "freezer.state":
		return "THAWED", true
	case "release_agent", cgroupfs.CPUsFile, cgroupfs.MemsFile:
		return "", true
	}
	value, stores = k.controllerFiles(c)[name]
	return value, stores
}

func (k *kernel) read(c *cgroup, name string) (string, error) {
	number := func(n uint64) (string, error) { return strconv.FormatUint(n, 10) + "\n", nil }
	value, stores := k.storedDefault(c, name)
	if stores {
		return cmp.Or(c.values[name], value) + "\n", nil
	}
	text, isDetail := c.readDetail(name)
	if isDetail {
		return text, nil
	}
	q := c.total
	switch name {
	case "cgroup.procs", "tasks", "cgroup.threads":
		k.reap()
		var lines []string
		for p := range c.processes {
			lines = append(lines, strconv.Itoa(p.pid)+"\n")
		}
		slices.Sort(lines)
		return strings.Join(lines, ""), nil
	case "cgroup.events":
		k.reap()
		return fmt.Sprintf("populated %d\nfrozen %s\n", min(c.population, 1), cmp.Or(c.values["cgroup.freeze"], "0")), nil
	case "pids.current":
		k.reap()
		return number(uint64(c.population))
	case "freezer.self_freezing":
		_, frozen := c.freezerFile()
		if frozen {
			return "1\n", nil
		}
		return "0\n", nil
	case "cgroup.controllers":
		return strings.Join(k.controllersOf(c), " ") + "\n", nil
	case "cgroup.subtree_control":
		return strings.Join(c.handedDown, " ") + "\n", nil
	case "memory.stat":
		if c.hierarchy.isV2() {
			return c.memoryStatV2(), nil
		}
		return c.memoryStatV1(), nil
	case "memory.current", "memory.usage_in_bytes":
		return number(q.current())
	case "memory.peak", "memory.max_usage_in_bytes":
		return number(c.peak)
	case "memory.swap.current":
		return number(q[swap])
	case "memory.events":
		return fmt.Sprintf("low 0\nhigh 0\nmax 0\noom 0\noom_kill %d\n", q[oomKills]), nil
	case "memory.oom_control":
		return fmt.Sprintf("oom_kill_disable 0\nunder_oom 0\noom_kill %d\n", c.own[oomKills]), nil
	case "cpu.stat":
		if !c.hierarchy.isV2() {
			return c.throttling(), nil
		}
		return fmt.Sprintf("usage_usec %d\nuser_usec %d\nsystem_usec %d\n", (q[userTime]+q[systemTime])/1e3, q[userTime]/1e3, q[systemTime]/1e3) + c.throttling(), nil
	case "cpuacct.stat":
		return fmt.Sprintf("user %d\nsystem %d\n", q[userTime]/1e7, q[systemTime]/1e7), nil
	case "cpuacct.usage":
		return number(q[userTime] + q[systemTime])
	case cgroupfs.CPUsFile + ".effective", cgroupfs.MemsFile + ".effective":
		return c.effective(strings.TrimSuffix(name, ".effective")).String() + "\n", nil
	}
	return "", syscall.EINVAL // it can only be written
}

func (k *kernel) write(c *cgroup, name, data string) error {
	value := strings.TrimSpace(data)
	_, stores := k.storedDefault(c, name)
	switch {
	case data == "":
		return nil
	case name == "cgroup.procs" || name == "tasks":
		pid, err := strconv.ParseUint(value, 10, 31)
		if err != nil {
			return syscall.EINVAL
		}
		p, err := k.find(int(pid))
		if err != nil {
			return err
		}
		return k.move(p, c)
	case name == "cgroup.subtree_control":
		return k.writeSubtreeControl(c, strings.Fields(value))
	case name == "cgroup.kill":
		for _, p := range c.processesBelow() {
			if err := k.signal(p, syscall.SIGKILL); err != nil {
				return err
			}
		}
	case name == "memory.force_empty":
		c.reclaim()
	case name == cgroupfs.CPUsFile || name == cgroupfs.MemsFile:
		k.reap()
		return c.writeCpuset(name, value)
	case name == "cgroup.freeze" || name == "freezer.state":
		c.values[name] = value
		return k.settleFreezer(c)
	case stores:
		c.values[name] = value
	default:
		return syscall.EINVAL
	}
	return nil
}

func (c *cgroup) reclaim() {
	c.set(cache, c.own[shared])
	for _, child := range c.children {
		child.reclaim()
	}
}

func (k *kernel) writeSubtreeControl(c *cgroup, words []string) error {
	k.reap()
	next := slices.Clone(c.handedDown)
	for _, word := range words {
		controller := word[1:]
		next = slices.DeleteFunc(next, func(name string) bool { return name == controller })
		switch {
		case word[0] == '-':
			for _, child := range c.children {
				if slices.Contains(child.handedDown, controller) {
					return syscall.EBUSY
				}
			}
		case word[0] != '+':
			return syscall.EINVAL
		case !slices.Contains(k.controllersOf(c), controller):
			return syscall.ENOENT
		case controller == "memory" && c.parent != nil && len(c.processes) > 0:
			return syscall.EBUSY
		default:
			next = append(next, controller)
		}
	}
	slices.Sort(next)
	c.handedDown = next
	return nil
}
