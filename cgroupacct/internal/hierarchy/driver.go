package hierarchy

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"slices"
	"strings"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/control"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/cgroupacct/internal/systemd"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/descriptors"
	"github.com/jobstep/jobstep/internal/errkind"
)

// Driver knows which hierarchy does which job. On v2 one does them all.
type Driver struct {
	sys    cgroupfs.System
	kernel kernel.Kernel
	cfg    Config
	claims *cgroupfs.Claims
	budget *cgroupfs.Budget
	bootID string

	commands control.Commands
	oom      oomMonitor

	memory               *tree
	cpu, freezer, cpuset *tree   // nil where the host has none that we may write
	joined               []*tree // those that every task is in, memory first
	trackers             []*tree // further ones that only keepers are in
	optional             []*tree // further ones that a step is in only if its limits need them

	controllers map[string]*tree            // where each one is that a limit may need
	unsteady    map[string]failure.Mendable // why a new step may not have one, by its v1 name
}

// Open finds the hierarchies, and proves that the prefix can be made in them.
func Open(ctx context.Context, cfg Config) (*Driver, error) {
	sys, err := cgroupfs.SystemOf(cfg.FS)
	if err != nil {
		return nil, err
	}
	if _, err := SplitPrefix(cfg.Prefix); err != nil {
		return nil, err
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	bootID, err := sys.ReadFile("/proc/sys/kernel/random/boot_id")
	if errkind.OutOfDescriptors(err) {
		return nil, err
	}
	budget := cgroupfs.NewBudget(cmp.Or(cfg.MaxOpenFiles, min(descriptors.Limit()/4, 16384)))
	_, isHost := sys.(cgroupfs.Host)
	if isHost {
		sys = cgroupfs.Host{Budget: budget}
	}
	d := &Driver{sys: sys, kernel: kernel.Of(sys), cfg: cfg, claims: cgroupfs.NewClaims(sys), budget: budget, bootID: strings.TrimSpace(string(bootID))}
	mounts, err := cgroupfs.ReadMounts(sys)
	if err == nil {
		var right systemd.Delegation
		right, err = systemd.Obtain(ctx, sys, mounts, cfg.ForSystemd())
		d.unsteady = right.Unsteady
	}
	if err == nil {
		err = d.chooseTrees(ctx, mounts)
	}
	if err == nil {
		err = d.findControllers(mounts)
	}
	if err == nil {
		err = d.findTrackers(mounts)
	}
	if err == nil && isHost {
		budget.OpenReserve()
	}
	if cannotWrite(err) {
		err = failure.Mendable{Problem: err.Error(), Remedy: "run as root, or in a delegated cgroup such as a systemd unit with Delegate=yes", Cause: err}
	}
	return d, err
}

func cannotWrite(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS)
}

// chooseTrees gives each job to a hierarchy. Only that of memory is required.
func (d *Driver) chooseTrees(ctx context.Context, mounts cgroupfs.Mounts) (err error) {
	v1 := func(controller string) *cgroupfs.Hierarchy { return mounts.V1(d.sys, controller) }
	unified := mounts.V2(d.sys)
	memory := cmp.Or(v1("memory"), unified)
	if memory == nil {
		return failure.Unsupported("no cgroup hierarchy with the memory controller is mounted")
	}
	d.memory, err = openTree(ctx, d.sys, memory, d.cfg, memory.V2)
	if err != nil {
		return err
	}
	// Controllers may share a hierarchy, which is opened once. After an error no
	// other is tried.
	opened := map[*cgroupfs.Hierarchy]*tree{nil: nil, memory: d.memory}
	firstUsable := func(choices ...*cgroupfs.Hierarchy) *tree {
		for _, h := range choices {
			if _, tried := opened[h]; !tried && err == nil {
				opened[h], err = d.openOptionalTree(ctx, h)
			}
			if opened[h] != nil {
				return opened[h]
			}
		}
		return nil
	}

	// On a hybrid host the unified tree stands in for two v1 ones, kills without
	// a race, and keeps tasks out of the cpu controller that shares cpuacct's mount.
	preferred := unified
	if !memory.V2 && !d.kernel.CanCloneInto() {
		preferred = nil
	}
	d.cpu = firstUsable(preferred, v1("cpuacct"), unified)
	d.freezer = firstUsable(preferred, v1("freezer"), unified)
	d.cpuset = firstUsable(v1("cpuset"))
	if v1("cpuset") == nil && memory.V2 {
		d.cpuset = d.memory
	}
	d.joined = distinctTrees(d.memory, d.cpu, d.freezer)
	if err != nil {
		return errors.Join(err, d.Close())
	}
	return nil
}

// openOptionalTree returns nil for a hierarchy that we must do without.
func (d *Driver) openOptionalTree(ctx context.Context, h *cgroupfs.Hierarchy) (*tree, error) {
	t, err := openTree(ctx, d.sys, h, d.cfg, false)
	// Only trouble that will pass is a reason to fail: the next Open would differ.
	isPassing := ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) || errkind.OutOfDescriptors(err)
	if err != nil && !isPassing {
		d.cfg.Logger.Info("cgroupacct: doing without a hierarchy", "mount", h.Mount, "reason", err)
		return nil, nil
	}
	return t, err
}

func distinctTrees(trees ...*tree) []*tree {
	var distinct []*tree
	for _, t := range trees {
		if t != nil && !slices.Contains(distinct, t) {
			distinct = append(distinct, t)
		}
	}
	return distinct
}

// allTrees returns every tree that a step may be in, memory first.
func (d *Driver) allTrees() []*tree {
	return append(distinctTrees(d.memory, d.cpu, d.freezer, d.cpuset), d.optional...)
}

// Dirs returns the prefix's directory in each tree, that of memory first.
func (d *Driver) Dirs() []string {
	var dirs []string
	for _, t := range slices.Concat(d.allTrees(), d.trackers) {
		dirs = append(dirs, t.prefix.Dir)
	}
	return dirs
}

// Close removes an empty keepers' cgroup, and undoes what Open did to the caller's own.
func (d *Driver) Close() error {
	defer d.budget.CloseReserve()
	errs := []error{d.pruneKeepers(context.Background())}
	for _, t := range d.allTrees() {
		errs = append(errs, t.close())
	}
	return errors.Join(errs...)
}
