package hierarchy

import (
	"cmp"
	"math"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// UnlimitedSwap as the Swap of [Limits] sets no limit on swap.
const UnlimitedSwap = math.MaxInt64 / 2

// limitMemory sets a plan's limits on memory and swap, or lifts them.
func (d *Driver) limitMemory(c cgroupfs.Cgroup, p plan, memory int64) error {
	swap := int64(p.Swap)
	if swap == UnlimitedSwap {
		swap = kernel.NoLimit
	}
	return d.kernel.LimitMemory(c, memory, swap)
}

// steerReclaim tells v1 what to take first when the node runs short. It has no
// limit on swap alone, so only its swappiness keeps a step out of swap.
func (d *Driver) steerReclaim(c cgroupfs.Cgroup, p plan) error {
	if p.Memory == 0 && !p.Lift.Memory && d.cfg.Swappiness == nil {
		return nil
	}
	if d.cfg.SoftLimits && (p.Memory > 0 || p.Lift.Memory) {
		soft := cmp.Or(int64(min(p.AllocatedMemory, p.Memory)), kernel.NoLimit)
		if err := d.sys.WriteFile(c.File("memory.soft_limit_in_bytes"), strconv.FormatInt(soft, 10)); err != nil {
			return err
		}
	}
	swappiness, err := d.swappinessFor(c, p)
	if err != nil {
		return err
	}
	// A job's steps have a swappiness of their own. New ones inherit the job's.
	if !strings.HasPrefix(filepath.Base(c.Dir), cgroupfs.StepPrefix) {
		return d.sys.WriteFile(c.File(swappinessFile), swappiness)
	}
	return cgroupfs.Walk(d.sys, c.Dir, func(at cgroupfs.Cursor) error {
		return cgroupfs.IgnoreGone(at.WriteFile(swappinessFile, swappiness))
	})
}

const swappinessFile = "memory.swappiness"

func (d *Driver) swappinessFor(c cgroupfs.Cgroup, p plan) (string, error) {
	switch {
	case d.cfg.Swappiness != nil:
		return strconv.Itoa(*d.cfg.Swappiness), nil
	case p.Memory > 0 && p.Swap == 0:
		return "0", nil
	}
	inherited, err := d.sys.ReadFile(c.Parent().File(swappinessFile))
	return strings.TrimSpace(string(inherited)), err
}
