package native

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"reflect"
	"sync"
	"syscall"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/attach"
)

// stdio holds both ends of a task's descriptors 0 to 2. Any of them may be nil.
// Our ends do not block, so that deadlines work; the task's do.
type stdio struct {
	ours, theirs [3]*os.File
}

func closeAll(files [3]*os.File) {
	for _, file := range files {
		if file != nil {
			file.Close()
		}
	}
}

func (s *stdio) openPipes(withStdin bool) error {
	for fd, name := range []string{"stdin", "stdout", "stderr"} {
		if fd == 0 && !withStdin {
			continue
		}
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return os.NewSyscallError("pipe2", err)
		}
		ours, theirs := ends[0], ends[1]
		if fd == 0 {
			ours, theirs = theirs, ours
		}
		err := unix.SetNonblock(ours, true)
		s.ours[fd], s.theirs[fd] = os.NewFile(uintptr(ours), name), os.NewFile(uintptr(theirs), name)
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *stdio) openTerminal(size attach.WindowSize) error {
	master, slave, err := pty.Open()
	if err != nil {
		return err
	}
	defer master.Close()
	s.theirs = [3]*os.File{slave, slave, slave}
	// Input and output each get a descriptor, to be closed in their own time.
	err = withDescriptor(master, func(fd int) error {
		if err := unix.SetNonblock(fd, true); err != nil {
			return err
		}
		for i := range 2 {
			dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
			if err != nil {
				return err
			}
			s.ours[i] = os.NewFile(uintptr(dup), "terminal")
		}
		return nil
	})
	if err != nil {
		return err
	}
	if size == (attach.WindowSize{}) {
		size = attach.WindowSize{Rows: 24, Columns: 80}
	}
	return setWindowSize(s.ours[0], size)
}

func setWindowSize(terminal *os.File, size attach.WindowSize) error {
	return withDescriptor(terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}

// endOfInput returns the keys that make a read of the terminal return nothing.
func endOfInput(terminal *os.File, midLine bool) (keys []byte, err error) {
	err = withDescriptor(terminal, func(fd int) error {
		modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
		if err != nil {
			return err
		}
		keys = []byte{modes.Cc[unix.VEOF]}
		if midLine && modes.Lflag&unix.ICANON != 0 { // the first only ends the line
			keys = append(keys, keys[0])
		}
		return nil
	})
	return keys, err
}

// giveTo lets a task that runs as another user open /dev/stdout and its like.
// Only root can do that, and the task's descriptors work without it.
func (s *stdio) giveTo(uid uint32) {
	for _, file := range s.theirs {
		if file != nil {
			_ = file.Chown(int(uid), -1)
		}
	}
}

func (s *stdio) handTo(cmd *exec.Cmd, terminal bool) {
	if s.theirs[0] != nil {
		cmd.Stdin = s.theirs[0]
	}
	cmd.Stdout, cmd.Stderr = s.theirs[1], s.theirs[2]
	if terminal {
		var attr syscall.SysProcAttr
		if cmd.SysProcAttr != nil {
			attr = *cmd.SysProcAttr // a copy, since tasks may share one
		}
		// A new session is a new process group too, and asking for both fails.
		attr.Setsid, attr.Setpgid, attr.Setctty, attr.Ctty = true, false, true, 0
		cmd.SysProcAttr = &attr
	}
}

// managerWriters keeps os/exec's promise that a writer which is both Stdout and
// Stderr gets one write at a time.
func managerWriters(cmd *exec.Cmd) [2]io.Writer {
	if cmd.Stdout != nil && reflect.ValueOf(cmd.Stdout).Comparable() && cmd.Stdout == cmd.Stderr {
		shared := &lockedWriter{w: cmd.Stdout}
		return [2]io.Writer{shared, shared}
	}
	return [2]io.Writer{cmd.Stdout, cmd.Stderr}
}

type lockedWriter struct {
	mu sync.Mutex
	w  io.Writer
}

func (l *lockedWriter) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(p)
}

// isGone reports whether a write failed because the task takes no more input.
func isGone(err error) bool {
	return errors.Is(err, os.ErrClosed) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EIO)
}
