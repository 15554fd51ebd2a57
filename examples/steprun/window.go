package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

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
