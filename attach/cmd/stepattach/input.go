package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/internal/syncx"
)

const (
	// endDelay is the wait before the end of stdin is passed on. Ctrl-C in
	// "cat | stepattach" reaches both at once, and must only detach.
	endDelay = 100 * time.Millisecond
	// typeAhead is the number of reads that may wait for a busy task before the
	// detach key is no longer seen.
	typeAhead = 1024
	// lastKeysWait is how long detaching waits for the keys typed before it.
	lastKeysWait = time.Second
)

// An input passes our stdin to the tasks.
type input struct {
	session  *attach.Session
	console  *console
	readOnly bool
	failed   atomic.Bool
}

func isNullDevice(file *os.File) bool {
	info, err := file.Stat()
	null, nullErr := os.Stat(os.DevNull)
	return err == nil && nullErr == nil && info.Mode()&fs.ModeCharDevice != 0 &&
		info.Sys().(*syscall.Stat_t).Rdev == null.Sys().(*syscall.Stat_t).Rdev
}

func stdinIsTerminal() bool { return term.IsTerminal(syscall.Stdin) }

// start begins to forward input, and returns what undoes its terminal modes.
func (in *input) start(ctx context.Context, opts *options, detach func()) (restore func(), err error) {
	if opts.pty && stdinIsTerminal() {
		err := sendWindowSize(ctx, in.session)
		if !errors.Is(err, attach.ErrNoTerminal) {
			in.readOnly = errors.Is(err, attach.ErrReadOnly)
			return in.joinTerminal(ctx, opts, detach)
		}
		in.console.notice("task %d has no terminal, so input goes line by line; Ctrl-C detaches", opts.ptyTask)
	}
	if !in.readOnly {
		go in.forward(ctx)
	}
	return func() {}, nil
}

func (in *input) joinTerminal(ctx context.Context, opts *options, detach func()) (restore func(), err error) {
	terminal := &terminal{console: in.console, inputOnly: in.readOnly, maySuspend: !opts.holdsTasks()}
	if err := terminal.open(ctx, in.session); err != nil {
		return nil, err
	}
	var keys []byte
	if in.readOnly {
		keys = append(keys, 'C'&controlMask)
		in.console.notice("watching read-only; Ctrl-C detaches")
	}
	if opts.detachKey != noKey {
		keys = append(keys, byte(opts.detachKey))
		in.console.notice("%s detaches", opts.detachKey)
	}
	go in.forwardKeys(ctx, string(keys), detach)
	return terminal.close, nil
}

func (in *input) failure() error {
	if in.failed.Load() {
		return errors.New("some input did not reach the tasks")
	}
	return nil
}

func (in *input) fail(ctx context.Context, err error) {
	if err == nil || ctx.Err() != nil {
		return
	}
	toldBefore := in.failed.Swap(true)
	if !toldBefore {
		in.console.fail(fmt.Errorf("input was not delivered: %w", err))
	}
}

func (in *input) forward(ctx context.Context) {
	isTerminal := stdinIsTerminal()
	buf := make([]byte, 32<<10)
	for hasSent := false; ; hasSent = true {
		n, err := readStdin(buf)
		switch {
		case isTerminal && !stdinIsTerminal(): // hung up, which is not the user ending input
			return
		case errors.Is(err, io.EOF) && !isTerminal && !hasSent: // as under ssh or in a script, which only looks in
			return
		case errors.Is(err, io.EOF):
			in.end(ctx)
			return
		case err == nil:
			err = in.session.WriteInput(ctx, buf[:n])
		}
		if isTerminal && errors.Is(err, attach.ErrReadOnly) {
			in.console.notice("typing is ignored: %v", err)
			return
		}
		if err != nil {
			in.fail(ctx, err)
			return
		}
	}
}

func (in *input) end(ctx context.Context) {
	if err := syncx.Sleep(ctx, endDelay); err != nil {
		return
	}
	if err := in.session.CloseInput(ctx); !errors.Is(err, attach.ErrReadOnly) {
		in.fail(ctx, err)
	}
}

// forwardKeys reads a raw terminal until one of detachKeys, or until it hangs up.
func (in *input) forwardKeys(ctx context.Context, detachKeys string, detach func()) {
	defer detach()
	typed, sent := make(chan []byte, typeAhead), make(chan struct{})
	go func() {
		defer close(sent)
		for keys := range typed {
			if !in.readOnly {
				in.fail(ctx, in.session.WriteInput(ctx, keys))
			}
		}
	}()
	buf := make([]byte, 4<<10)
	for {
		n, err := readStdin(buf)
		at := bytes.IndexAny(buf[:n], detachKeys)
		if at >= 0 {
			n = at
		}
		typed <- slices.Clone(buf[:n])
		if at >= 0 || err != nil {
			break
		}
	}
	close(typed)
	select {
	case <-sent:
	case <-time.After(lastKeysWait):
	}
}
