package releaseagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

const (
	hookFile   = "release_agent"
	notifyFile = "notify_on_release"
)

// Hook is a program that a v1 kernel calls when a cgroup becomes empty.
type Hook struct {
	// Program is the absolute path of release-agent, or of a link to it. The
	// kernel runs it as root, and cannot give it further arguments. Only root may
	// be able to change it, or any directory or link on the way to it.
	Program string
	// Controllers names the hierarchies. The default is the one in a name such as
	// release_memory, or else those of memory, cpuacct, freezer and cpuset.
	Controllers []string
	// Replace allows Install to displace another program.
	Replace bool
}

// Install makes the kernel call a hook. If a hierarchy has another one, nothing
// changes and the error matches [fs.ErrExist]. Without v1 hierarchies it matches
// [errors.ErrUnsupported].
//
// A cgroup inherits notify_on_release when it is made. Install sets it in the job
// hierarchies that exist, and where new ones start: at the mount point and in the
// caller's own cgroup. So a manager calls it each time that it starts.
func (a *Agent) Install(ctx context.Context, hook Hook) error {
	return wrap("install", hook.Program, a.install(ctx, hook))
}

func (a *Agent) install(ctx context.Context, hook Hook) error {
	hierarchies, err := a.hierarchiesOf(hook)
	if err != nil {
		return err
	}
	if err := a.checkProgram(hook.Program); err != nil {
		return err
	}
	for _, h := range hierarchies {
		if err := a.checkVacant(h, hook); err != nil {
			return err
		}
	}
	for _, h := range hierarchies {
		if err := a.locks[h].Do(ctx, func() error { return a.installIn(h, hook) }); err != nil {
			return err
		}
		// Jobs choose how many cgroups there are, so the lock is not held for this.
		if err := a.notifyBelow(place{Cgroup: h.Top()}); err != nil {
			return err
		}
	}
	return nil
}

func (a *Agent) installIn(h *cgroupfs.Hierarchy, hook Hook) error {
	if err := a.checkVacant(h, hook); err != nil {
		return err
	}
	if err := a.sys.WriteFile(h.Top().File(hookFile), hook.Program); err != nil {
		return err
	}
	bases := []cgroupfs.Cgroup{h.Top()}
	if own, err := h.Own(a.sys); err == nil {
		bases = append(bases, own)
	}
	for _, base := range bases {
		if err := a.sys.WriteFile(base.File(notifyFile), "1"); err != nil {
			return err
		}
	}
	return nil
}

// notifyBelow sets notify_on_release in each job hierarchy and on its parent. It
// sets it before it lists, so a cgroup that is made meanwhile inherits it.
func (a *Agent) notifyBelow(c place) error {
	if c.inJobs {
		if err := a.sys.WriteFile(c.File(notifyFile), "1"); err != nil {
			return cgroupfs.IgnoreGone(err)
		}
	}
	if c.depth >= maxSearchDepth || c.isTooDeep() {
		return nil
	}
	names, err := a.sys.Subdirs(c.Dir)
	errs := []error{cgroupfs.IgnoreGone(err)}
	for _, name := range names {
		child := a.prefix.child(c, name)
		if child.inJobs && !c.inJobs {
			errs = append(errs, cgroupfs.IgnoreGone(a.sys.WriteFile(c.File(notifyFile), "1")))
		}
		errs = append(errs, a.notifyBelow(child))
	}
	return errors.Join(errs...)
}

// Uninstall takes a hook out of the hierarchies that have it, and leaves any
// other program in place.
func (a *Agent) Uninstall(ctx context.Context, hook Hook) error {
	hierarchies, err := a.hierarchiesOf(hook)
	for _, h := range hierarchies {
		err = errors.Join(err, a.locks[h].Do(ctx, func() error {
			installed, err := a.installedHook(h)
			if err != nil || installed != hook.Program {
				return err
			}
			return a.sys.WriteFile(h.Top().File(hookFile), "\n") // an empty write changes nothing
		}))
	}
	return wrap("uninstall", hook.Program, err)
}

func (a *Agent) hierarchiesOf(hook Hook) ([]*cgroupfs.Hierarchy, error) {
	own, named := controllerOf(hook.Program)
	controllers, optional := hook.Controllers, false
	if len(controllers) == 0 && named {
		controllers = []string{own}
	} else if len(controllers) == 0 {
		controllers, optional = []string{"memory", "cpuacct", "freezer", "cpuset"}, true
	}
	var hierarchies []*cgroupfs.Hierarchy
	var missing error
	for _, controller := range controllers {
		h, err := a.hierarchyOf(controller)
		if err != nil {
			missing = err
			continue
		}
		served, _ := a.hierarchyOf(own)
		if named && served != h {
			return nil, fmt.Errorf("under that name it serves %s, not %s", own, controller)
		}
		if !slices.Contains(hierarchies, h) {
			hierarchies = append(hierarchies, h)
		}
	}
	if missing != nil && (!optional || len(hierarchies) == 0) {
		return nil, missing
	}
	return hierarchies, nil
}

func (a *Agent) checkVacant(h *cgroupfs.Hierarchy, hook Hook) error {
	installed, err := a.installedHook(h)
	if err == nil && installed != "" && installed != hook.Program && !hook.Replace {
		err = fmt.Errorf("%s has the release agent %q, which stays unless you ask to replace it: %w", h.Mount, installed, fs.ErrExist)
	}
	return err
}

func (a *Agent) installedHook(h *cgroupfs.Hierarchy) (string, error) {
	program, err := a.sys.ReadFile(h.Top().File(hookFile))
	return strings.TrimSpace(string(program)), err
}
