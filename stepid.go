package jobstep

import (
	"errors"
	"fmt"
	"strings"
)

// Steps that have a name instead of a number.
const (
	BatchStep       = "batch"
	ExternStep      = "extern"
	InteractiveStep = "interactive"
)

// WholeJob is the name of the step that stands for its job. Its limits and its usage are
// those of all the job's steps together, and a supervisor's job has its record under it.
const WholeJob = "whole-job"

const maxIDLength = 128

// StepID names one step of one job, written "JOB.STEP". It is comparable, and
// the parts of any value but the zero one are safe in a file name or a record.
//
// Each part has 1 to 128 ASCII letters, digits, '_', '-' or '+', and starts with
// a letter or digit. The job may also contain '.', as in "17.pbs01.0".
type StepID struct{ job, step string }

// NewStepID checks job and step, and joins them.
func NewStepID(job, step string) (StepID, error) {
	if err := checkIDPart(job, "_-+."); err != nil {
		return StepID{}, fmt.Errorf("jobstep: job id %.140q: %w", job, err)
	}
	if err := checkIDPart(step, "_-+"); err != nil {
		return StepID{}, fmt.Errorf("jobstep: step id %.140q: %w", step, err)
	}
	return StepID{job, step}, nil
}

// ParseStepID reads "JOB.STEP". The step is what follows the last dot.
func ParseStepID(s string) (StepID, error) {
	dot := strings.LastIndexByte(s, '.')
	if dot < 0 {
		return StepID{}, fmt.Errorf("jobstep: step id %.140q: want JOB.STEP, such as 42.0 or 42.batch", s)
	}
	return NewStepID(s[:dot], s[dot+1:])
}

// MustStepID is [ParseStepID] for constants and tests: it panics on a bad id.
func MustStepID(s string) StepID {
	id, err := ParseStepID(s)
	if err != nil {
		panic(err)
	}
	return id
}

func checkIDPart(part, punctuation string) error {
	if part == "" {
		return errors.New("is empty")
	}
	if len(part) > maxIDLength {
		return fmt.Errorf("is longer than %d bytes", maxIDLength)
	}
	for i, r := range part {
		switch {
		case 'a' <= r && r <= 'z', 'A' <= r && r <= 'Z', '0' <= r && r <= '9':
		case i == 0:
			return errors.New("must start with an ASCII letter or digit")
		case !strings.ContainsRune(punctuation, r):
			return fmt.Errorf("contains %q; allowed are ASCII letters, digits and %q", r, punctuation)
		}
	}
	return nil
}

// Job returns the job's id.
func (id StepID) Job() string { return id.job }

// Step returns the step's number or name within its job.
func (id StepID) Step() string { return id.step }

// IsZero reports whether id names no step.
func (id StepID) IsZero() bool { return id.job == "" }

// String returns "JOB.STEP", or "" for the zero StepID.
func (id StepID) String() string {
	if id.IsZero() {
		return ""
	}
	return id.job + "." + id.step
}

// MarshalText returns the same text as String.
func (id StepID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText is the inverse of MarshalText: empty text is the zero StepID.
func (id *StepID) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		*id = StepID{}
		return nil
	}
	parsed, err := ParseStepID(string(text))
	if err == nil {
		*id = parsed
	}
	return err
}
