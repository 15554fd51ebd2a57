package statedir

import (
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/jobstep/jobstep/internal/statefile"
)

const (
	stateKind    = "supervisor.step"
	stateVersion = 2

	// MaxTasks is the most that a step has on one node.
	MaxTasks = 65536
)

// Encode returns a state as it is stored, on disk or by the keeper.
func Encode(saved life.Saved) ([]byte, error) {
	return statefile.Encode(stateKind, stateVersion, saved)
}

// Decode reads the state of a step, of this release or an earlier one.
func Decode(data []byte, id jobstep.StepID) (life.Saved, error) {
	type anyVersion struct {
		life.Saved
		// Attended is all that version 1 has of a phase.
		Attended bool `json:"attended"`
	}
	saved, err := statefile.Decode[anyVersion](data, stateKind, stateVersion)
	switch {
	case err != nil:
		return life.Saved{}, err
	case saved.ID != id:
		return life.Saved{}, fmt.Errorf("%w: it is the state of step %s", jobstep.ErrStateCorrupt, saved.ID)
	case saved.Tasks < 0 || !saved.IsWhole() || saved.Tasks > MaxTasks:
		return life.Saved{}, fmt.Errorf("%w: it has %d tasks", jobstep.ErrStateCorrupt, saved.Tasks)
	case saved.Attended:
		saved.Phase = life.Launching
	}
	return saved.Saved, nil
}
