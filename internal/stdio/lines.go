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
	w := &lineWriter{raw: raw, name: file.Name()}
	w.onWritable = w.writeRest
	return w
}

// A lineWriter writes whole lines in pieces that the kernel keeps together. It
// goes around os.File, which ends the process if its stdout or stderr is a broken pipe.
type lineWriter struct {
	raw  syscall.RawConn
	name string

	// The state of a write is here, so that it leaves no garbage.
	onWritable func(fd uintptr) (done bool)
	rest       []byte
	err        error
}

func (w *lineWriter) Write(data []byte) (int, error) {
	w.rest, w.err = data, nil
	waitErr := w.raw.Write(w.onWritable)
	written := len(data) - len(w.rest)
	w.rest = nil
	return written, errors.Join(w.err, waitErr)
}

func (w *lineWriter) writeRest(fd uintptr) (done bool) {
	for len(w.rest) > 0 {
		n, err := unix.Write(int(fd), firstLines(w.rest))
		switch {
		case err == nil:
			w.rest = w.rest[n:]
		case errors.Is(err, unix.EAGAIN):
			return false
		case !errors.Is(err, unix.EINTR):
			w.err = &fs.PathError{Op: "write", Path: w.name, Err: err}
			return true
		}
	}
	return true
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
