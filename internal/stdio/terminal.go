package stdio

import (
	"context"
	"os"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/syncx"
)

// A Terminal is a task's pseudo-terminal, and its [Input].
//
// Reading it ends with EIO, once it is released and no process holds it. It holds
// the task's end open until Release. A terminal that nobody holds reads as ended, yet
// its task could open /dev/tty again and would then block.
//
// The typing lock lets one caller type at a time, and guards the fields below it.
// The goroutine that repeats the end of input types without it, so whoever takes
// the lock stops that goroutine first.
type Terminal struct {
	master, slave *os.File
	held          context.Context // ends with Release
	release       context.CancelFunc

	typing        syncx.Mutex
	lineLength    int    // bytes typed since the kernel last passed a line on
	midLine       bool   // the last byte typed did not end a line
	stopRepeating func() // nil unless the input has ended
}

// openTerminal opens a terminal of the given size; 0 by 0 means 24 by 80.
func openTerminal(rows, columns uint16) (*Terminal, error) {
	blocking, slave, err := pty.Open()
	if err != nil {
		return nil, err
	}
	defer blocking.Close()
	t := &Terminal{slave: slave}
	t.master, err = pollableCopy(blocking)
	if err != nil {
		slave.Close()
		return nil, err
	}
	t.held, t.release = context.WithCancel(context.Background())
	if rows == 0 && columns == 0 {
		rows, columns = 24, 80
	}
	if err := t.Resize(rows, columns); err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

func pollableCopy(file *os.File) (pollable *os.File, err error) {
	err = WithDescriptor(file, func(fd int) error {
		if err := unix.SetNonblock(fd, true); err != nil {
			return err
		}
		duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return err
		}
		pollable = os.NewFile(uintptr(duplicate), "terminal")
		return nil
	})
	return pollable, os.NewSyscallError("fcntl", err)
}

// Resize sets the terminal's size, unless it has been hung up.
func (t *Terminal) Resize(rows, columns uint16) error {
	return unlessGone(WithDescriptor(t.master, func(fd int) error {
		return os.NewSyscallError("ioctl", unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: columns}))
	}))
}

// Release implements [Input]. What the task has printed can still be read.
func (t *Terminal) Release() {
	t.release()
	t.slave.Close()
}

// Close releases the terminal and hangs it up.
func (t *Terminal) Close() {
	t.Release()
	t.master.Close()
}
