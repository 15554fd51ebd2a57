package hierarchy

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// Site is the prefix's place in one hierarchy, for a caller that wants to see what
// steps could do there without making one.
type Site struct{ tree *tree }

// AccountingSites returns those that [Open] chose. All but memory may be zero.
func (d *Driver) AccountingSites() (memory, cpu, freezer, cpuset Site) {
	return Site{d.memory}, Site{d.cpu}, Site{d.freezer}, Site{d.cpuset}
}

// SiteOf says where a step would get a controller, or why it would not.
func (d *Driver) SiteOf(controller string) (Site, error) {
	t := d.controllers[controller]
	if t == nil {
		return Site{}, fmt.Errorf("there is no %s controller that this process may write", controller)
	}
	return Site{t}, d.checkSteady(controller)
}

// Base returns the cgroup at which the way to the prefix begins.
func (s Site) Base() cgroupfs.Cgroup { return s.tree.base }

// WithPrefix makes the prefix for the length of look, which runs under the lock.
func (s Site) WithPrefix(ctx context.Context, look func(prefix cgroupfs.Cgroup) error) error {
	t := s.tree
	return t.lock.Do(ctx, func() error {
		err := t.makePrefix()
		if err == nil {
			err = look(t.prefix)
		}
		return errors.Join(err, t.prune(t.prefix))
	})
}

// WithProbe is WithPrefix for a cgroup below it that nobody else uses.
func (s Site) WithProbe(ctx context.Context, try func(probe cgroupfs.Cgroup) error) error {
	return s.WithPrefix(ctx, func(prefix cgroupfs.Cgroup) error {
		probe := prefix.Child("check." + rand.Text())
		if _, err := s.tree.mkdir(probe, privateMode); err != nil {
			return err
		}
		return errors.Join(try(probe), s.tree.sys.Rmdir(probe.Dir))
	})
}

// CheckCanHandDown says why a controller that the v2 base has could not reach a step.
func (s Site) CheckCanHandDown(controller string) error { return s.tree.checkCanHandDown(controller) }
