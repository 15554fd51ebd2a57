package main

import (
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// backgroundPoll is how often a background process tries its terminal again. A
// shell sends no signal when it brings a running job to the foreground.
const backgroundPoll = 250 * time.Millisecond

// refuseSuspension keeps the terminal from stopping us, for when the tasks would
// then wait. Detaching instead would not do: Slurm goes on reporting exits to a
// viewer that has left, and that delays the step.
func refuseSuspension(console *console) {
	signal.Ignore(syscall.SIGTTOU) // a background write under "stty tostop"
	requests := make(chan os.Signal, 1)
	signal.Notify(requests, syscall.SIGTSTP)
	go func() {
		for range requests {
			console.fail(errors.New("not suspending, since the tasks would have to wait for us; Ctrl-C detaches"))
		}
	}()
}

// inBackground reports whether stdin is our terminal, and another job has it.
func inBackground() bool {
	group, err := unix.IoctlGetUint32(syscall.Stdin, unix.TIOCGPGRP)
	return err == nil && group != 0 && int(group) != unix.Getpgrp()
}

// readStdin waits while we are in the background of our terminal.
func readStdin(buf []byte) (int, error) {
	for {
		// The kernel checks for the background only as a read begins. One that
		// was left waiting would take a line that is meant for the shell.
		if stdinIsTerminal() {
			_, err := unix.Poll([]unix.PollFd{{Fd: int32(syscall.Stdin), Events: unix.POLLIN}}, -1)
			if errors.Is(err, unix.EINTR) {
				continue
			}
		}
		n, err := os.Stdin.Read(buf)
		if !errors.Is(err, syscall.EIO) || !stdinIsTerminal() {
			return n, err
		}
		time.Sleep(backgroundPoll)
	}
}
