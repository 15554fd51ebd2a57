package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// followWindow gives the tasks' terminals the size of steprun's, until ctx ends.
func followWindow(ctx context.Context, step *supervisor.Step, spec supervisor.Spec) {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	for { // the first round is for a change during the launch
		if rows, columns := windowSize(); rows > 0 {
			for i := range spec.Tasks {
				_ = step.Resize(ctx, spec.FirstTask+i, uint16(rows), uint16(columns)) // the task may have ended
			}
		}
		select {
		case <-resized:
		case <-ctx.Done():
			return
		}
	}
}

// windowSize is zero where steprun has no terminal.
func windowSize() (rows, columns int) {
	for _, fd := range []int{syscall.Stdin, syscall.Stdout, syscall.Stderr} {
		if columns, rows, err := term.GetSize(fd); err == nil && rows > 0 {
			return rows, columns
		}
	}
	return 0, 0
}

// passKeysThrough leaves echoing and line editing to the first task's terminal, as a
// full-screen program needs, until restore is called. Ctrl-C still signals steprun.
func passKeysThrough(spec supervisor.Spec) (restore func()) {
	// Without the task's output on the screen, nothing would show what is typed.
	isInteractive := spec.Stdin != nil && spec.Output == "" && term.IsTerminal(syscall.Stdout)
	before, err := unix.IoctlGetTermios(syscall.Stdin, unix.TCGETS)
	if err != nil || !isInteractive || !isInForeground() {
		return func() {}
	}
	modes := *before
	modes.Iflag &^= unix.ICRNL | unix.IXON
	modes.Oflag &^= unix.OPOST
	modes.Lflag &^= unix.ICANON | unix.ECHO | unix.IEXTEN
	modes.Cc[unix.VMIN], modes.Cc[unix.VTIME] = 1, 0
	warn(unix.IoctlSetTermios(syscall.Stdin, unix.TCSETS, &modes))
	return func() {
		if isInForeground() { // or else the shell has put back its own modes
			warn(unix.IoctlSetTermios(syscall.Stdin, unix.TCSETS, before))
		}
	}
}

func isInForeground() bool {
	group, err := unix.IoctlGetUint32(syscall.Stdin, unix.TIOCGPGRP)
	return err == nil && int(group) == syscall.Getpgrp()
}
