package spawn

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A child gets a copy of each descriptor of the thread that forks it, and closes those
// at its exec. Closing a file on NFS waits for its server. So a manager that has any file
// open on a dead server, such as its profile or its log, could start no keeper.

// Starter starts keepers from a thread that has none of the process's files.
type Starter struct {
	socket   *os.File // takes the descriptors of each request to the thread
	turn     chan struct{}
	requests chan func(thread *starterThread)
}

// Keeper is a keeper's process, as it is to start.
type Keeper struct {
	Path      string
	Args, Env []string
	// Files are its descriptors from 2 on. None may be on storage that can hang.
	Files []*os.File
	// Enter, unless nil, moves the calling thread to the keeper's namespaces. It may use
	// no descriptor but those that it opens and closes.
	Enter func() error
}

// starterThread is what the thread has in its own table of descriptors.
type starterThread struct {
	socket, null int
	home         *View // nil until it first leaves
	err          error // set if it could not return there
}

// NewStarter returns when the thread has closed its copies, which is why that is done early.
// Give Enter either to all of a Starter's keepers or to none: after that, its thread no
// longer follows the process's working directory.
func NewStarter(ctx context.Context) (*Starter, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	// This also has the runtime open its poller now, which the thread must share.
	s := &Starter{socket: os.NewFile(uintptr(ends[0]), "starter"), turn: make(chan struct{}, 1), requests: make(chan func(*starterThread))}
	ready := make(chan error, 1)
	go func() {
		_ = OnSpareThread(func() error {
			s.serve(ends[1], ready)
			return nil
		})
	}()
	select {
	case err = <-ready:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close ends the thread, and harms no keeper. No Start may be under way or follow.
func (s *Starter) Close() {
	close(s.requests)
	_ = s.socket.Close()
}

func (s *Starter) serve(socket int, ready chan<- error) {
	// A host that forbids this has keepers started all the same, from the process's table.
	if err := unix.Unshare(unix.CLONE_FILES); err == nil {
		var other sync.WaitGroup
		other.Go(func() { _ = unix.Close(socket) }) // on another thread, and so the process's copy
		other.Wait()
		closeAllBut(socket)
	}
	defer unix.Close(socket)
	null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if ready <- os.NewSyscallError("open "+os.DevNull, err); err != nil {
		return
	}
	defer unix.Close(null)
	thread := &starterThread{socket: socket, null: null}
	for request := range s.requests {
		request(thread)
	}
	if thread.home != nil {
		thread.home.Close()
	}
}

// closeAllBut spares the runtime's poller too, which any thread may wake.
func closeAllBut(socket int) {
	const table = "/proc/thread-self/fd/"
	entries, _ := os.ReadDir(table) // at worst a start waits, as it would without us
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		kind, err := os.Readlink(table + entry.Name())
		if err == nil && fd != socket && kind != "anon_inode:[eventpoll]" && kind != "anon_inode:[eventfd]" {
			_ = unix.Close(fd)
		}
	}
}

// Start returns the pid of a child in a session of its own. ctx bounds the wait for its turn.
func (s *Starter) Start(ctx context.Context, k Keeper) (pid int, err error) {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	// It is to have the process's own OOM score, and not that of a task that is being forked.
	err = withOOMScore(func(own int) int { return own }, func() error {
		if err := SendFiles(s.socket, k.Files...); err != nil {
			return err
		}
		done := make(chan error)
		s.requests <- func(thread *starterThread) {
			var err error
			pid, err = thread.start(k)
			done <- err
		}
		return <-done
	})
	return pid, err
}

func (t *starterThread) start(k Keeper) (pid int, err error) {
	fds, err := ReceiveFiles(t.socket, len(k.Files))
	if err != nil {
		return 0, err
	}
	files := []uintptr{uintptr(t.null), uintptr(t.null)}
	for _, fd := range fds {
		defer unix.Close(fd)
		files = append(files, uintptr(fd))
	}
	if k.Enter != nil {
		if err := t.noteHome(); err != nil {
			return 0, err
		}
		defer t.goHome()
		if err := k.Enter(); err != nil {
			return 0, err
		}
	}
	pid, err = syscall.ForkExec(k.Path, k.Args, &syscall.ProcAttr{Env: k.Env, Files: files, Sys: &syscall.SysProcAttr{Setsid: true}})
	if err != nil {
		return 0, &os.PathError{Op: "fork/exec", Path: k.Path, Err: err}
	}
	return pid, nil
}

func (t *starterThread) noteHome() (err error) {
	if t.home == nil {
		t.home, err = OpenView("/proc/thread-self")
	}
	return errors.Join(err, t.err)
}

// goHome lets go of a job's namespaces, which must end with the job.
func (t *starterThread) goHome() {
	if t.home.isOwn() { // as when the host has refused it new ones
		return
	}
	if err := t.home.Enter(); err != nil {
		t.err = fmt.Errorf("return from another job's namespaces: %w", err)
	}
}
