package jobstep

import "github.com/jobstep/jobstep/internal/statefile"

// Errors of the calls that restore a state saved before a restart.
var (
	// ErrStateCorrupt means that the state is torn, altered or of another kind.
	ErrStateCorrupt = statefile.ErrCorrupt
	// ErrStateTooNew means that a later release of the library wrote the state.
	ErrStateTooNew = statefile.ErrTooNew
)
