// Package failure has the errors that cgroupacct and its drivers share.
package failure

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/jobstep/jobstep/internal/errkind"
)

// The errors of a step or task that is there when it should not be, or the reverse.
var (
	ErrStepExists = errkind.New("the step exists already", fs.ErrExist)
	ErrNoTask     = errkind.New("no such task", fs.ErrNotExist)
)

// Unsupported says what the host lacks, and matches [errors.ErrUnsupported].
func Unsupported(text string) error { return errkind.New(text, errors.ErrUnsupported) }

// Mendable is something that the host lacks, with what to do about it.
type Mendable = errkind.Mendable

// SurvivorsError names the processes that outlived SIGKILL.
type SurvivorsError struct {
	Pids  []int
	names []string
	cause error
}

// Survivors describes the processes now, since they may be gone when the error
// is printed.
func Survivors(pids []int, read func(path string) ([]byte, error), cause error) error {
	const most = 8
	e := &SurvivorsError{Pids: pids, cause: cause}
	for _, pid := range pids[:min(len(pids), most)] {
		e.names = append(e.names, describeProcess(pid, read))
	}
	if len(pids) > most {
		e.names = append(e.names, fmt.Sprintf("%d more", len(pids)-most))
	}
	if len(pids) == 0 {
		e.names = append(e.names, "a process that is still exiting")
	}
	return e
}

func (e *SurvivorsError) Error() string {
	return fmt.Sprintf("alive after SIGKILL: %s (state D, or I on Lustre, is a wait for storage or a driver): %v", strings.Join(e.names, ", "), e.cause)
}

func (e *SurvivorsError) Unwrap() error { return e.cause }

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
