package stdio

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// atomicWrite is PIPE_BUF: the most that a pipe takes in one piece.
const atomicWrite = 4096

// keepingLines wraps a pipe or socket, where the kernel would let another writer
// into the middle of a large write. It does not do that to a file or terminal.
func keepingLines(to io.Writer) io.Writer {
	file, isFile := to.(*os.File)
	if !isFile {
		return to
	}
	info, err := file.Stat()
	if err != nil || info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) == 0 {
		return to
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return to
	}
	return lineWriter{raw, file.Name()}
}

// A lineWriter writes whole lines in pieces that the kernel keeps together. It
// goes around os.File, which ends the process if its stdout or stderr is a broken pipe.
type lineWriter struct {
	raw  syscall.RawConn
	name string
}

func (w lineWriter) Write(data []byte) (written int, err error) {
	waitErr := w.raw.Write(func(fd uintptr) (done bool) {
		for written < len(data) {
			n, writeErr := unix.Write(int(fd), firstLines(data[written:]))
			switch {
			case writeErr == nil:
				written += n
			case errors.Is(writeErr, unix.EAGAIN):
				return false
			case !errors.Is(writeErr, unix.EINTR):
				err = &fs.PathError{Op: "write", Path: w.name, Err: writeErr}
				return true
			}
		}
		return true
	})
	return written, errors.Join(err, waitErr)
}

// firstLines returns the lines that fit one atomic write, or else the first line.
func firstLines(data []byte) []byte {
	if len(data) <= atomicWrite {
		return data
	}
	end := bytes.LastIndexByte(data[:atomicWrite], '\n')
	if end < 0 {
		end = bytes.IndexByte(data, '\n')
	}
	if end < 0 {
		return data
	}
	return data[:end+1]
}
