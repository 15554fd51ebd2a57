package limit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// With this mount option, which systemd sets from 259 on, huge pages count against
// memory.max. The kernel never kills for one: a task whose next huge page does not
// fit repeats the fault for ever (seen on Linux 6.12 and 7.2). So a cgroup that has a memory
// limit must be kept from huge pages altogether.
const chargeHugePagesOption = "memory_hugetlb_accounting"

// ErrHugePagesSpin says why a memory limit and huge pages cannot be had together.
var ErrHugePagesSpin = failure.Mendable{
	Problem: "cgroup2 is mounted with " + chargeHugePagesOption + ", where a task that takes a huge page at its memory limit spins for ever",
	Remedy:  "drop that option: mount --options-mode=ignore -o remount,nosuid,nodev,noexec,nsdelegate,memory_recursiveprot /sys/fs/cgroup",
}

// ChargesHugePages reports whether a hierarchy, which may be nil, counts huge pages as memory.
func ChargesHugePages(memory *cgroupfs.Hierarchy) bool {
	return memory != nil && memory.V2 && slices.Contains(memory.Options, chargeHugePagesOption)
}

// HugePagesOnOffer returns the sizes of which a task could get a huge page now.
func HugePagesOnOffer(sys cgroupfs.Files) (sizes []jobstep.Size) {
	for size := jobstep.Size(SmallestHugePage); size <= LargestHugePage; size *= 2 {
		isAboveZero := func(file string) bool {
			count, err := sys.ReadFile(fmt.Sprintf("/sys/kernel/mm/hugepages/hugepages-%dkB/%s", uint64(size>>10), file))
			return err == nil && strings.TrimSpace(string(count)) != "0"
		}
		if isAboveZero("nr_hugepages") || isAboveZero("nr_overcommit_hugepages") {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// HugePages is a host's huge pages, as they bear on memory limits.
type HugePages struct {
	Files  cgroupfs.Files
	Memory cgroupfs.Cgroup // where the way to the prefix begins in the memory hierarchy
}

// Charged returns the sizes that a cgroup with a memory limit must be denied.
func (h HugePages) Charged() []jobstep.Size {
	if !ChargesHugePages(h.Memory.Hierarchy) {
		return nil
	}
	return HugePagesOnOffer(h.Files)
}

// Check refuses limits under which a task could spin.
func (h HugePages) Check(limits Limits) error {
	if limits.Memory == 0 {
		return nil
	}
	for _, size := range h.Charged() {
		if limits.HugePages[size] > 0 {
			return fmt.Errorf("huge pages cannot be granted beside a memory limit: %w", ErrHugePagesSpin)
		}
		if err := CheckController(h.Files, h.Memory, HugetlbController); err != nil {
			return fmt.Errorf("a memory limit needs huge pages denied, but %w: %w", err, ErrHugePagesSpin)
		}
	}
	return nil
}
