package cgrouptest

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep"
	kernelapi "github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Demand is what a task tries to use. A field that is zero asks for nothing.
type Demand struct {
	Memory    jobstep.Size                  // beyond what is in use
	CPUs      []int                         // to run on
	CPUQuota  float64                       // in cores
	Pids      int                           // beyond the processes that there are
	HugePages map[jobstep.Size]jobstep.Size // bytes, by page size
	Device    string                        // to open
}

// Allows reports whether the kernel would grant a demand to the processes of a
// running task, under the limits of its step and its job. It changes nothing.
// A command with its descendants counts as one process.
func (t *Tree) Allows(id jobstep.StepID, task int, demand Demand) (allowed bool) {
	t.tb.Helper()
	t.onTask(id, task, func(cgroups []*cgroup) error {
		k := t.kernel
		k.reap()
		processes := cgroups[0].processesBelow()
		if len(processes) == 0 {
			return fmt.Errorf("task %d of step %s has no process", task, id)
		}
		var device kernelapi.Device
		if demand.Device != "" {
			var err error
			device, err = k.FindDevice(demand.Device)
			if err != nil {
				return err
			}
		}
		// What counts is where the processes are, and not which cgroups exist.
		allowed = true
		for _, p := range processes {
			for _, c := range p.cgroups {
				allowed = allowed && c.allowsCPUs(demand.CPUs)
				for ; c != nil; c = c.parent {
					allowed = allowed && c.allowsAmounts(demand) && (demand.Device == "" || c.allowsDevice(device))
				}
			}
		}
		return nil
	})
	return allowed
}

func (c *cgroup) allowsCPUs(cpus []int) bool {
	if !c.hierarchy.isV2() && !c.hierarchy.has("cpuset") {
		return true
	}
	return c.effective(cgroupfs.CPUsFile).Contains(cgroupfs.Union(cpus))
}

func (c *cgroup) allowsAmounts(d Demand) bool {
	fits := func(wanted, used uint64, v1, v2 string) bool {
		first, _, _ := strings.Cut(c.values[v1]+c.values[v2], " ") // a cgroup has only one of the two
		limit, err := strconv.ParseUint(first, 10, 64)
		return wanted == 0 || err != nil || used+wanted <= limit
	}
	for size, bytes := range d.HugePages {
		prefix := "hugetlb." + kernelapi.HugePageName(uint64(size))
		if !fits(uint64(bytes), 0, prefix+".limit_in_bytes", prefix+".max") {
			return false
		}
	}
	return fits(uint64(d.Memory), c.total.current(), "memory.limit_in_bytes", "memory.max") &&
		fits(uint64(d.CPUQuota*kernelapi.CPUPeriod), 0, "cpu.cfs_quota_us", "cpu.max") &&
		fits(uint64(d.Pids), uint64(c.population), "pids.max", "")
}

func (c *cgroup) allowsDevice(device kernelapi.Device) bool {
	return !slices.ContainsFunc(c.devices, func(rules kernelapi.DeviceRules) bool { return !rules.Allows(device) })
}

// spellLimit returns a limit as its file has it.
func spellLimit(limit int64, none string) string {
	if limit == kernelapi.NoLimit {
		return none
	}
	return strconv.FormatInt(limit, 10)
}

func (k *kernel) LimitMemory(c cgroupfs.Cgroup, memory, swap int64) error {
	memoryFile, swapFile, none := "memory.max", "memory.swap.max", "max"
	unlimitedSwap := memory == kernelapi.NoLimit || swap == kernelapi.NoLimit
	if !c.V2 {
		memoryFile, swapFile, none, swap = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", unlimitedV1, memory+swap
	}
	if unlimitedSwap {
		swap = kernelapi.NoLimit
	}
	if err := k.WriteFile(c.File(memoryFile), spellLimit(memory, none)); err != nil {
		return err
	}
	return k.WriteFile(c.File(swapFile), spellLimit(swap, none))
}

func (k *kernel) LimitCPU(c cgroupfs.Cgroup, quota int64) error {
	if c.V2 {
		return k.WriteFile(c.File("cpu.max"), fmt.Sprint(spellLimit(quota, "max"), " ", kernelapi.CPUPeriod))
	}
	// On v1 no quota may exceed one above it.
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.onFile(OpWrite, c.File("cpu.cfs_quota_us"), func(c *cgroup, file string) error {
		before := c.values[file]
		c.values[file] = spellLimit(quota, "-1")
		if !c.hierarchy.top.quotasNest(kernelapi.NoLimit) {
			c.values[file] = before
			return syscall.EINVAL
		}
		return nil
	})
}

func (c *cgroup) quotasNest(above int64) bool {
	own, _ := strconv.ParseInt(c.values["cpu.cfs_quota_us"], 10, 64)
	if own > 0 {
		if above != kernelapi.NoLimit && own > above {
			return false
		}
		above = own
	}
	for _, child := range c.children {
		if !child.quotasNest(above) {
			return false
		}
	}
	return true
}

func (k *kernel) LimitPids(c cgroupfs.Cgroup, pids int64) error {
	return k.WriteFile(c.File("pids.max"), spellLimit(pids, "max"))
}

func (k *kernel) LimitHugePages(c cgroupfs.Cgroup, pageSize string, bytes int64) error {
	none := unlimitedV1
	if c.V2 {
		none = "max"
	}
	return k.WriteFile(kernelapi.HugePageLimitFile(c, pageSize), spellLimit(bytes, none))
}

func (k *kernel) LimitDevices(c cgroupfs.Cgroup, rules kernelapi.DeviceRules) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.onCgroup(OpWrite, c.Dir, func(c *cgroup) error {
		if c.hierarchy.isV2() || len(c.children) == 0 {
			c.devices = []kernelapi.DeviceRules{rules}
			return nil
		}
		hasList := slices.ContainsFunc(c.devices, func(r kernelapi.DeviceRules) bool { return len(r.Allow) > 0 })
		if len(rules.Allow) > 0 && !hasList {
			return errors.ErrUnsupported
		}
		c.devices = append(c.devices, rules)
		return nil
	})
}

func (k *kernel) DeviceRules(c cgroupfs.Cgroup) (rules kernelapi.DeviceRules, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	err = k.onCgroup(OpRead, c.Dir, func(c *cgroup) error {
		if len(c.devices) > 0 {
			rules = c.devices[len(c.devices)-1]
		}
		return nil
	})
	return rules, err
}

// FindDevice makes a device up for any path in /dev, and never asks the real host.
func (k *kernel) FindDevice(name string) (kernelapi.Device, error) {
	name = path.Clean(name)
	known := map[string]kernelapi.Device{
		"/dev/null": {Major: 1, Minor: 3}, "/dev/zero": {Major: 1, Minor: 5}, "/dev/full": {Major: 1, Minor: 7},
		"/dev/random": {Major: 1, Minor: 8}, "/dev/urandom": {Major: 1, Minor: 9},
		"/dev/tty": {Major: 5, Minor: 0}, "/dev/ptmx": {Major: 5, Minor: 2},
	}
	device, isKnown := known[name]
	madeUp := int64(crc32.ChecksumIEEE([]byte(name)))
	switch {
	case isKnown:
		return device, nil
	case strings.HasPrefix(name, "/dev/pts/"):
		return kernelapi.Device{Major: 136, Minor: madeUp}, nil
	case strings.HasPrefix(name, "/dev/"):
		return kernelapi.Device{Major: 240, Minor: madeUp}, nil
	}
	return kernelapi.Device{}, &fs.PathError{Op: "stat", Path: name, Err: syscall.ENOENT}
}

// admitsFork applies the limit on processes to a start in c. On v1 the thread that
// forks counts too.
func (c *cgroup) admitsFork() error {
	newcomers := 1
	if !c.hierarchy.isV2() {
		newcomers = 2
	}
	for ; c != nil; c = c.parent {
		if !c.allowsAmounts(Demand{Pids: newcomers}) {
			return syscall.EAGAIN
		}
	}
	return nil
}

// killOOMGroups acts on memory.oom.group after an OOM kill in c.
func (k *kernel) killOOMGroups(c *cgroup) {
	for ; c != nil; c = c.parent {
		if c.values["memory.oom.group"] != "1" {
			continue
		}
		for _, p := range c.processesBelow() {
			own := p.cgroups[c.hierarchy.index]
			own.set(oomKills, own.own[oomKills]+1)
			k.end(p)
		}
	}
}
