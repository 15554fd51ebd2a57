package hierarchy

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// A keeper is the parent of a step's tasks, and must outlive both the manager and
// an OOM kill in the step. All keepers share one cgroup beside the users', so
// they are under the prefix's limits and no job's, and survive whatever the steps
// survive. It is made for the first keeper, and pruned with the prefix.

func (t *tree) keepers() cgroupfs.Cgroup { return t.prefix.Child(cgroupfs.KeepersLeaf) }

// findTrackers notes the hierarchies, other than our own, by which systemd knows
// what to kill when the manager's unit stops. A relative prefix lies inside that
// unit in every hierarchy, so there is nothing to gain in these.
func (d *Driver) findTrackers(mounts cgroupfs.Mounts) error {
	if !filepath.IsAbs(d.cfg.Prefix) {
		return nil
	}
	for _, h := range []*cgroupfs.Hierarchy{mounts.V1(d.sys, "name=systemd"), mounts.V2(d.sys)} {
		isOurs := slices.ContainsFunc(d.joined, func(t *tree) bool { return t.Hierarchy == h })
		if h == nil || isOurs {
			continue
		}
		t, err := newTree(d.sys, h, d.cfg, false)
		if err != nil {
			return err
		}
		d.trackers = append(d.trackers, t)
	}
	return nil
}

// PlaceKeeper implements kept.Group.
//
// The process is moved, not born there. Agents remove the keepers' cgroup whenever
// it is empty, so only the lock could keep it for a birth. Nothing of a keeper is
// accounted, so nothing is lost by the move.
func (s *starter) PlaceKeeper(ctx context.Context, pid int) error {
	d := s.driver
	for _, t := range slices.Concat(d.joined, d.trackers) {
		err := retryIfGone(func() error {
			return t.lock.Do(ctx, func() error { return t.placeKeeper(pid) })
		})
		if cannotWrite(err) && slices.Contains(d.trackers, t) {
			d.cfg.Logger.Warn("cgroupacct: a keeper stays in the manager's unit, and ends with it", "mount", t.Mount, "reason", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// placeKeeper needs the lock.
func (t *tree) placeKeeper(pid int) error {
	err := t.makePrefix()
	if err == nil {
		_, err = t.mkdir(t.keepers(), openMode)
	}
	if err == nil && t.Has("cpuset") {
		err = cgroupfs.InheritCpuset(t.sys, t.keepers())
	}
	if err == nil {
		err = t.sys.WriteFile(t.keepers().File("cgroup.procs"), strconv.Itoa(pid))
	}
	if errors.Is(err, syscall.ESRCH) {
		return nil // it has ended, which its parent will see
	}
	if err != nil {
		return errors.Join(err, t.prune(t.prefix))
	}
	return nil
}

// pruneKeepers removes the keepers' cgroup wherever it is empty. Where there is
// none it takes no lock.
func (d *Driver) pruneKeepers(ctx context.Context) error {
	var errs []error
	for _, t := range slices.Concat(d.joined, d.trackers) {
		if cgroupfs.Exists(d.sys, t.keepers().Dir) {
			errs = append(errs, t.lock.Do(ctx, func() error { return t.prune(t.keepers()) }))
		}
	}
	return errors.Join(errs...)
}
