package kernel

import (
	"bytes"
	"fmt"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
)

// Freezer stops and continues every process in and below a cgroup.
type Freezer interface {
	// Freeze gives up within about a second.
	Freeze(c cgroupfs.Cgroup) error
	Thaw(c cgroupfs.Cgroup) error
}

func (h host) Freeze(c cgroupfs.Cgroup) error {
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

func (h host) Thaw(c cgroupfs.Cgroup) error {
	if c.V2 {
		return h.WriteFile(c.File("cgroup.freeze"), "0")
	}
	return h.WriteFile(c.File("freezer.state"), string(cgroups.Thawed))
}
