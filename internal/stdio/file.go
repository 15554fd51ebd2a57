package stdio

import (
	"context"
	"errors"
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

// interruptWrites makes the end of ctx interrupt a write of file, until stop is called.
func interruptWrites(ctx context.Context, file *os.File) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = file.SetWriteDeadline(time.Now()) })
}

// writeAll writes data, unless ctx ends first.
func writeAll(ctx context.Context, file *os.File, data []byte) error {
	defer interruptWrites(ctx, file)()
	for {
		// The deadline may be left over from another caller's context.
		_ = file.SetWriteDeadline(time.Time{})
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := file.Write(data)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		data = data[n:]
	}
}

// unlessGone drops an error which only says that the task takes no more input.
func unlessGone(err error) error {
	if errors.Is(err, os.ErrClosed) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EIO) {
		return nil
	}
	return err
}
