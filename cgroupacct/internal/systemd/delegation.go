// Package systemd finds out whether systemd has delegated the place where steps
// are to go, and asks it for a scope where it has not.
package systemd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/cgroupacct/internal/kernel"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/syncx"
	"golang.org/x/sys/unix"
)

// systemdTimeout bounds the questions to systemd, and then the wait for a scope.
const systemdTimeout = 30 * time.Second

// Config says where the steps are to go.
type Config struct {
	Prefix          string
	KeepForRecovery bool
	AllowScope      bool // the process may be moved to a new scope
	Logger          *slog.Logger
}

// Delegation is the right to write where the prefix is, as far as systemd goes.
// systemd rewrites the cgroups that it has not delegated whenever it reloads.
type Delegation struct {
	Unit  string // that has delegated the prefix
	Scope *Scope // to enter first
	// Unmanaged is set where systemd runs, but the prefix is outside its units.
	Unmanaged bool
	// Unsteady has the v1 controllers that steps must do without, and why.
	Unsteady map[string]failure.Mendable
}

// scopeTurn lets one Open at a time decide on a move, which takes the whole
// process and so every other Node along.
var scopeTurn syncx.Mutex

func runsSystemd(sys cgroupfs.Files) bool {
	_, isHost := sys.(cgroupfs.Host)
	return isHost && cgroupfs.Exists(sys, "/run/systemd/system")
}

// Obtain refuses a prefix that is systemd's, or moves to a scope.
func Obtain(ctx context.Context, sys cgroupfs.Files, mounts cgroupfs.Mounts, cfg Config) (Delegation, error) {
	if cfg.AllowScope && runsSystemd(sys) {
		if err := scopeTurn.Lock(ctx); err != nil {
			return Delegation{}, err
		}
		defer scopeTurn.Unlock()
	}
	d, err := Find(ctx, sys, mounts, cfg)
	if err != nil || d.Scope == nil {
		return d, err
	}
	if err := askSystemd(ctx, d.Scope.enter); err != nil {
		return d, fmt.Errorf("ask systemd for a scope in %s: %w", d.Scope.slice, err)
	}
	cfg.Logger.Info("cgroupacct: moved to a delegated scope", "unit", d.Scope.name(), "slice", d.Scope.slice)
	return d, nil
}

// askSystemd bounds a request. Any failure but the end of the caller's context
// means that this host does not serve us, so that a fallback may.
func askSystemd(ctx context.Context, request func(context.Context) error) error {
	bounded, cancel := context.WithTimeout(ctx, systemdTimeout)
	defer cancel()
	switch err := request(bounded); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, errors.ErrUnsupported):
		return err
	case bounded.Err() != nil:
		return failure.Unsupported(fmt.Sprintf("systemd did not answer within %s", systemdTimeout))
	default:
		return failure.Unsupported(err.Error())
	}
}

// Find returns the right that there is to the prefix, and changes nothing.
func Find(ctx context.Context, sys cgroupfs.Files, mounts cgroupfs.Mounts, cfg Config) (d Delegation, err error) {
	if !runsSystemd(sys) {
		return d, nil
	}
	h := systemdHost{
		sys: sys, mounts: mounts, uid: os.Geteuid(),
		memory:  cmp.Or(mounts.V1(sys, "memory"), mounts.V2(sys)),
		tracker: cmp.Or(mounts.V2(sys), mounts.V1(sys, "name=systemd")),
	}
	if h.memory == nil || h.tracker == nil || h.tracker.Root != "/" {
		return d, nil // no accounting at all, or a subtree that was mounted for us
	}
	err = askSystemd(ctx, func(ctx context.Context) error {
		buses := newBuses(ctx, h.uid)
		defer buses.close()
		h.units = buses
		d, err = h.delegation(cfg)
		if err == nil {
			d.Unsteady = h.unsteadyControllers()
		}
		return err
	})
	return d, err
}

// systemdHost is a host that systemd has booted.
type systemdHost struct {
	sys     cgroupfs.Files
	mounts  cgroupfs.Mounts
	memory  *cgroupfs.Hierarchy
	tracker *cgroupfs.Hierarchy // in which every unit has a cgroup
	units   *buses
	uid     int
}

func (h systemdHost) delegation(cfg Config) (Delegation, error) {
	if !filepath.IsAbs(cfg.Prefix) {
		return h.delegationOfCaller(cfg)
	}
	d, err := h.delegationOfPrefix(cfg.Prefix)
	if err != nil {
		return d, err
	}
	return d, h.checkTasksStayPut(cfg.Prefix)
}

func (h systemdHost) delegationOfPrefix(prefix string) (Delegation, error) {
	names, err := cgroupfs.SplitPrefix(prefix)
	p := placeOf(names)
	if err != nil || len(p.units) == 0 {
		return Delegation{Unmanaged: true}, err
	}
	u := p.unit()
	if u.canDelegate() && !cgroupfs.Exists(h.sys, h.tracker.Mount+u.path) {
		return Delegation{}, failure.Mendable{
			Problem: fmt.Sprintf("the prefix %s is inside %s, which is not running", prefix, u.name),
			Remedy:  "start that unit before the manager",
		}
	}
	if delegated, err := h.isDelegated(u); err != nil || delegated {
		return Delegation{Unit: u.name}, err
	}
	return Delegation{}, failure.Mendable{
		Problem: fmt.Sprintf("the prefix %s is inside %s, which systemd has not delegated", prefix, u.name),
		Remedy:  "put it inside a unit with Delegate=yes",
	}
}

// checkTasksStayPut guards an absolute prefix on v1. Unless tasks also join the
// unified tree, systemd counts them to the caller's unit, and pulls them back
// there whenever a neighbour changes which controllers that unit has.
func (h systemdHost) checkTasksStayPut(prefix string) error {
	joinsUnified := h.tracker.V2 && kernel.Of(h.sys).CanCloneInto()
	if h.memory.V2 || joinsUnified {
		return nil
	}
	p, err := h.ownPlace(h.tracker)
	if err != nil || len(p.units) == 0 {
		return err
	}
	if delegated, err := h.isDelegated(p.unit()); err != nil || delegated {
		return err
	}
	return failure.Mendable{
		Problem: fmt.Sprintf("the process is in %s, which is not delegated, so on cgroup v1 systemd would take its tasks out of %s", p.unit().name, prefix),
		Remedy:  "run it in a unit with Delegate=yes",
	}
}

func (h systemdHost) delegationOfCaller(cfg Config) (Delegation, error) {
	p, err := h.ownPlace(h.tracker)
	if err != nil {
		return Delegation{}, err
	}
	// On v1 a batch system moves its jobs in the memory hierarchy alone.
	inMemory, err := h.ownPlace(h.memory)
	if err != nil || len(p.units) == 0 {
		return Delegation{Unmanaged: true}, err
	}
	if len(inMemory.units) == 0 && h.wasPlacedByOthers(h.memory, p) {
		return Delegation{Unmanaged: true}, nil
	}
	u := p.unit()
	delegated, err := h.isDelegated(u)
	if err != nil {
		return Delegation{}, err
	}
	if delegated {
		return Delegation{Unit: u.name}, h.checkSubgroup(p)
	}
	refusal := failure.Mendable{
		Problem: "the process is in " + u.name + ", which systemd has not delegated",
		Remedy:  "run it in a unit with Delegate=yes",
	}
	if !cfg.AllowScope {
		refusal.Remedy += ", or set Config.SystemdScope"
		return Delegation{}, refusal
	}
	s, err := h.planScope(p, cfg)
	if err != nil {
		if m, ok := errors.AsType[failure.Mendable](err); ok {
			err, refusal.Remedy = errors.New(m.Problem), cmp.Or(m.Remedy, refusal.Remedy)
		}
		refusal.Problem += ", and cannot move to a scope: " + err.Error()
		return Delegation{}, refusal
	}
	return Delegation{Scope: s}, nil
}

func (h systemdHost) ownPlace(in *cgroupfs.Hierarchy) (place, error) {
	own, err := in.Own(h.sys)
	if err != nil {
		return place{}, err
	}
	names, _ := cgroupfs.Below(in.Mount, own.Dir)
	return placeOf(names), nil
}

// wasPlacedByOthers reports whether the process is anywhere in a hierarchy but
// where systemd puts it: in its unit or, on v1, somewhere above.
func (h systemdHost) wasPlacedByOthers(in *cgroupfs.Hierarchy, p place) bool {
	own, err := in.Own(h.sys)
	return err != nil || !cgroupfs.IsWithin(own.Dir, in.Mount+p.unit().path)
}

func (h systemdHost) isDelegated(u unit) (bool, error) {
	if !u.canDelegate() {
		return false, nil
	}
	dir := h.tracker.Mount + u.path
	// Newer systemd marks the cgroup, which spares the bus.
	var mark [1]byte
	if n, err := unix.Getxattr(dir, "user.delegate", mark[:]); err == nil && n == 1 && mark[0] == '1' {
		return true, nil
	}
	if info, err := h.sys.Stat(dir); err == nil && u.manager == systemManager && info.UID != 0 {
		return true, nil // only delegation gives a system unit's cgroup to a user
	}
	if !h.units.reaches(u) {
		return false, nil
	}
	properties, err := h.units.properties(u)
	if err != nil {
		return false, fmt.Errorf("cannot tell whether %s is delegated: %w", u.name, err)
	}
	return properties["Delegate"] == true, nil
}

// checkSubgroup explains what would otherwise look like a missing Delegate=yes.
func (h systemdHost) checkSubgroup(p place) error {
	if !h.memory.V2 || len(p.below) != 1 || p.below[0] == cgroupfs.ManagerLeaf {
		return nil
	}
	u := p.unit()
	if on, err := cgroupfs.Lists(h.sys, h.memory.Mount+u.path+"/"+cgroupfs.SubtreeControl, "memory"); err != nil || on {
		return err
	}
	return failure.Mendable{
		Problem: fmt.Sprintf("the process is in the sub-cgroup %s of %s, which has no memory controller", p.below[0], u.name),
		Remedy:  "start it with ExecStart=, and set DelegateSubgroup=" + cgroupfs.ManagerLeaf + " or none",
	}
}
