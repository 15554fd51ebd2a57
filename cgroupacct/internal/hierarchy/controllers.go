package hierarchy

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/limit"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/errkind"
)

// controllerName spells a controller as a version of cgroups does.
func controllerName(name string, v2 bool) string {
	switch {
	case name == "blkio" && v2:
		return "io"
	case name == "io" && !v2:
		return "blkio"
	}
	return name
}

// findControllers notes the tree of each controller that a step may ask for. It
// writes nothing, so that a host pays for a controller only once it is used.
func (d *Driver) findControllers(mounts cgroupfs.Mounts) error {
	d.controllers = map[string]*tree{"memory": d.memory, "cpuset": d.cpuset}
	for _, name := range slices.Concat(limit.OptionalControllers(), detailControllers, d.cfg.Controllers) {
		h := cmp.Or(mounts.V1(d.sys, controllerName(name, false)), mounts.V2(d.sys))
		if _, known := d.controllers[name]; known || h == nil {
			continue
		}
		trees := d.allTrees()
		if i := slices.IndexFunc(trees, func(t *tree) bool { return t.Hierarchy == h }); i >= 0 {
			d.controllers[name] = trees[i]
			continue
		}
		if h.V2 {
			continue // tasks cannot be started in it on this host
		}
		t, err := newTree(d.sys, h, d.cfg, false)
		if err == nil {
			err = t.checkAccess()
		}
		if cannotWrite(err) || errors.Is(err, errors.ErrUnsupported) {
			continue
		} else if err != nil {
			return err
		}
		d.controllers[name], d.optional = t, append(d.optional, t)
	}
	if d.cfg.Details {
		d.addDetailControllers()
	}
	return nil
}

// treesOf returns the trees that have the controllers.
func (d *Driver) treesOf(controllers []string) ([]*tree, error) {
	var trees []*tree
	for _, name := range controllers {
		if err := d.checkSteady(name); err != nil {
			return nil, err
		}
		t := d.controllers[name]
		if t == nil {
			return nil, failure.Unsupported(fmt.Sprintf("the limits or the configuration need a %s controller that this process may write", name))
		}
		trees = append(trees, t)
	}
	return distinctTrees(trees...), nil
}

// checkSteady refuses a controller out of which systemd may pull the tasks.
func (d *Driver) checkSteady(controller string) error {
	if why, isUnsteady := d.unsteady[controllerName(controller, false)]; isUnsteady {
		return why
	}
	return nil
}

// enable makes sure that c has those of the controllers that are in its tree. It
// needs the tree's lock.
func (d *Driver) enable(t *tree, c cgroupfs.Cgroup, controllers []string) error {
	for _, name := range controllers {
		// On v2, device rules are a program and no controller.
		if !t.V2 || d.controllers[name] != t || name == limit.DevicesController {
			continue
		}
		if err := t.checkCanHandDown(name); err != nil {
			return err
		}
		names, _ := cgroupfs.Below(t.base.Dir, c.Dir)
		if slices.Contains(d.cfg.Controllers, name) && strings.HasPrefix(names[len(names)-1], cgroupfs.StepPrefix) {
			names = append(names, cgroupfs.TaskPrefix) // these reach the tasks too
		}
		for depth := range names {
			if err := t.handDown(t.base.Child(names[:depth]...), controllerName(name, true)); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkCanHandDown guards the unified tree of a hybrid host, in which the manager
// has not stepped aside. The kernel would accept some controllers there, and then
// let no process into the cgroups below.
func (t *tree) checkCanHandDown(controller string) error {
	if t.delegates || t.base.Dir == t.Mount {
		return nil
	}
	pids, err := cgroupfs.Pids(t.sys, t.base.Dir)
	if err == nil && len(pids) > 0 {
		return failure.Mendable{
			Problem: fmt.Sprintf("%s holds processes, so it cannot hand the %s controller down", t.base.Dir, controller),
			Remedy:  "mount that controller as a v1 hierarchy, or set an absolute prefix",
		}
	}
	return err
}

// controlFile returns the path of one of the step's control files, in whichever
// hierarchy has it.
func (f *footprint) controlFile(name string) (string, error) {
	controller, _, hasDot := strings.Cut(name, ".")
	if controller == "" || !hasDot || strings.ContainsAny(name, "/\x00") {
		return "", fmt.Errorf("%.80q is not the name of a control file, such as io.max: %w", name, fs.ErrInvalid)
	}
	found := ""
	for _, p := range f.liveParts() {
		// On a hybrid host the unified tree has a lesser cpu.stat of its own.
		isPreferred := found == "" || p.tree.Has(controller)
		if isPreferred && cgroupfs.Exists(f.sys, p.step.File(name)) {
			found = p.step.File(name)
		}
	}
	if found == "" {
		return "", errkind.New(fmt.Sprintf("it has no file %.80q; the names differ between cgroup v1 and v2, and the controller must be in Config.Controllers", name), fs.ErrNotExist)
	}
	return found, nil
}

// ReadControl returns one of the step's control files without its last newline.
func (f *footprint) ReadControl(name string) (string, error) {
	path, err := f.controlFile(name)
	if err != nil {
		return "", err
	}
	data, err := f.sys.ReadFile(path)
	return strings.TrimSuffix(string(data), "\n"), err
}

// WriteControl sets one of the step's control files.
func (f *footprint) WriteControl(name, value string) error {
	if strings.HasPrefix(name, "cgroup.") || strings.HasPrefix(name, "freezer.") {
		return fmt.Errorf("%.80q moves, freezes or kills processes, which the step's own methods do: %w", name, fs.ErrInvalid)
	}
	path, err := f.controlFile(name)
	if err != nil {
		return err
	}
	// The kernel ignores a write of no bytes, so a newline stands for an empty value.
	return f.sys.WriteFile(path, cmp.Or(value, "\n"))
}
