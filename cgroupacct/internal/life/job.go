package life

import "github.com/jobstep/jobstep"

// A job is a step without tasks, named [jobstep.WholeJob]. Its keeper passes stops and
// suspensions on to the job's other steps, so its life differs in one action alone:
// before its last reading it waits, in Collect, until those have been removed.

// Job is what only a job's state has.
type Job struct {
	MainStep   string `json:"main_step,omitempty"`
	PrivateTmp bool   `json:"private_tmp,omitempty"`
}

// IsJob goes by the id, which is known even where the state is lost.
func (s Saved) IsJob() bool { return s.ID.Step() == jobstep.WholeJob }

// IsWhole is false for what stands in for a state that is missing or torn.
func (s Saved) IsWhole() bool { return s.Tasks > 0 || (s.IsJob() && !s.Start.IsZero()) }
