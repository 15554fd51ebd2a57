package limit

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

// Reclaim comes from cgroup.conf, and acts only on v1.
type Reclaim struct {
	SoftLimits bool // the allocated memory is a soft limit
	Swappiness *int
}

// limitMemory sets a plan's limits on memory and swap, or lifts them.
func (w Writer) limitMemory(c cgroupfs.Cgroup, p Plan, memory int64) error {
	swap := int64(p.Swap)
	if swap == UnlimitedSwap {
		swap = kernel.NoLimit
	}
	return w.Kernel.LimitMemory(c, memory, swap)
}

// steerReclaim tells v1 what to take first when the node runs short. It has no
// limit on swap alone, so only its swappiness keeps a step out of swap.
func (w Writer) steerReclaim(c cgroupfs.Cgroup, p Plan) error {
	if p.Memory == 0 && !p.Lift.Memory && w.Reclaim.Swappiness == nil {
		return nil
	}
	if w.Reclaim.SoftLimits && (p.Memory > 0 || p.Lift.Memory) {
		soft := cmp.Or(int64(min(p.AllocatedMemory, p.Memory)), kernel.NoLimit)
		if err := w.Files.WriteFile(c.File("memory.soft_limit_in_bytes"), strconv.FormatInt(soft, 10)); err != nil {
			return err
		}
	}
	swappiness, err := w.swappinessFor(c, p)
	if err != nil {
		return err
	}
	// A job's steps have a swappiness of their own. New ones inherit the job's.
	if !strings.HasPrefix(filepath.Base(c.Dir), cgroupfs.StepPrefix) {
		return w.Files.WriteFile(c.File(swappinessFile), swappiness)
	}
	return cgroupfs.Walk(w.Files, c.Dir, func(at cgroupfs.Cursor) error {
		return cgroupfs.IgnoreGone(at.WriteFile(swappinessFile, swappiness))
	})
}

const swappinessFile = "memory.swappiness"

func (w Writer) swappinessFor(c cgroupfs.Cgroup, p Plan) (string, error) {
	switch {
	case w.Reclaim.Swappiness != nil:
		return strconv.Itoa(*w.Reclaim.Swappiness), nil
	case p.Memory > 0 && p.Swap == 0:
		return "0", nil
	}
	inherited, err := w.Files.ReadFile(c.Parent().File(swappinessFile))
	return strings.TrimSpace(string(inherited)), err
}
