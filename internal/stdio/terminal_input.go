package stdio

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/syncx"
)

// longLine is the length at which a line is passed on unfinished. In canonical
// mode the kernel drops, without a word, whatever a line has past 4,095 bytes.
const longLine = 4000

// WriteInput implements [Input]. The task gets a line of any length, a long one
// in several reads.
func (t *Terminal) WriteInput(ctx context.Context, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	return t.whileTyping(ctx, func(ctx context.Context) error {
		for len(data) > 0 {
			n, err := t.typeSome(ctx, data)
			if err != nil {
				return err
			}
			data = data[n:]
		}
		return nil
	})
}

// CloseInput implements [Input] by typing the end-of-file key.
//
// One key ends only one read, and is lost if the task changes the terminal's mode
// first, as a shell does around each command. So the key is typed again whenever
// the task has read everything, until Release or until more input comes.
func (t *Terminal) CloseInput(ctx context.Context) error {
	return t.whileTyping(ctx, func(ctx context.Context) error {
		modes, err := t.modes()
		if err != nil {
			return err
		}
		keys := []byte{modes.endOfFile()}
		if t.midLine && modes.isCanonical() {
			keys = append(keys, modes.endOfFile()) // the first only passes the line on
		}
		if err := writeAll(ctx, t.master, keys); err != nil {
			return err
		}
		t.startRepeating()
		return nil
	})
}

// whileTyping calls use with the typing lock, and a context that Release ends too.
func (t *Terminal) whileTyping(ctx context.Context, use func(context.Context) error) error {
	if err := t.typing.Lock(ctx); err != nil {
		return err
	}
	defer t.typing.Unlock()
	if t.stopRepeating != nil {
		t.stopRepeating()
		t.stopRepeating = nil
	}
	if t.held.Err() != nil {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(t.held, cancel)()
	err := use(ctx)
	if t.held.Err() != nil {
		return nil
	}
	return unlessGone(err)
}

// typeSome types data up to where a line grows long, and returns how much that was.
func (t *Terminal) typeSome(ctx context.Context, data []byte) (int, error) {
	if t.lineLength >= longLine {
		// The mode that counts is the one in which the kernel takes the bytes in,
		// and we know that only if nothing is queued ahead of them.
		if err := t.awaitRead(ctx); err != nil {
			return 0, err
		}
	}
	modes, err := t.modes()
	if err != nil {
		return 0, err
	}
	if t.lineLength >= longLine {
		switch {
		case !modes.isCanonical():
			t.lineLength = 0
		case modes.isOrdinary(data[0]):
			// After an ordinary byte, the key passes the line on and ends nothing.
			t.lineLength = 0
			return 1, writeAll(ctx, t.master, []byte{data[0], modes.endOfFile()})
		}
	}
	n := 0
	for _, key := range data {
		n++
		t.lineLength++
		t.midLine = key != '\n' && key != '\r'
		if modes.endsLine(key) {
			t.lineLength = 0
		}
		if t.lineLength >= longLine {
			break
		}
	}
	return n, writeAll(ctx, t.master, data[:n])
}

func (t *Terminal) startRepeating() {
	ctx, cancel := context.WithCancel(t.held)
	stopped := make(chan struct{})
	go func(midLine bool) {
		defer close(stopped)
		// It ends only when it is cancelled or the terminal is gone.
		_ = t.repeatEndOfFile(ctx, midLine)
	}(t.midLine)
	t.lineLength, t.midLine = 0, false
	t.stopRepeating = func() {
		cancel()
		<-stopped
	}
}

func (t *Terminal) repeatEndOfFile(ctx context.Context, midLine bool) error {
	// The pause lets a shell that has just read a command set the mode for it. In
	// raw mode the key may mean nothing to the program, so there the pause grows.
	shortest := syncx.Backoff{First: 200 * time.Millisecond, Max: time.Minute}
	pause := shortest
	for {
		if err := t.awaitRead(ctx); err != nil {
			return err
		}
		if err := pause.Wait(ctx); err != nil {
			return err
		}
		modes, err := t.modes()
		if err != nil {
			return err
		}
		key := modes.endOfFile()
		switch {
		case modes.isCanonical():
			pause = shortest
		case midLine:
			// A line editor takes the key for the end only on an empty line.
			key, midLine = '\n', false
		}
		if err := writeAll(ctx, t.master, []byte{key}); err != nil {
			return err
		}
	}
}

// awaitRead waits until the task has read all that it can.
func (t *Terminal) awaitRead(ctx context.Context) error {
	raw, err := t.master.SyscallConn()
	if err != nil {
		return err
	}
	defer interruptWrites(ctx, t.master)()
	// The kernel wakes our end's writers when the task reads, but not when the task
	// discards its input. The deadline is for that.
	recheck := syncx.Backoff{First: 100 * time.Millisecond, Max: time.Minute}
	for {
		_ = t.master.SetWriteDeadline(time.Now().Add(recheck.Next()))
		if err := ctx.Err(); err != nil {
			return err
		}
		err := raw.Write(func(uintptr) bool { return !t.hasUnreadInput() })
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return nil // if the terminal is gone, its next use says so
		}
	}
}

func (t *Terminal) hasUnreadInput() bool {
	var events int16
	_ = WithDescriptor(t.slave, func(fd int) error {
		polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		_, err := unix.Poll(polled, 0)
		for errors.Is(err, unix.EINTR) {
			_, err = unix.Poll(polled, 0)
		}
		events = polled[0].Revents
		return err
	})
	return events == unix.POLLIN
}

// terminalModes are the settings that the task has given its terminal.
type terminalModes struct{ *unix.Termios }

func (t *Terminal) modes() (modes terminalModes, err error) {
	err = WithDescriptor(t.master, func(fd int) (err error) {
		modes.Termios, err = unix.IoctlGetTermios(fd, unix.TCGETS)
		return os.NewSyscallError("ioctl", err)
	})
	return modes, err
}

func (m terminalModes) isCanonical() bool { return m.Lflag&unix.ICANON != 0 }

func (m terminalModes) endOfFile() byte { return m.Cc[unix.VEOF] }

func (m terminalModes) endsLine(key byte) bool {
	returnIsNewline := m.Iflag&(unix.ICRNL|unix.IGNCR) == unix.ICRNL
	return key == '\n' || (key == '\r' && returnIsNewline)
}

// isOrdinary reports whether canonical mode just adds key to the line.
func (m terminalModes) isOrdinary(key byte) bool {
	const unassigned = 0
	keys := m.Cc
	keys[unix.VMIN], keys[unix.VTIME] = unassigned, unassigned // these two are numbers
	isSpecial := key != unassigned && slices.Contains(keys[:], key)
	return !isSpecial && key != '\n' && key != '\r'
}
