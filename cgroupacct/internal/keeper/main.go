package keeper

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A keeper is started as: step-keeper -jobstep-keeper STEP [stdin] [stdout] [stderr]
//
// The step's id is there for ps. The words after it say which of the manager's
// [Files] it has, at the descriptors below.
const (
	ProgramName = "step-keeper"
	Flag        = "-jobstep-keeper"
)

// The descriptors that a keeper is started with.
const (
	listenerFD = 3 + iota // a listening socket, to which its manager has connected
	stateDirFD
	stdinFD
	stdoutFD
	stderrFD
)

// Arguments returns a keeper's command line and its descriptors from 3 on.
func Arguments(step string, listener, stateDir *os.File, files Files) (args []string, extra []*os.File) {
	args = []string{ProgramName, Flag, step}
	given := []*os.File{files.Stdin, files.Stdout, files.Stderr}
	for i, name := range []string{"stdin", "stdout", "stderr"} {
		if given[i] != nil {
			args = append(args, name)
		}
	}
	return args, append([]*os.File{listener, stateDir}, given...)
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

	inherited := func(name string, fd int) *os.File {
		if !slices.Contains(os.Args[3:], name) {
			return nil
		}
		syscall.CloseOnExec(fd)
		return os.NewFile(uintptr(fd), name)
	}
	syscall.CloseOnExec(listenerFD)
	syscall.CloseOnExec(stateDirFD)
	if err := syscall.SetNonblock(listenerFD, true); err != nil {
		return fmt.Errorf("no socket to listen on: %w", err)
	}
	children, err := newReaper()
	if err != nil {
		return fmt.Errorf("adopt the tasks' orphans: %w", err)
	}
	k := New(children, Files{inherited("stdin", stdinFD), inherited("stdout", stdoutFD), inherited("stderr", stderrFD)})
	go k.accept(os.NewFile(listenerFD, "listener"))

	for ticks := time.Tick(10 * time.Minute); ; {
		select {
		case <-k.exit:
			children.Signal(syscall.SIGKILL)
			return nil
		case <-ticks:
			k.closeIfForgotten()
		}
	}
}

// accept does without package net, for the sake of memory.
func (k *Keeper) accept(listener *os.File) {
	raw, _ := listener.SyscallConn()
	for {
		var fd int
		var err error
		pollErr := raw.Read(func(listener uintptr) bool {
			fd, _, err = unix.Accept4(int(listener), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(err, unix.EAGAIN)
		})
		if pollErr != nil || err != nil {
			time.Sleep(100 * time.Millisecond) // short of descriptors or memory
			continue
		}
		if !IsOwnUser(fd) {
			_ = unix.Close(fd)
			continue
		}
		go func() {
			k.Serve(os.NewFile(uintptr(fd), "manager"))
			k.closeIfUnplanned()
		}()
	}
}

// IsOwnUser reports whether the other end of a Unix socket is the caller's user.
func IsOwnUser(socket int) bool {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return err == nil && int(peer.Uid) == os.Geteuid() && int(peer.Uid) == os.Getuid()
}

// closeIfUnplanned ends a keeper whose manager died before it sent the plan.
func (k *Keeper) closeIfUnplanned() {
	k.mu.Lock()
	unplanned := k.plan == nil
	k.mu.Unlock()
	if unplanned {
		k.Close()
	}
}

// closeIfForgotten ends an idle keeper that no manager can find any more,
// because its state directory has been deleted.
func (k *Keeper) closeIfForgotten() {
	var dir unix.Stat_t
	deleted := unix.Fstat(stateDirFD, &dir) == nil && dir.Nlink == 0
	k.mu.Lock()
	idle := k.running == 0 && len(k.followers) == 0
	k.mu.Unlock()
	if deleted && idle {
		k.Close()
	}
}
