package cgroupfs

import (
	"bytes"
	"fmt"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
)

// LimitMemory implements [System].
func (h Host) LimitMemory(c Cgroup, memory, swap int64) error {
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

// Freeze implements [System].
func (h Host) Freeze(c Cgroup) error {
	if !c.V2 {
		return h.Budget.Borrow(func() error {
			return new(fs.FreezerGroup).Set(c.Dir, &cgroups.Resources{Freezer: cgroups.Frozen})
		})
	}
	// fs2 would stop the rest of the job for 10 s over one process in disk wait.
	if err := h.WriteFile(c.File("cgroup.freeze"), "1"); err != nil {
		return err
	}
	pause := syncx.Backoff{Max: 100 * time.Millisecond}
	for range 16 { // about 0.8 s of pauses
		events, err := h.ReadFile(c.File("cgroup.events"))
		if err != nil || bytes.Contains(events, []byte("frozen 1")) {
			return err
		}
		time.Sleep(pause.Next())
	}
	return fmt.Errorf("%s does not freeze", c.Dir)
}

// Thaw implements [System].
func (h Host) Thaw(c Cgroup) error {
	if c.V2 {
		return h.WriteFile(c.File("cgroup.freeze"), "0")
	}
	return h.WriteFile(c.File("freezer.state"), string(cgroups.Thawed))
}
