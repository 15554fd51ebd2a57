package systemd

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	sdbus "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Scope is a delegated unit that systemd can make for this process.
type Scope struct {
	move
	host       systemdHost
	id         string
	properties []sdbus.Property
}

func (s *Scope) name() string { return "jobstep-" + s.id + ".scope" }

// Slice returns the slice that the scope will be in.
func (s *Scope) Slice() string { return s.slice }

// planScope returns a scope that is safe to ask for. It changes nothing.
func (h systemdHost) planScope(p place, cfg Config) (*Scope, error) {
	m, ok := p.nearestMove(h.uid)
	switch {
	case cfg.KeepForRecovery:
		return nil, failure.Mendable{Problem: "no later manager would find the steps that KeepForRecovery leaves there"}
	case h.uid != 0 && !h.memory.V2:
		return nil, failure.Mendable{Problem: "on cgroup v1 systemd delegates to root alone", Remedy: "run as root, or boot with systemd.unified_cgroup_hierarchy=1"}
	case !ok || len(p.below) > 0:
		return nil, wouldEscape("that unit")
	}
	if err := h.checkNoLimits(p, m); err != nil {
		return nil, err
	}
	// Each manager has this scope, and so shows what its version can set on one.
	known, err := h.units.properties(unit{name: "init.scope", manager: m.manager})
	if err != nil {
		return nil, err
	}
	if err := h.checkUserHasMemory(m); err != nil {
		return nil, err
	}
	tasksMax, err := h.tasksMaxOf(m)
	if err != nil {
		return nil, err
	}
	id, err := processID()
	if err != nil {
		return nil, err
	}

	s := &Scope{move: m, host: h, id: id}
	s.set("Description", "Job steps of process "+fmt.Sprint(os.Getpid()))
	s.set("Slice", m.slice)
	s.set("Delegate", true)
	s.set("PIDs", []uint32{0}) // the sender; in a pid namespace our number is someone else's
	s.set("TasksMax", tasksMax)
	for _, accounting := range []string{"MemoryAccounting", "CPUAccounting", "TasksAccounting"} {
		s.set(accounting, true)
	}
	s.set("CollectMode", "inactive-or-failed")
	if _, ok := known["OOMPolicy"]; ok {
		s.set("OOMPolicy", "continue") // one task's OOM kill must not end the rest
	}
	if !m.leavesLogin() {
		s.set("PartOf", []string{m.leaves[0].name}) // stopping that still stops us
	}
	return s, nil
}

func (s *Scope) set(name string, value any) {
	s.properties = append(s.properties, sdbus.Property{Name: name, Value: dbus.MakeVariant(value)})
}

// Parent returns a cgroup above the scope, which has the controllers that it will.
func (m move) Parent(in *cgroupfs.Hierarchy) cgroupfs.Cgroup {
	if m.manager == systemManager {
		return in.Top()
	}
	return cgroupfs.Cgroup{Hierarchy: in, Dir: fmt.Sprintf("%s%s/user@%d.service", in.Mount, userSlice(m.manager), m.manager)}
}

// UserDelegateRemedy says how a user manager gets every controller.
const UserDelegateRemedy = `as root, run "systemctl edit user@.service" and set Delegate=yes, then log out everywhere and in again`

func (h systemdHost) checkUserHasMemory(m move) error {
	if m.manager == systemManager {
		return nil
	}
	if has, err := cgroupfs.Lists(h.sys, m.Parent(h.memory).File("cgroup.controllers"), "memory"); err != nil || has {
		return err
	}
	return failure.Mendable{Problem: "the user manager does not have the memory controller", Remedy: UserDelegateRemedy}
}

// processID names this process's scope. The start time tells it from a dead
// process of the same pid whose tasks live on.
func processID() (string, error) {
	self, err := procfs.Self()
	if err != nil {
		return "", err
	}
	stat, err := self.Stat()
	return fmt.Sprintf("%d-%d", os.Getpid(), stat.Starttime), err
}

// enter moves the process into the scope for good. systemd removes the scope,
// and all beneath it, when its last process ends.
func (s *Scope) enter(ctx context.Context) error {
	releaseLogin := func() {}
	if s.leavesLogin() {
		var err error
		releaseLogin, err = holdLogin()
		if err != nil {
			return fmt.Errorf("keep the login session open: %w", err)
		}
	}
	buses := newBuses(ctx, s.host.uid)
	defer buses.close()
	u := unit{name: s.name(), manager: s.manager}
	err := buses.startTransientUnit(u, s.properties)
	if err == nil {
		err = buses.awaitActive(u)
	}
	if err == nil {
		err = s.checkInside()
	}
	// A request that was given up may still succeed, and then needs the login.
	if err != nil && ctx.Err() == nil {
		releaseLogin()
	}
	return err
}

// checkInside catches a scope that existed already, and that the process has left.
func (s *Scope) checkInside() error {
	p, err := s.host.ownPlace(s.host.memory)
	if err != nil {
		return err
	}
	if len(p.units) == 0 || p.unit().name != s.name() {
		return fmt.Errorf("%s is running, but the process is not in it", s.name())
	}
	return nil
}

// holdLogin leaves an idle shell in the login session until release is called or
// this process ends. Without it, "nohup manager &" and a logout would leave the
// session empty, and systemd would stop the user manager with every job in it.
func holdLogin() (release func(), err error) {
	var pipe [2]int // bare descriptors, which no finalizer closes
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	release = func() { _ = unix.Close(pipe[1]) }
	readEnd := os.NewFile(uintptr(pipe[0]), "pipe")
	defer readEnd.Close()
	// In the background, so that it is no child of ours.
	shell := exec.Command("/bin/sh", "-c", "read -r end <&3 &", "jobstep-holds-this-session")
	shell.Dir, shell.Env, shell.ExtraFiles = "/", []string{}, []*os.File{readEnd}
	shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := shell.Run(); err != nil {
		release()
		return nil, err
	}
	return release, nil
}
