package keeper

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"golang.org/x/sys/unix"
)

// A keeper is started as: step-keeper -jobstep-keeper STEP [state] [stdin] [stdout] [stderr] [job]
//
// The step's id is there for ps. The words after it say which of the descriptors
// below it has. Its stderr takes its last words.
const (
	ProgramName = "step-keeper"
	Flag        = "-jobstep-keeper"
)

// The descriptors that a keeper is started with. It closes every other one.
const (
	// With a state directory this is a listening socket, to which the manager has
	// connected. Without one the manager sends each connection through it.
	doorFD = 3 + iota
	stateDirFD
	stdinFD
	stdoutFD
	stderrFD
	jobFD
)

// Arguments returns a keeper's command line and its descriptors from 3 on. stateDir may be nil.
func Arguments(step string, door, stateDir *os.File, files Files) (args []string, extra []*os.File) {
	args = []string{ProgramName, Flag, step}
	given := []*os.File{stateDir, files.Stdin, files.Stdout, files.Stderr, files.Job}
	for i, name := range []string{"state", "stdin", "stdout", "stderr", "job"} {
		if given[i] != nil {
			args = append(args, name)
		}
	}
	return args, append([]*os.File{door}, given...)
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

	given := func(name string, fd int) *os.File {
		if !slices.Contains(os.Args[3:], name) {
			return nil
		}
		syscall.CloseOnExec(fd)
		return os.NewFile(uintptr(fd), name)
	}
	stateDir := given("state", stateDirFD)
	if slices.Contains(os.Args[3:], "job") {
		_ = syscall.SetNonblock(jobFD, true) // or closing it would wait for its reader
	}
	files := Files{given("stdin", stdinFD), given("stdout", stdoutFD), given("stderr", stderrFD), given("job", jobFD)}
	syscall.CloseOnExec(doorFD)
	if err := syscall.SetNonblock(doorFD, true); err != nil {
		return fmt.Errorf("no socket to listen on: %w", err)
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

	k, door := New(children, files), os.NewFile(doorFD, "door")
	k.endOnRequest(stateDir)
	if files.Job != nil {
		go k.serveJob(files.Job)
	}
	if stateDir != nil {
		go k.accept(door)
		go k.leaveWhenUnreachable(stateDir)
	} else {
		go k.endWithManager(door)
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
		fd, err := readDescriptor(door, receiveDescriptor)
		if err != nil {
			break
		}
		if fd >= 0 {
			go k.Serve(os.NewFile(uintptr(fd), "manager"))
		}
	}
	k.cancelAndLeave("its manager died", nil)
}

// receiveDescriptor returns -1 if there was no room for it.
func receiveDescriptor(door int) (int, error) {
	control := make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := unix.Recvmsg(door, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return -1, err
	}
	if n == 0 {
		return -1, unix.EPIPE
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlSize])
	for _, message := range messages {
		if fds, _ := unix.ParseUnixRights(&message); len(fds) == 1 {
			return fds[0], nil
		}
	}
	return -1, nil
}
