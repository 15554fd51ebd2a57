package cgroupacct

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

// ErrKilled is the error of adding a process to a step after Kill or Finish.
var ErrKilled = errors.New("the step has been killed or finished")

// kindError matches one of the standard errors, but reads better here.
type kindError struct {
	text string
	kind error
}

func (e kindError) Error() string { return e.text }
func (e kindError) Unwrap() error { return e.kind }

var (
	errStepExists = kindError{"the step exists already", fs.ErrExist}
	errNoStep     = kindError{"no such step", fs.ErrNotExist}
	errNoTask     = kindError{"no such task", fs.ErrNotExist}
	errRemoved    = kindError{"the step is removed, or its node is closed", fs.ErrClosed}
)

// unsupported says what the host lacks, and matches [errors.ErrUnsupported].
func unsupported(text string) error { return kindError{text, errors.ErrUnsupported} }

// survivorsError names the processes that outlived SIGKILL.
func survivorsError(pids []int, read func(path string) ([]byte, error), cause error) error {
	const most = 8
	names := make([]string, 0, most+1)
	for _, pid := range pids[:min(len(pids), most)] {
		names = append(names, describeProcess(pid, read))
	}
	if len(pids) > most {
		names = append(names, fmt.Sprintf("%d more", len(pids)-most))
	}
	if len(pids) == 0 {
		names = append(names, "a process that is still exiting")
	}
	return fmt.Errorf("alive after SIGKILL: %s (state D is a wait for storage or a driver): %w", strings.Join(names, ", "), cause)
}

// describeProcess reads only stat: cmdline would hang with the process.
func describeProcess(pid int, read func(path string) ([]byte, error)) string {
	if pid == 0 {
		return "a process of another pid namespace"
	}
	stat, _ := read(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(stat), "(")
	end := strings.LastIndex(rest, ") ")
	if end < 0 || end+2 >= len(rest) {
		return fmt.Sprintf("pid %d", pid)
	}
	return fmt.Sprintf("pid %d %q in state %c", pid, rest[:end], rest[end+2])
}
