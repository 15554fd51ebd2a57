package cgroupacct

import (
	"errors"
	"io/fs"

	"github.com/jobstep/jobstep/internal/errkind"
)

// ErrKilled is the error of adding a process to a step after Kill or Finish.
var ErrKilled = errors.New("the step has been killed or finished")

var (
	errNoStep  = errkind.New("no such step", fs.ErrNotExist)
	errRemoved = errkind.New("the step is removed, or its node is closed", fs.ErrClosed)
)
