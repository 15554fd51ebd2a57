package limit

import (
	"cmp"
	"math"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/jobstep/jobstep"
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

// limitMemory sets a plan's limits on memory and swap, or lifts them. The kernel takes
// the two together, so it first puts in the plan the one that is to be kept.
func (w Writer) limitMemory(c cgroupfs.Cgroup, p *Plan) error {
	oldMemory, oldSwap := int64(kernel.NoLimit), int64(kernel.NoLimit)
	if p.Keep.Memory || p.Keep.Swap {
		oldMemory, oldSwap = w.memoryInForce(c)
	}
	if p.Keep.Memory && oldMemory != kernel.NoLimit {
		p.Memory = jobstep.Size(oldMemory)
	}
	if p.Keep.Swap && oldSwap != kernel.NoLimit {
		p.Swap = jobstep.Size(oldSwap)
	}
	swap := int64(p.Swap)
	if swap == UnlimitedSwap {
		swap = kernel.NoLimit
	}
	err := w.Kernel.LimitMemory(c, cmp.Or(int64(p.Memory), kernel.NoLimit), swap)
	if err != nil && oldSwap != kernel.NoLimit {
		// v1 may have taken one of its two files, and a repeat would keep a wrong difference.
		_ = w.Kernel.LimitMemory(c, oldMemory, oldSwap)
	}
	return err
}

// memoryInForce returns c's limits, or kernel.NoLimit. Without one on memory there is none on swap.
func (w Writer) memoryInForce(c cgroupfs.Cgroup) (memory, swap int64) {
	read := func(file string) int64 {
		text, _ := w.Files.ReadFile(c.File(file)) // a kernel may not account for swap
		n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
		if err != nil || n >= UnlimitedSwap { // v2 says "max", and v1 a number just below 1<<63
			return kernel.NoLimit
		}
		return n
	}
	if c.V2 {
		memory, swap = read("memory.max"), read("memory.swap.max")
	} else {
		memory, swap = read("memory.limit_in_bytes"), read("memory.memsw.limit_in_bytes")
	}
	switch {
	case memory == kernel.NoLimit || swap == kernel.NoLimit:
		return memory, kernel.NoLimit
	case c.V2:
		return memory, swap
	}
	return memory, swap - memory
}

// steerReclaim tells v1 what to take first when the node runs short. It has no
// limit on swap alone, so only its swappiness keeps a step out of swap.
func (w Writer) steerReclaim(c cgroupfs.Cgroup, p Plan) error {
	if p.Memory == 0 && !p.Lift.Memory && w.Reclaim.Swappiness == nil {
		return nil
	}
	if w.Reclaim.SoftLimits && !p.Keep.Memory && (p.Memory > 0 || p.Lift.Memory) {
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
