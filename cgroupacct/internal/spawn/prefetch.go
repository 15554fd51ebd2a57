package spawn

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Go forks with vfork, in a call that the garbage collector must wait for. While
// a child waits for storage before its exec, the next collection stops the whole
// parent. A wait in an ordinary system call stops nobody else, so we first touch
// what exec will need.

const (
	// headSize covers a script's first line, and an ELF file's name for its loader.
	headSize = 4096
	// maxInterpreters is as deep as the kernel goes.
	maxInterpreters = 6
	// prefetchGrace is how long storage has before a context can end the wait.
	prefetchGrace = time.Second
)

// WhenReadable calls start for cmd once its storage answers. It may first call it
// for a shell that waits in cmd's place.
func WhenReadable(ctx context.Context, cmd *exec.Cmd, start func(*exec.Cmd) error) error {
	if err := prefetch(ctx, cmd, start); err != nil {
		return err
	}
	return start(cmd)
}

// prefetch waits until storage has served cmd's directory, its program and that
// program's interpreters. It fails only if ctx ends first: what is wrong with
// the command is for exec to say.
//
// A file may be out of our reach, as on NFS that squashes root, or under a
// lease. A shell then reads it as the command's user. start must start that
// shell as it would start cmd.
func prefetch(ctx context.Context, cmd *exec.Cmd, start func(*exec.Cmd) error) error {
	if cmd.Err != nil {
		return nil
	}
	// The goroutine may outlive this call, so it gets a copy.
	paths := &exec.Cmd{Path: cmd.Path, Dir: cmd.Dir, SysProcAttr: &syscall.SysProcAttr{}}
	if cmd.SysProcAttr != nil {
		paths.SysProcAttr.Chroot = cmd.SysProcAttr.Chroot
	}
	done := make(chan string, 1)
	go func() { done <- touchFiles(paths) }()

	var unreached string
	grace := time.NewTimer(prefetchGrace)
	defer grace.Stop()
	select {
	case unreached = <-done:
	case <-grace.C:
		select {
		case unreached = <-done:
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return storageError(ctx, cmd)
		}
	}
	if unreached == "" || hasOwnUsers(cmd) {
		return nil
	}
	return readAsUser(ctx, cmd, unreached, start)
}

// hasOwnUsers reports whether the ids in cmd's Credential are of a new user
// namespace. Outside it they would be other users, perhaps root.
func hasOwnUsers(cmd *exec.Cmd) bool {
	attr := cmd.SysProcAttr
	return attr != nil && (attr.Cloneflags|attr.Unshareflags)&unix.CLONE_NEWUSER != 0
}

func storageError(ctx context.Context, cmd *exec.Cmd) error {
	return fmt.Errorf("wait for the storage of %s: %w", cmd.Path, ctx.Err())
}

// pathOf returns the path by which we reach what is name to the command.
func pathOf(cmd *exec.Cmd, name string) string {
	if !filepath.IsAbs(name) && cmd.Dir != "" {
		name = cmd.Dir + "/" + name
	}
	if filepath.IsAbs(name) {
		return cmd.SysProcAttr.Chroot + name
	}
	return name
}

// touchFiles returns the first path that is out of our reach, or "".
func touchFiles(cmd *exec.Cmd) (unreached string) {
	if _, err := os.Stat(pathOf(cmd, ".")); isOutOfReach(err) {
		unreached = pathOf(cmd, ".")
	}
	name := cmd.Path
	for range maxInterpreters {
		head, err := readHead(pathOf(cmd, name))
		if isOutOfReach(err) {
			return pathOf(cmd, name)
		}
		name = interpreterOf(head)
		if name == "" {
			break
		}
	}
	return unreached
}

func isOutOfReach(err error) bool {
	return errors.Is(err, os.ErrPermission) || errors.Is(err, unix.EWOULDBLOCK)
}

// readHead returns the beginning of a program. A user chose the path, and merely
// opening a device or a pipe has effects, so it looks before it opens.
func readHead(path string) ([]byte, error) {
	handle, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(handle)
	var file unix.Stat_t
	if err := unix.Fstat(handle, &file); err != nil {
		return nil, err
	}
	if file.Mode&unix.S_IFMT != unix.S_IFREG || file.Mode&0o111 == 0 {
		return nil, nil
	}
	fd, err := unix.Open("/proc/self/fd/"+strconv.Itoa(handle), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	head := make([]byte, headSize)
	n, err := unix.Read(fd, head)
	return head[:max(n, 0)], err
}

// interpreterOf returns the file that the kernel opens next for a program that
// begins with head, or "".
func interpreterOf(head []byte) string {
	if script, ok := bytes.CutPrefix(head, []byte("#!")); ok {
		name := bytes.TrimLeft(script, " \t")
		if end := bytes.IndexAny(name, " \t\n\x00"); end >= 0 {
			name = name[:end]
		}
		return string(name)
	}
	return loaderOf(head)
}

// loaderOf returns the PT_INTERP of a 64-bit ELF file, if that lies within head.
func loaderOf(head []byte) string {
	const (
		headerSize, tableOffsetAt, tableLengthAt = 64, 32, 56
		entrySize, entryOffsetAt, interpreter    = 56, 8, 3
	)
	if len(head) < headerSize || !bytes.HasPrefix(head, []byte("\x7fELF\x02")) {
		return ""
	}
	order := binary.NativeEndian
	from := func(offset uint64) []byte { return head[min(offset, uint64(len(head))):] }
	table := from(order.Uint64(head[tableOffsetAt:]))
	for range min(int(order.Uint16(head[tableLengthAt:])), len(table)/entrySize) {
		if order.Uint32(table) == interpreter {
			name, _, _ := bytes.Cut(from(order.Uint64(table[entryOffsetAt:])), []byte{0})
			return string(name)
		}
		table = table[entrySize:]
	}
	return ""
}

// readAsUser has a shell read the first line of path. The shell is part of the
// task, so a signal to the step may end it early, and then another takes over.
func readAsUser(ctx context.Context, cmd *exec.Cmd, path string, start func(*exec.Cmd) error) error {
	const attempts = 16
	for range attempts {
		shell := exec.Command("/bin/sh", "-c", `test -d "$2/."; test -f "$1" && read -r line <"$1"`, "jobstep-prefetch", path, cmd.Dir)
		shell.Env = []string{}
		if cmd.SysProcAttr != nil {
			shell.SysProcAttr = &syscall.SysProcAttr{Credential: cmd.SysProcAttr.Credential}
		}
		started := start(shell) == nil
		if !started {
			break // the command may start all the same
		}
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			_ = shell.Wait()
		}()
		select {
		case <-ended:
		case <-ctx.Done():
			_ = shell.Process.Kill()
		}
		if ctx.Err() != nil {
			return storageError(ctx, cmd)
		}
		if shell.ProcessState == nil || shell.ProcessState.Exited() {
			break
		}
	}
	return nil
}
