package cgroupacct

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/kerneltext"
)

// Limits is what all the processes of a step or a job may use together. A field
// that is zero sets no limit. Its JSON form is stable.
type Limits struct {
	// Memory is at least 1 MiB. Beyond it the kernel kills a process.
	Memory jobstep.Size `json:"memory_bytes,omitzero"`
	// Swap is how much swap may be used beyond Memory. With a Memory limit, 0 is none.
	Swap jobstep.Size `json:"swap_bytes,omitzero"`

	// CPUs and MemoryNodes confine the processes to those numbers.
	CPUs        []int `json:"cpus,omitempty"`
	MemoryNodes []int `json:"memory_nodes,omitempty"`
	// CPUQuota is CPU time in cores, from 0.01 up: with 0.5 the processes get 50 ms
	// in every 100 ms.
	CPUQuota float64 `json:"cpu_quota,omitzero"`

	// Pids counts processes and their threads. Beyond it, fork fails with EAGAIN.
	Pids int `json:"pids,omitzero"`

	// HugePages gives, for a page size such as 2 MiB, the bytes that may be in such
	// pages, where 0 allows none. A size that is not listed has no limit.
	HugePages map[jobstep.Size]jobstep.Size `json:"huge_pages,omitempty"`

	// AllowDevices, unless empty, has the paths of the only devices that may be
	// opened, besides null, zero, full, random, urandom and terminals.
	AllowDevices []string `json:"allow_devices,omitempty"`
	// DenyDevices has the paths of devices that may not be opened, by that path
	// or any other. It wins over AllowDevices.
	DenyDevices []string `json:"deny_devices,omitempty"`

	// Allocation becomes further limits where the site's cgroup.conf says so.
	Allocation Allocation `json:"allocation,omitzero"`

	// Lift is for a change of limits; see [Step.SetLimits].
	Lift Lift `json:"lift,omitzero"`
}

const (
	minMemoryLimit = 1 << 20
	maxMemoryLimit = math.MaxInt64 / 2
	minCPUQuota    = 0.01
	maxCPUQuota    = 1 << 20
	maxPids        = 4 << 20 // the kernel's PID_MAX_LIMIT
	maxDevices     = 512
)

// checked returns l in its plainest form.
func (l Limits) checked() (Limits, error) {
	l.CPUs, l.MemoryNodes = cgroupfs.Union(l.CPUs), cgroupfs.Union(l.MemoryNodes)
	outOfRange := func(n int) bool { return n < 0 || n > kerneltext.MaxListMember }
	quotaInRange := minCPUQuota <= l.CPUQuota && l.CPUQuota <= maxCPUQuota // false for NaN
	switch {
	case l.Memory > 0 && l.Memory < minMemoryLimit:
		return l, fmt.Errorf("a memory limit of %s is below the least, 1 MiB; is a unit missing?", l.Memory)
	case l.Memory > maxMemoryLimit || l.Swap > maxMemoryLimit:
		return l, fmt.Errorf("a memory or swap limit must be below %s; use 0 for none", jobstep.Size(maxMemoryLimit))
	case l.Swap > 0 && l.Memory == 0:
		return l, fmt.Errorf("a swap limit of %s needs a memory limit", l.Swap)
	case slices.ContainsFunc(l.CPUs, outOfRange) || slices.ContainsFunc(l.MemoryNodes, outOfRange):
		return l, fmt.Errorf("CPUs and memory nodes are numbered from 0 to %d", kerneltext.MaxListMember)
	case l.CPUQuota != 0 && !quotaInRange:
		return l, fmt.Errorf("a CPU quota of %g: want %g to %d cores, or 0 for none", l.CPUQuota, minCPUQuota, maxCPUQuota)
	case l.Pids < 0 || l.Pids > maxPids:
		return l, fmt.Errorf("a limit of %d processes: want 1 to %d, or 0 for none", l.Pids, maxPids)
	case len(l.AllowDevices)+len(l.DenyDevices) > maxDevices:
		return l, fmt.Errorf("more than %d devices are allowed or denied", maxDevices)
	}
	for size, most := range l.HugePages {
		if bits.OnesCount64(uint64(size)) != 1 || size < limit.SmallestHugePage || size > limit.LargestHugePage {
			return l, fmt.Errorf("no huge page has %d bytes: want a page size such as 2M or 1G", uint64(size))
		}
		// The kernel would round down in silence, perhaps to none.
		if most%size != 0 || most > maxMemoryLimit {
			return l, fmt.Errorf("a limit of %d bytes in huge pages of %s: want a whole number of pages, below %s", uint64(most), size, jobstep.Size(maxMemoryLimit))
		}
	}
	return l, nil
}

// ParseCPUs reads a list of CPUs or memory nodes as people write it, such as "8,0-3".
func ParseCPUs(list string) ([]int, error) {
	var all []int
	for item := range strings.SplitSeq(list, ",") {
		if low, high, isRange := strings.Cut(item, "-"); isRange {
			item = strings.TrimSpace(low) + "-" + strings.TrimSpace(high)
		}
		numbers, err := kerneltext.ParseList(item)
		if err != nil || len(numbers) == 0 || len(all) > kerneltext.MaxListMember {
			return nil, fmt.Errorf("cgroupacct: list %.40q: want numbers and ranges up to %d, such as 0-3,8", list, kerneltext.MaxListMember)
		}
		all = append(all, numbers...)
	}
	return cgroupfs.Union(all), nil
}

// ReadControl returns one of the step's control files, such as "io.stat", without
// its last newline. The name is the kernel's, and may differ between cgroup v1 and
// v2. If the step has no such file, the error matches [fs.ErrNotExist]; see
// [Config.Controllers].
func (s *Step) ReadControl(name string) (value string, err error) {
	err = s.withCgroups(func(group cgroupGroup) error {
		value, err = group.ReadControl(name)
		return err
	})
	return value, s.wrap("read a control file of", err)
}

// WriteControl sets a file that [Step.ReadControl] could read, such as "io.max".
// It refuses the cgroup.* and freezer.* files, which the step's methods manage.
func (s *Step) WriteControl(name, value string) error {
	return s.wrap("write a control file of", s.withCgroups(func(group cgroupGroup) error {
		return group.WriteControl(name, value)
	}))
}
