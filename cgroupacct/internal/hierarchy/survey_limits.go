package hierarchy

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Availability says whether a step could have one controller.
type Availability struct {
	Mount   string // where the controller is, if it can be had
	Problem error  // why it cannot
	V2      bool
}

// tryControllers looks at each controller that a limit may need.
func (s *Survey) tryControllers(ctx context.Context, d *Driver) {
	s.Controllers = map[string]Availability{}
	for _, name := range optionalControllers {
		t := d.controllers[name]
		if t == nil {
			s.Controllers[name] = Availability{Problem: fmt.Errorf("there is no %s controller that this process may write", name)}
			continue
		}
		if err := d.checkSteady(name); err != nil {
			s.Controllers[name] = Availability{Problem: err}
			continue
		}
		err := t.lock.Do(ctx, func() error {
			err := t.makePrefix()
			if err == nil {
				err = t.tryController(name)
			}
			return errors.Join(err, t.prune(t.prefix))
		})
		s.Controllers[name] = Availability{t.Mount, err, t.V2}
	}
}

// tryController enables nothing, since that could not be undone beside running jobs.
func (t *tree) tryController(name string) error {
	switch {
	case name == devicesController:
		// Only an attempt shows whether this process may set the rules.
		probe := t.prefix.Child("check." + rand.Text())
		if _, err := t.mkdir(probe, privateMode); err != nil {
			return err
		}
		err := t.kernel.LimitDevices(probe, kernel.DeviceRules{Deny: standardDevices[:1]})
		return errors.Join(err, t.sys.Rmdir(probe.Dir))
	case t.V2:
		return cmp.Or(listsController(t.sys, t.base, name), t.checkCanHandDown(name))
	case name == cpuController && !cgroupfs.Exists(t.sys, cpuQuotaFile(t.prefix)):
		return errors.New("the kernel is built without CONFIG_CFS_BANDWIDTH")
	}
	return nil
}

// lookForControllers is tryControllers without a driver: it says what the kernel
// offers, or what a scope would get.
func (s *Survey) lookForControllers() {
	s.Controllers = map[string]Availability{}
	for _, name := range optionalControllers {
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
		case name == devicesController:
			if s.Right.Scope != nil && !s.Sys.Writable(h.Top().File("cgroup.procs")) {
				found.Problem = errors.New("device rules need root")
			}
		case h.V2 && name == hugetlbController && s.Right.Scope != nil:
			// The top of the hierarchy has it, but systemd hands it down to no unit.
			found.Problem = errors.New("systemd gives no scope the hugetlb controller")
		case h.V2:
			found.Problem = listsController(s.Sys, c, name)
		}
		s.Controllers[name] = found
	}
}

func listsController(sys cgroupfs.System, c cgroupfs.Cgroup, name string) error {
	listed, err := cgroupfs.Lists(sys, c.File("cgroup.controllers"), name)
	if err == nil && !listed {
		return fmt.Errorf("%s does not have the %s controller", c.Dir, name)
	}
	return err
}
