package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/jobstep/jobstep/cgroupacct/internal/keeper"
	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
	"golang.org/x/sys/unix"
)

// keeperPatience is how long a keeper may take over what it does at once.
const keeperPatience = 10 * time.Second

// ownProgram stays the manager's own program even if an upgrade replaces the file.
const ownProgram = "/proc/self/exe"

func findKeeper(path string) (string, error) {
	if path == "" {
		return ownProgram, nil
	}
	path, err := exec.LookPath(path)
	if err != nil {
		return "", fmt.Errorf("Config.Keeper: %v", err) //nolint:errorlint // an exec.Error stands for a job's program
	}
	return filepath.Abs(path)
}

// spawnKeeper returns the first connection to a new keeper process. It is made
// before the process is, so a keeper whose manager dies just then finds it closed,
// and exits.
func (s *Step) spawnKeeper(ctx context.Context, plan *keeper.Plan, files keeper.Files) (conn io.ReadWriteCloser, err error) {
	listener, err := listen(s.dir.socketAddress())
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	// A descriptor of its own, or the keeper would hold the manager's lock.
	dir, err := s.dir.root.Open(s.dir.name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	if conn, err = s.dialKeeper(); err != nil {
		return nil, err
	}

	cmd := &exec.Cmd{Path: s.sup.cfg.Keeper, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	cmd.Args, cmd.ExtraFiles = keeper.Arguments(s.ID().String(), listener, dir, files)
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1") // each further one costs memory
	if !usesManagersDir(plan) {
		cmd.Dir = "/" // so that it keeps no mount busy
	}
	if err := s.cgroup.Start(launch.ForKeeper(ctx), 0, cmd); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("start the keeper: %w", err)
	}
	s.setKeeper(cmd.Process.Pid)
	s.keeperExit = make(chan struct{})
	go func() {
		defer close(s.keeperExit)
		launch.AwaitExit(cmd.Process.Pid)
		_ = cmd.Wait()
	}()
	return conn, nil
}

func usesManagersDir(plan *keeper.Plan) bool {
	isRelative := func(t keeper.TaskPlan) bool { return len(t.Dir) > 0 && t.Dir[0] != '/' }
	return isRelative(plan.Common) || slices.ContainsFunc(plan.Tasks, isRelative)
}

func listen(address string) (*os.File, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: address})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

func (d *stepDir) dial() (net.Conn, error) { return net.Dial("unix", d.socketAddress()) }

// dialKeeper returns a new connection to the step's keeper, wherever that runs.
func (s *Step) dialKeeper() (io.ReadWriteCloser, error) {
	if s.dir != nil {
		return s.dir.dial()
	}
	ours, theirs := net.Pipe()
	go s.inProcess.Serve(theirs)
	return ours, nil
}

// noKeeper is a connection that has ended, for a step whose keeper has.
func noKeeper() io.ReadWriteCloser {
	conn, _ := net.Pipe()
	_ = conn.Close()
	return conn
}

// endKeeper returns once the keeper has gone, as it must before its cgroup can.
func (s *Step) endKeeper() {
	s.lead.Close()
	if s.inProcess != nil {
		s.inProcess.Close()
		return
	}
	s.mu.Lock()
	process := s.saved.Keeper
	s.mu.Unlock()
	if s.hasRebooted || s.awaitDeath(process) {
		return
	}
	_ = process.Signal(syscall.SIGKILL)
	s.awaitDeath(process)
}

func (s *Step) awaitDeath(keeper launch.Process) (dead bool) {
	deadline := time.After(keeperPatience)
	for !errors.Is(keeper.Check(), syscall.ESRCH) {
		select {
		case <-s.keeperExit:
			return true
		case <-deadline:
			return false
		case <-time.After(5 * time.Millisecond):
		}
	}
	return true
}

// keepInProcess runs the keeper's code inside the manager.
func (s *Step) keepInProcess(files keeper.Files) (io.ReadWriteCloser, error) {
	var errs []error
	for _, file := range []**os.File{&files.Stdin, &files.Stdout, &files.Stderr} {
		if *file != nil {
			fd, err := unix.FcntlInt((*file).Fd(), unix.F_DUPFD_CLOEXEC, 3)
			*file, errs = os.NewFile(uintptr(fd), (*file).Name()), append(errs, err)
		}
	}
	s.inProcess = keeper.New(ownChildren{s.cgroup, s.sup.hasCgroups()}, files)
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("copy the standard streams: %w", err)
	}
	return s.dialKeeper()
}

// ownChildren makes the tasks children of the manager.
type ownChildren struct {
	step       *cgroupacct.Step
	hasCgroups bool
}

func (c ownChildren) Start(ctx context.Context, task int, cmd *exec.Cmd, _ launch.Placement) (func(func(keeper.Exit)), error) {
	if err := c.step.Start(ctx, task, cmd); err != nil {
		return nil, err
	}
	return func(exited func(keeper.Exit)) {
		go func() {
			_, err := c.step.Wait(task, cmd)
			if cmd.ProcessState == nil { // as when the manager ignores SIGCHLD
				exited(keeper.Exit{Unknown: err.Error()})
				return
			}
			exited(keeper.Exit{Status: cmd.ProcessState.Sys().(syscall.WaitStatus)})
		}()
	}, nil
}

func (c ownChildren) Signal(signal syscall.Signal) {
	ctx, cancel := context.WithTimeout(context.Background(), keeperPatience)
	defer cancel()
	_ = c.step.Signal(ctx, signal) // the supervisor's own kill follows, and reports any failure
}

func (ownChildren) Outcome() launch.Outcome { return launch.Outcome{} }

// Hold has nothing to do, since the step knows each pid before it is waited for.
func (ownChildren) Hold() (release func()) { return func() {} }

// Descriptors counts a pidfd for each task, and the files that make samples cheap.
func (c ownChildren) Descriptors(tasks, limit int) int {
	if c.hasCgroups {
		return tasks + min(8*tasks, limit/4)
	}
	return tasks
}
