package survey

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/cgroupacct/internal/hierarchy"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Availability says whether a step could have one controller.
type Availability struct {
	Mount   string // where the controller is, if it can be had
	Problem error  // why it cannot
	V2      bool
}

// tryControllers looks at each controller that a limit may need.
func (s *Survey) tryControllers(ctx context.Context, d *hierarchy.Driver) {
	s.Controllers = map[string]Availability{}
	for _, name := range limit.OptionalControllers() {
		site, err := d.SiteOf(name)
		if err != nil {
			s.Controllers[name] = Availability{Problem: err}
			continue
		}
		s.Controllers[name] = Availability{site.Base().Mount, s.tryController(ctx, site, name), site.Base().V2}
	}
}

// tryController enables nothing, since that could not be undone beside running jobs.
func (s *Survey) tryController(ctx context.Context, site hierarchy.Site, name string) error {
	if name == limit.DevicesController {
		// Only an attempt shows whether this process may set the rules.
		denyNull := kernel.DeviceRules{Deny: []kernel.Device{{Major: 1, Minor: 3}}}
		return site.WithProbe(ctx, func(probe cgroupfs.Cgroup) error { return kernel.Of(s.Sys).LimitDevices(probe, denyNull) })
	}
	return site.WithPrefix(ctx, func(prefix cgroupfs.Cgroup) error {
		switch {
		case prefix.V2:
			return cmp.Or(limit.CheckController(s.Sys, site.Base(), name), site.CheckCanHandDown(name))
		case name == limit.CPUController && !limit.HasCPUQuota(s.Sys, prefix):
			return errors.New("the kernel is built without CONFIG_CFS_BANDWIDTH")
		}
		return nil
	})
}

// lookForControllers is tryControllers without a driver: it says what the kernel
// offers, or what a scope would get.
func (s *Survey) lookForControllers() {
	s.Controllers = map[string]Availability{}
	for _, name := range limit.OptionalControllers() {
		h := cmp.Or(s.Mounts.V1(s.Sys, name), s.Mounts.V2(s.Sys))
		if h == nil {
			s.Controllers[name] = Availability{Problem: fmt.Errorf("there is no %s controller", name)}
			continue
		}
		found := Availability{Mount: h.Mount, V2: h.V2}
		c := h.Top()
		if s.Right.Scope != nil {
			c = s.Right.Scope.Parent(h)
		}
		why, isUnsteady := s.Right.Unsteady[name]
		switch {
		case isUnsteady:
			found.Problem = why
		case name == limit.DevicesController:
			if s.Right.Scope != nil && !s.Sys.Writable(h.Top().File("cgroup.procs")) {
				found.Problem = errors.New("device rules need root")
			}
		case h.V2 && name == limit.HugetlbController && s.Right.Scope != nil:
			// The top of the hierarchy has it, but systemd hands it down to no unit.
			found.Problem = errors.New("systemd gives no scope the hugetlb controller")
		case h.V2:
			found.Problem = limit.CheckController(s.Sys, c, name)
		}
		s.Controllers[name] = found
	}
}
