package cgroupfs

import (
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
	"github.com/opencontainers/cgroups/fs2"
)

// v1Controller is one of the controllers of opencontainers' package fs.
type v1Controller interface {
	Set(dir string, limits *cgroups.Resources) error
}

// setResources writes the limits of one controller.
func (h Host) setResources(c Cgroup, v1 v1Controller, limits *cgroups.Resources) error {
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

// LimitCPU implements [Limiter].
func (h Host) LimitCPU(c Cgroup, quota int64) error {
	err := h.setResources(c, new(fs.CpuGroup), &cgroups.Resources{CpuQuota: quota, CpuPeriod: CPUPeriod})
	if !c.V2 && errors.Is(err, syscall.EINVAL) {
		return fmt.Errorf("%w (on cgroup v1 no quota may exceed that of a cgroup above it)", err)
	}
	return err
}

// LimitPids implements [Limiter].
func (h Host) LimitPids(c Cgroup, pids int64) error {
	return h.setResources(c, new(fs.PidsGroup), &cgroups.Resources{PidsLimit: &pids})
}

// LimitHugePages implements [Limiter].
func (h Host) LimitHugePages(c Cgroup, pageSize string, bytes int64) error {
	if bytes == NoLimit {
		bytes = math.MaxInt64
	}
	limit := &cgroups.HugepageLimit{Pagesize: pageSize, Limit: uint64(bytes)}
	return h.setResources(c, new(fs.HugetlbGroup), &cgroups.Resources{HugetlbLimit: []*cgroups.HugepageLimit{limit}})
}
