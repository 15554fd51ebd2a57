package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/jobstep/jobstep/attach"
)

// A terminal is our stdin while it stands in for a task's terminal.
type terminal struct {
	console *console
	// inputOnly leaves output cooked, for a watcher that cannot find out
	// whether the task has a terminal to cook it.
	inputOnly  bool
	maySuspend bool

	mu     sync.Mutex
	saved  *term.State // nil while the modes are the user's
	closed bool
	// waiting is set in the background, where the modes are another job's.
	waiting bool
}

// open enters raw mode, and follows window sizes and job control until ctx ends.
func (t *terminal) open(ctx context.Context, session *attach.Session) error {
	resized, suspended := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH, syscall.SIGCONT)
	if t.maySuspend {
		signal.Notify(suspended, syscall.SIGTSTP)
	}
	if err := t.makeRaw(); err != nil {
		t.close()
		return fmt.Errorf("putting the terminal in raw mode: %w", err)
	}
	go func() {
		for ctx.Err() == nil {
			// Neither failure is worth ending the session for.
			var retry <-chan time.Time
			if t.isWaiting() {
				retry = time.After(backgroundPoll)
			} else {
				_ = sendWindowSize(ctx, session)
			}
			select {
			case <-ctx.Done():
			case <-retry:
				_ = t.makeRaw()
			case sig := <-resized:
				if sig == syscall.SIGCONT {
					_ = t.makeRaw()
				}
			case <-suspended:
				t.restore()
				_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
			}
		}
	}()
	return nil
}

func (t *terminal) makeRaw() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.waiting = inBackground()
	if t.waiting {
		t.console.raw.Store(false)
	}
	if t.closed || t.waiting {
		return nil
	}
	before, err := term.MakeRaw(syscall.Stdin)
	if err != nil {
		return err
	}
	if t.saved == nil {
		t.saved = before
	}
	if !t.inputOnly {
		t.console.raw.Store(true)
		return nil
	}
	modes, err := unix.IoctlGetTermios(syscall.Stdin, unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Oflag |= unix.OPOST
	return unix.IoctlSetTermios(syscall.Stdin, unix.TCSETS, modes)
}

func (t *terminal) isWaiting() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.waiting
}

func (t *terminal) restore() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.saved != nil && !inBackground() {
		_ = term.Restore(syscall.Stdin, t.saved) // fails only if the terminal is gone
	}
	t.saved = nil
	t.console.raw.Store(false)
}

// close restores the terminal for good. It may be repeated.
func (t *terminal) close() {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	t.restore()
}

func sendWindowSize(ctx context.Context, session *attach.Session) error {
	columns, rows, err := term.GetSize(syscall.Stdin)
	if err != nil || rows == 0 || columns == 0 {
		rows, columns = 24, 80
	}
	return session.Resize(ctx, attach.WindowSize{Rows: uint16(rows), Columns: uint16(columns)})
}
