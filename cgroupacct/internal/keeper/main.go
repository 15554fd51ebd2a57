package keeper

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"golang.org/x/sys/unix"
)

// A keeper is started as: step-keeper -jobstep-keeper STEP [FILE...]
//
// The step's id is there for ps. Its stderr takes its last words, and descriptor 3 is its
// door, a socket. The first thing to come through that is the files which the words name.
// Without a state directory, each of the manager's connections follows.
const (
	ProgramName = "step-keeper"
	Flag        = "-jobstep-keeper"
	doorFD      = 3
)

// Handover is the files that a keeper's process is given. Each may be nil.
type Handover struct {
	Files
	// Listener is in the state directory, and the manager has connected to it.
	StateDir, Listener *os.File
}

func (h *Handover) byName() map[string]**os.File {
	return map[string]**os.File{
		"state": &h.StateDir, "socket": &h.Listener, "stdin": &h.Stdin, "stdout": &h.Stdout, "stderr": &h.Stderr, "job": &h.Job,
	}
}

// Send returns the command line of the keeper that has the other end of door. The
// files do not pass by inheritance, where closing a copy could wait for its storage.
func (h *Handover) Send(step string, door *os.File) (args []string, err error) {
	args = []string{ProgramName, Flag, step}
	var files []*os.File
	byName := h.byName()
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		if file := *byName[name]; file != nil {
			args, files = append(args, name), append(files, file)
		}
	}
	if files == nil {
		return args, nil
	}
	return args, spawn.SendFiles(door, files...)
}

func receiveHandover(names []string) (h Handover, err error) {
	if len(names) == 0 {
		return h, nil
	}
	fds, err := spawn.ReceiveFiles(doorFD, len(names))
	for i, fd := range fds {
		if names[i] == "socket" || names[i] == "job" {
			_ = syscall.SetNonblock(fd, true) // or closing it would wait for its reader
		}
		if file := h.byName()[names[i]]; file != nil {
			*file = os.NewFile(uintptr(fd), names[i])
		}
	}
	return h, err
}

// IsAsked reports whether this process was started to be a keeper.
func IsAsked() bool { return len(os.Args) > 2 && os.Args[1] == Flag }

// Main is a keeper's process. It never returns.
func Main() {
	if err := run(); err != nil {
		_, _ = os.Stderr.WriteString(ProgramName + ": " + err.Error() + "\n")
		os.Exit(2)
	}
	syscall.Exit(0) // os.Exit(0) would run the hooks of a manager's test binary
}

func run() error {
	if !IsAsked() {
		return errors.New("this program is started by a supervisor; name it in supervisor.Config.Keeper")
	}
	// As the manager's own program it would die by a pkill that is meant for that.
	_ = os.WriteFile("/proc/self/comm", []byte(ProgramName), 0)

	syscall.CloseOnExec(doorFD)
	if err := syscall.SetNonblock(doorFD, true); err != nil {
		return fmt.Errorf("no socket to listen on: %w", err)
	}
	given, err := receiveHandover(os.Args[3:])
	if err != nil {
		return err
	}
	strays, err := spawn.Inheritable()
	if err != nil {
		return err
	}
	for _, fd := range strays {
		_ = unix.Close(fd)
	}
	children, err := newReaper()
	if err != nil {
		return fmt.Errorf("adopt the tasks' orphans: %w", err)
	}

	k := New(children, given.Files)
	k.endOnRequest(given.StateDir)
	if given.Job != nil {
		go k.serveJob(given.Job)
	}
	if given.StateDir != nil {
		_ = unix.Close(doorFD)
		go k.accept(given.Listener)
		go k.leaveWhenUnreachable(given.StateDir)
	} else {
		go k.endWithManager(os.NewFile(doorFD, "door"))
	}
	children.lendThread(k.exit)
	if !children.IsEmpty() {
		children.killOnce()
	}
	return nil
}

// readDescriptor waits until take gives one. It does without package net, for the sake of memory.
func readDescriptor(door *os.File, take func(door int) (int, error)) (fd int, err error) {
	raw, _ := door.SyscallConn() // fails only for a nil file
	pollErr := raw.Read(func(door uintptr) bool {
		fd, err = take(int(door))
		return !errors.Is(err, unix.EAGAIN)
	})
	return fd, errors.Join(pollErr, err)
}

// accept serves whoever connects to the socket in the state directory.
func (k *Keeper) accept(listener *os.File) {
	for isFirst := true; ; {
		fd, err := readDescriptor(listener, func(listener int) (int, error) {
			fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return fd, err
		})
		switch {
		case err != nil:
			time.Sleep(100 * time.Millisecond) // short of descriptors or memory
		case !isOwnUser(fd):
			_ = unix.Close(fd)
		case isFirst:
			isFirst = false
			go k.serveStarter(os.NewFile(uintptr(fd), "manager"))
		default:
			go k.Serve(os.NewFile(uintptr(fd), "manager"))
		}
	}
}

// serveStarter serves the manager that started the keeper, which alone has the plan.
func (k *Keeper) serveStarter(conn *os.File) {
	k.Serve(conn)
	if !k.current().Planned {
		_, _ = os.Stderr.WriteString(wire.NeverPlanned + "\n")
		k.Close()
	}
}

func isOwnUser(socket int) bool {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && int(peer.Uid) == os.Geteuid() && int(peer.Uid) == os.Getuid()
}

// endWithManager serves the connections that come through door. When that ends, no
// manager can ever come again, so the step is cancelled.
func (k *Keeper) endWithManager(door *os.File) {
	for {
		fd, err := readDescriptor(door, func(door int) (int, error) {
			fds, err := spawn.ReceiveFiles(door, 1)
			if err != nil {
				return -1, err
			}
			return fds[0], syscall.SetNonblock(fds[0], true)
		})
		if err == nil {
			go k.Serve(os.NewFile(uintptr(fd), "manager"))
		} else if !errors.Is(err, unix.EMFILE) {
			break
		}
	}
	k.cancelAndLeave("its manager died", nil)
}
