package keeper

import (
	"context"
	"io/fs"
	"os"
	"sync"
	"syscall"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/internal/stdio"
	"golang.org/x/sys/unix"
)

// maxWaiting is how many tasks may wait for FIFOs before the launch waits with them.
// Each takes a thread, and a Go program dies at 10,000 of those.
const maxWaiting = 1024

// fifos opens each FIFO once for all the tasks that name it, as a shell does for a group
// of commands. If each opened it anew, the other end could be done and gone before the last.
type fifos struct {
	plan    *wire.Plan
	waiting chan struct{}

	mu       sync.Mutex
	usesLeft map[fifoEnd]int // of every file in the plan; nil before the first FIFO
	opens    map[fifoEnd]*fifoOpen
}

type fifoEnd struct {
	path    string
	isInput bool
}

type fifoOpen struct {
	done chan struct{} // closed when the others are set
	file *os.File
	err  error
}

func isFIFO(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&fs.ModeNamedPipe != 0
}

// open returns the caller's own copy, and calls beforeWait first. ctx is the launch's.
func (f *fifos) open(ctx context.Context, path string, flags int, beforeWait func()) (file *os.File, err error) {
	select {
	case f.waiting <- struct{}{}:
		defer func() { <-f.waiting }()
	case <-ctx.Done():
		return nil, wire.ErrStopping
	}
	beforeWait()

	end := fifoEnd{path, flags&syscall.O_ACCMODE == syscall.O_RDONLY}
	shared, isFirst := f.join(end)
	if isFirst {
		shared.file, shared.err = openFile(path, flags)
		context.AfterFunc(ctx, func() { _ = shared.file.Close() }) // some tasks may never come
		close(shared.done)
	}
	select {
	case <-shared.done:
		defer f.leave(end)
	case <-ctx.Done():
		return nil, wire.ErrStopping
	}
	if shared.err != nil {
		return nil, shared.err
	}
	err = stdio.WithDescriptor(shared.file, func(fd int) error {
		copied, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return &os.PathError{Op: "open", Path: path, Err: err}
		}
		file = os.NewFile(uintptr(copied), path)
		return nil
	})
	return file, err
}

func (f *fifos) join(end fifoEnd) (shared *fifoOpen, isFirst bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.usesLeft == nil {
		f.usesLeft, f.opens = countUses(f.plan), map[fifoEnd]*fifoOpen{}
	}
	if isFirst = f.opens[end] == nil; isFirst {
		f.opens[end] = &fifoOpen{done: make(chan struct{})}
	}
	return f.opens[end], isFirst
}

// leave closes our copy after the last use, since the other end waits for that.
func (f *fifos) leave(end fifoEnd) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.usesLeft[end]--; f.usesLeft[end] == 0 {
		_ = f.opens[end].file.Close()
	}
}

func countUses(plan *wire.Plan) map[fifoEnd]int {
	uses := map[fifoEnd]int{}
	for i := range plan.Tasks {
		task := &plan.Tasks[i]
		for fd, name := range []wire.Text{task.Input, task.Output, task.Error} {
			uses[fifoEnd{within(dirOf(plan, task), string(name)), fd == 0}]++
		}
	}
	return uses
}
