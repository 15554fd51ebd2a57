package cgroupacct

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/jobstep/jobstep/cgroupacct/internal/failure"
	"github.com/jobstep/jobstep/internal/errkind"
)

// ErrKilled is the error of adding a process to a step after Kill or Finish.
var ErrKilled = errors.New("the step has been killed or finished")

var (
	errNoStep  = errkind.New("no such step", fs.ErrNotExist)
	errRemoved = errkind.New("the step is removed, or its node is closed", fs.ErrClosed)
)

// UnkillableError is the error of a Kill, Finish or Remove that ran out of time
// with processes left. Those usually wait for storage or a device, and a manager
// may want to drain the node.
type UnkillableError struct {
	// Pids are the processes. A 0 stands for any of another pid namespace. The
	// list is empty if the last one was exiting just then.
	Pids []int
	Err  error
}

// Error returns the text of Err, which names the first processes.
func (e *UnkillableError) Error() string { return fmt.Sprint(e.Err) }

// Unwrap returns Err.
func (e *UnkillableError) Unwrap() error { return e.Err }

// HostError is the error of an Open or Create that needs a change to the host or
// to how the manager is run. It matches [errors.ErrUnsupported].
type HostError struct {
	// Problem and Remedy are for people, like those of a [Finding].
	Problem, Remedy string
	Err             error
}

// Error returns the text of Err, which has both problem and remedy.
func (e *HostError) Error() string { return fmt.Sprint(e.Err) }

// Unwrap returns Err.
func (e *HostError) Unwrap() error { return e.Err }

// typed gives an error of our drivers its exported type, if it has one.
func typed(err error) error {
	if survivors, ok := errors.AsType[*failure.SurvivorsError](err); ok {
		return &UnkillableError{Pids: survivors.Pids, Err: err}
	}
	if lack, ok := errors.AsType[failure.Mendable](err); ok {
		return &HostError{Problem: lack.Problem, Remedy: lack.Remedy, Err: err}
	}
	return err
}
