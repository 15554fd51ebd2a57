package stdio

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// MaxChunk is the most that a [Relay] passes on at once: what a pipe holds by
// default. After [Relay.AllowWide] it can reach WideChunk.
const (
	MaxChunk  = 64 << 10
	WideChunk = 1 << 20
)

// These lend buffers to the relays that have something to read.
var (
	chunks     = sync.Pool{New: func() any { return new(make([]byte, MaxChunk)) }}
	wideChunks = sync.Pool{New: func() any { return new(make([]byte, WideChunk)) }}
)

// A Relay carries one output of a task to a writer, so that the task fares as if
// it wrote there itself. Its lines do not mix with other tasks', a prompt appears
// at once, and it waits while the writer blocks. If the writer's reader has gone,
// the task gets SIGPIPE, or its terminal is hung up. After any other failure, such
// as a full disk, the task runs on and only that write is lost.
type Relay struct {
	from    *os.File
	to      io.Writer
	observe func(chunk []byte)
	failure atomic.Pointer[error]

	// For the goroutine in Run alone.
	size     int // of the pipe, and the most to read at once
	wideSize int // what size may grow to
	pool     *sync.Pool
	buf      *[]byte // nil while the task is silent
	held     int     // bytes at the start of buf that are not passed on yet
}

// NewRelay takes over from, one of the Outputs of a [Wiring].
// Relays may share to if it is safe for concurrent use, as a file is. observe is
// shown each chunk after to, and must not keep it. Either of the two may be nil.
func NewRelay(from *os.File, to io.Writer, observe func(chunk []byte)) *Relay {
	return &Relay{from: from, to: keepingLines(to), observe: observe, size: MaxChunk, pool: &chunks}
}

// AllowWide lets the relay enlarge its pipe up to limit if the task fills it, which
// saves both of them many wake-ups. Call it before Run.
func (r *Relay) AllowWide(limit int) {
	r.wideSize = WideChunk
	for r.wideSize > max(limit, MaxChunk) { // the kernel would round up to a power of two
		r.wideSize /= 2
	}
}

// Run relays until the output ends, and then closes it and returns true. After
// Interrupt it returns false instead, and may be called again.
func (r *Relay) Run() (ended bool) {
	err := r.relay()
	r.returnBuffer()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return false
	}
	r.from.Close()
	return true
}

// Interrupt makes Run return at the given time, once it has passed on all that was
// written until then. It is for a task whose children keep its output open.
func (r *Relay) Interrupt(at time.Time) { _ = r.from.SetReadDeadline(at) }

// Close closes the output of a relay that is not running.
func (r *Relay) Close() { r.from.Close() }

// Err returns the writer's first failure, other than its reader having gone.
func (r *Relay) Err() error {
	failure := r.failure.Load()
	if failure == nil {
		return nil
	}
	return *failure
}

func (r *Relay) relay() error {
	raw, err := r.from.SyscallConn()
	if err != nil {
		return err
	}
	var n int
	var readErr error
	readOrWait := func(fd uintptr) (done bool) {
		n, readErr = r.read(int(fd))
		if errors.Is(readErr, unix.EAGAIN) && r.held == 0 {
			r.returnBuffer()
			return false
		}
		return true
	}
	for {
		err := raw.Read(readOrWait)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return r.catchUp(raw)
		}
		if err != nil {
			return err
		}
		if err := r.passOn(n); err != nil {
			return err
		}
		if readErr != nil && !errors.Is(readErr, unix.EAGAIN) {
			return readErr // a terminal ends with EIO
		}
	}
}

// catchUp passes on what can be read without waiting. It takes no more than the
// pipe holds, or a busy child would keep it here.
func (r *Relay) catchUp(raw syscall.RawConn) error {
	_ = r.from.SetReadDeadline(time.Time{})
	left := 2 * MaxChunk // more than a terminal holds
	_ = raw.Control(func(fd uintptr) {
		size, err := unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0)
		if err == nil {
			left = size
		}
	})
	for left > 0 {
		n := 0
		_ = raw.Control(func(fd uintptr) { n, _ = r.read(int(fd)) })
		if n == 0 {
			break
		}
		if err := r.passOn(n); err != nil {
			return err
		}
		left -= n
	}
	if err := r.passOn(0); err != nil {
		return err
	}
	return os.ErrDeadlineExceeded
}

// read reads into buf behind the held bytes, and never waits.
func (r *Relay) read(fd int) (int, error) {
	if r.buf == nil {
		r.buf = r.pool.Get().(*[]byte)
	}
	for {
		n, err := unix.Read(fd, (*r.buf)[r.held:r.size])
		switch {
		case n > 0:
			return n, nil
		case err == nil:
			return 0, io.EOF
		case !errors.Is(err, unix.EINTR):
			return 0, err
		}
	}
}

// passOn delivers the held bytes and the n that were just read. A read that
// empties a pipe ends where one of the task's writes did. One that fills the
// buffer may not, so its unfinished line is held for the next read, which does not wait.
func (r *Relay) passOn(n int) error {
	filled := r.held + n
	if filled == 0 {
		return nil
	}
	buf, end := (*r.buf)[:r.size], filled
	// The search forwards is many times faster, which matters for output without lines.
	if filled == len(buf) && bytes.IndexByte(buf[filled-MaxChunk/2:], '\n') >= 0 {
		end = bytes.LastIndexByte(buf, '\n') + 1
	}
	err := r.deliver(buf[:end])
	if filled == len(buf) && r.wideSize > r.size {
		r.widen()
	}
	r.held = copy(*r.buf, buf[end:filled])
	return err
}

// widen fails for a terminal, and for a user who has too many large pipes.
func (r *Relay) widen() {
	wanted := r.wideSize
	r.wideSize = 0
	err := WithDescriptor(r.from, func(fd int) error {
		size, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
		if err == nil && size < wanted { // the task may have made it larger
			_, err = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, wanted)
		}
		return err
	})
	if err == nil {
		r.size, r.pool, r.buf = wanted, &wideChunks, wideChunks.Get().(*[]byte)
	}
}

// deliver fails only if the writer's reader has gone.
func (r *Relay) deliver(chunk []byte) error {
	var err error
	if r.to != nil {
		_, err = r.to.Write(chunk)
	}
	if r.observe != nil {
		r.observe(chunk)
	}
	if err == nil {
		return nil
	}
	if errors.Is(err, unix.EPIPE) || errors.Is(err, io.ErrClosedPipe) {
		return io.ErrClosedPipe
	}
	r.failure.CompareAndSwap(nil, new(err))
	return nil
}

func (r *Relay) returnBuffer() {
	if r.buf != nil {
		r.pool.Put(r.buf)
		r.buf, r.held = nil, 0
	}
}
