package kernel

import (
	"fmt"
	"slices"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Limiter sets limits. Each method needs the cgroup to have the controller,
// and takes [NoLimit] to lift the limit.
type Limiter interface {
	// LimitMemory allows a cgroup memory bytes, and swap bytes beyond them.
	// [NoLimit] for memory, with 0 for swap, lifts both limits, and for swap that one.
	LimitMemory(c cgroupfs.Cgroup, memory, swap int64) error
	// LimitCPU allows that many microseconds of CPU time in each [CPUPeriod].
	LimitCPU(c cgroupfs.Cgroup, quota int64) error
	LimitPids(c cgroupfs.Cgroup, pids int64) error
	// LimitHugePages takes a page size as [HugePageName] spells it.
	LimitHugePages(c cgroupfs.Cgroup, pageSize string, bytes int64) error
	// LimitDevices replaces the cgroup's rules. On v1, while it has children,
	// whatever was denied before stays denied.
	LimitDevices(c cgroupfs.Cgroup, rules DeviceRules) error
	// DeviceRules returns what LimitDevices last gave the cgroup, in any process.
	DeviceRules(c cgroupfs.Cgroup) (DeviceRules, error)
	// FindDevice returns the device that a path leads to.
	FindDevice(path string) (Device, error)
}

const (
	// NoLimit lifts a limit.
	NoLimit = -1
	// CPUPeriod is the kernel's default, in microseconds.
	CPUPeriod = 100_000
	// AnyMinor stands for every device of a major number.
	AnyMinor = -1
)

// Device is a device as the kernel knows it, whatever path leads to it.
type Device struct {
	Block bool  `json:"block,omitzero"`
	Major int64 `json:"major"`
	Minor int64 `json:"minor"`
}

// DeviceRules says which devices may be opened: those in Allow, or all if it is
// empty, but none in Deny. Its JSON form is stored with the cgroup.
type DeviceRules struct {
	Allow []Device `json:"allow,omitempty"`
	Deny  []Device `json:"deny,omitempty"`
}

// IsZero reports whether the rules allow everything.
func (r DeviceRules) IsZero() bool { return len(r.Allow)+len(r.Deny) == 0 }

// Allows reports whether a device may be opened.
func (r DeviceRules) Allows(d Device) bool {
	if slices.Contains(r.Deny, d) {
		return false
	}
	return len(r.Allow) == 0 || slices.Contains(r.Allow, d) || slices.Contains(r.Allow, Device{d.Block, d.Major, AnyMinor})
}

// Within reports whether r allows nothing that other does not.
func (r DeviceRules) Within(other DeviceRules) bool {
	if len(r.Allow) > 0 {
		return !slices.ContainsFunc(r.Allow, func(d Device) bool { return r.Allows(d) && !other.Allows(d) })
	}
	return len(other.Allow) == 0 && !slices.ContainsFunc(other.Deny, r.Allows)
}

// Equal reports whether r and other allow the same devices.
func (r DeviceRules) Equal(other DeviceRules) bool { return r.Within(other) && other.Within(r) }

// And returns rules that allow only what both r and other do. Two lists of allowed
// devices must have one in common, as those of all plans do.
func (r DeviceRules) And(other DeviceRules) DeviceRules {
	both := DeviceRules{Allow: other.Allow, Deny: slices.Clone(r.Deny)}
	if len(r.Allow) > 0 {
		listed := DeviceRules{Allow: other.Allow}
		both.Allow = slices.DeleteFunc(slices.Clone(r.Allow), func(d Device) bool { return !listed.Allows(d) })
	}
	for _, d := range other.Deny {
		if !slices.Contains(both.Deny, d) {
			both.Deny = append(both.Deny, d)
		}
	}
	return both
}

// HugePageName spells a page size as the names of the hugetlb files do.
func HugePageName(bytes uint64) string {
	switch {
	case bytes >= 1<<30:
		return fmt.Sprint(bytes>>30, "GB")
	case bytes >= 1<<20:
		return fmt.Sprint(bytes>>20, "MB")
	}
	return fmt.Sprint(bytes>>10, "KB")
}

// HugePageLimitFile returns the file that limits a cgroup's pages of one size.
func HugePageLimitFile(c cgroupfs.Cgroup, pageSize string) string {
	if c.V2 {
		return c.File("hugetlb." + pageSize + ".max")
	}
	return c.File("hugetlb." + pageSize + ".limit_in_bytes")
}
