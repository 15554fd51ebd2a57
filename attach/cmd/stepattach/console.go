package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
)

// A console is our stdout and stderr, shared by the tasks' output and our messages.
type console struct {
	stdout, stderr *output // one and the same on a terminal or after 2>&1
	quiet          bool
	raw            atomic.Bool // the terminal does not turn \n into \r\n
}

// An output remembers whether its last line is unfinished.
type output struct {
	mu      sync.Mutex
	file    *os.File
	midLine bool
}

// A brokenPipe is a write error that a shell user knows as status 141.
type brokenPipe struct{ error }

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	n, err := o.file.Write(p)
	if n > 0 {
		o.midLine = p[n-1] != '\n'
	}
	if errors.Is(err, syscall.EPIPE) {
		err = brokenPipe{err}
	}
	return n, err
}

func newConsole(stdout, stderr *os.File) *console {
	c := &console{stdout: &output{file: stdout}, stderr: &output{file: stderr}}
	outInfo, outErr := stdout.Stat()
	errInfo, errErr := stderr.Stat()
	if outErr == nil && errErr == nil && os.SameFile(outInfo, errInfo) {
		c.stderr = c.stdout
	}
	return c
}

func (c *console) print(text string) error {
	_, err := io.WriteString(c.stdout, text)
	return err
}

// say writes a message on a line of its own.
func (c *console) say(message string) {
	o := c.stderr
	o.mu.Lock()
	defer o.mu.Unlock()
	newline := "\n"
	if c.raw.Load() {
		newline = "\r\n"
	}
	line := "stepattach: " + message + newline
	if o.midLine {
		line, o.midLine = newline+line, false
	}
	_, _ = o.file.WriteString(line) // there is nowhere else to complain
}

func (c *console) notice(format string, args ...any) {
	if !c.quiet {
		c.say(fmt.Sprintf(format, args...))
	}
}

func (c *console) fail(err error) {
	for line := range strings.SplitSeq(err.Error(), "\n") {
		c.say("error: " + withoutPackage(line))
	}
}

// withoutPackage drops the name with which a library starts its errors.
func withoutPackage(message string) string {
	for _, name := range []string{"attach: ", "native: ", "slurm: ", "jobstep: "} {
		message = strings.TrimPrefix(message, name)
	}
	return message
}
