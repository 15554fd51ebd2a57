package stdio

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// WithDescriptor lends a file's or a socket's descriptor to use. Unlike Fd, it
// keeps deadlines working and is safe against Close.
func WithDescriptor(file syscall.Conn, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	if err := raw.Control(func(fd uintptr) { useErr = use(int(fd)) }); err != nil {
		return os.ErrClosed // the only cause, but Control's error does not match it
	}
	return useErr
}

// A DeadlineWriter is a connection, or a file that goes through the poller.
type DeadlineWriter interface {
	io.Writer
	SetWriteDeadline(time.Time) error
}

// Write writes all of data, or returns the context's error with how much was
// written. It uses w's write deadline, so callers must take turns.
func Write(ctx context.Context, w DeadlineWriter, data []byte) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	_ = w.SetWriteDeadline(time.Time{}) // fails only where Write will
	defer interruptWrites(ctx, w)()
	n, err := w.Write(data)
	if errors.Is(err, os.ErrDeadlineExceeded) && ctx.Err() != nil {
		return n, ctx.Err()
	}
	return n, err
}

func writeAll(ctx context.Context, file *os.File, data []byte) error {
	_, err := Write(ctx, file, data)
	return err
}

// interruptWrites makes the end of ctx interrupt a write of w, until stop is called.
func interruptWrites(ctx context.Context, w DeadlineWriter) (stop func()) {
	interrupted := make(chan struct{})
	cancel := context.AfterFunc(ctx, func() {
		_ = w.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	return func() {
		inTime := cancel()
		if !inTime {
			<-interrupted // or the deadline could hit the next writer
		}
	}
}

// unlessGone drops an error which only says that the task takes no more input.
func unlessGone(err error) error {
	if errors.Is(err, os.ErrClosed) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EIO) {
		return nil
	}
	return err
}
