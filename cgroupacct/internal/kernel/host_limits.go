package kernel

import (
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
	"github.com/opencontainers/cgroups/fs2"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// v1Controller is one of the controllers of opencontainers' package fs.
type v1Controller interface {
	Set(dir string, limits *cgroups.Resources) error
}

// setResources writes the limits of one controller.
func (h host) setResources(c cgroupfs.Cgroup, v1 v1Controller, limits *cgroups.Resources) error {
	limits.SkipDevices = len(limits.Devices) == 0
	return h.Budget.Borrow(func() error {
		if !c.V2 {
			return v1.Set(c.Dir, limits)
		}
		manager, err := fs2.NewManager(&cgroups.Cgroup{}, c.Dir)
		if err != nil {
			return err
		}
		return manager.Set(limits)
	})
}

func (h host) LimitCPU(c cgroupfs.Cgroup, quota int64) error {
	err := h.setResources(c, new(fs.CpuGroup), &cgroups.Resources{CpuQuota: quota, CpuPeriod: CPUPeriod})
	if !c.V2 && errors.Is(err, syscall.EINVAL) {
		return fmt.Errorf("%w (on cgroup v1 no quota may exceed that of a cgroup above it)", err)
	}
	return err
}

func (h host) LimitPids(c cgroupfs.Cgroup, pids int64) error {
	return h.setResources(c, new(fs.PidsGroup), &cgroups.Resources{PidsLimit: &pids})
}

func (h host) LimitHugePages(c cgroupfs.Cgroup, pageSize string, bytes int64) error {
	if bytes == NoLimit {
		bytes = math.MaxInt64
	}
	limit := &cgroups.HugepageLimit{Pagesize: pageSize, Limit: uint64(bytes)}
	return h.setResources(c, new(fs.HugetlbGroup), &cgroups.Resources{HugetlbLimit: []*cgroups.HugepageLimit{limit}})
}

func (h host) LimitMemory(c cgroupfs.Cgroup, memory, swap int64) error {
	limits := &cgroups.Resources{Memory: memory}
	// A kernel that does not account for swap has neither file.
	if cgroups.PathExists(c.File("memory.swap.max")) || cgroups.PathExists(c.File("memory.memsw.limit_in_bytes")) {
		limits.MemorySwap = memory + swap
		if swap == NoLimit {
			limits.MemorySwap = NoLimit
		}
	}
	return h.setResources(c, new(fs.MemoryGroup), limits)
}
