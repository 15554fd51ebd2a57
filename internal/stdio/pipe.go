package stdio

import (
	"context"
	"os"

	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep/internal/syncx"
)

// Input is our end of a task's stdin: a pipe or a [Terminal]. It is safe
// for concurrent use.
type Input interface {
	// WriteInput waits while the task is not ready for more. Data for a task that
	// can take no more is dropped.
	WriteInput(ctx context.Context, data []byte) error
	// CloseInput ends the input, after what was written before.
	CloseInput(ctx context.Context) error
	// Release is called when the task has exited. It ends any wait in the other
	// methods, and may be repeated.
	Release()
}

// An inputPipe is the [Input] of a task without a terminal.
type inputPipe struct {
	file    *os.File
	writing syncx.Mutex // keeps each write in one piece
}

// WriteInput implements [Input].
func (p *inputPipe) WriteInput(ctx context.Context, data []byte) error {
	if err := p.writing.Lock(ctx); err != nil {
		return err
	}
	defer p.writing.Unlock()
	return unlessGone(writeAll(ctx, p.file, data))
}

// CloseInput implements [Input].
func (p *inputPipe) CloseInput(ctx context.Context) error {
	if err := p.writing.Lock(ctx); err != nil {
		return err
	}
	defer p.writing.Unlock()
	return unlessGone(p.file.Close())
}

// Release implements [Input].
func (p *inputPipe) Release() { p.file.Close() }

const (
	readingEnd = 0
	writingEnd = 1
)

func openPipe(ourEnd int) (ours, theirs *os.File, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe2", err)
	}
	if err := unix.SetNonblock(ends[ourEnd], true); err != nil {
		unix.Close(ends[readingEnd])
		unix.Close(ends[writingEnd])
		return nil, nil, os.NewSyscallError("fcntl", err)
	}
	return os.NewFile(uintptr(ends[ourEnd]), "pipe"), os.NewFile(uintptr(ends[1-ourEnd]), "pipe"), nil
}
