package attach

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/errkind"
)

// ErrSeveralSteps means that a job was named, and a step has to be.
var ErrSeveralSteps = errors.New("several steps are running")

// A StepInfo describes a running step.
type StepInfo struct {
	// ID is accepted by the backend that listed it.
	ID       jobstep.StepID `json:"step"`
	Name     string         `json:"name"` // as the job's user chose it
	Tasks    int            `json:"tasks"`
	Hostlist string         `json:"hostlist"`
	Start    time.Time      `json:"start"`
}

// A Lister is a [Backend] that can tell which steps are running.
type Lister interface {
	// Steps lists the steps of a job that can be attached to, or with job "" those
	// of all the calling user's jobs. A job that is unknown or is not running is
	// an error. If only some steps could be listed, they come with an error.
	Steps(ctx context.Context, job string) ([]StepInfo, error)
}

// OnlyStep returns the one running step of a job. If there is none, the error
// matches [ErrNoStep] and [ErrNotYet]. If there are more, it names them and
// matches [ErrSeveralSteps].
func OnlyStep(ctx context.Context, lister Lister, job string) (jobstep.StepID, error) {
	if job == "" {
		return jobstep.StepID{}, errors.New("attach: no job id given")
	}
	steps, err := lister.Steps(ctx, job)
	switch {
	case err != nil:
		return jobstep.StepID{}, err
	case len(steps) == 0:
		text := fmt.Sprintf("attach: job %s has no running step to attach to", job)
		return jobstep.StepID{}, errkind.New(text, errors.Join(ErrNoStep, ErrNotYet))
	case len(steps) > 1:
		text := fmt.Sprintf("attach: job %s has %d running steps; name one of %s", job, len(steps), nameSteps(steps))
		return jobstep.StepID{}, errkind.New(text, ErrSeveralSteps)
	}
	return steps[0].ID, nil
}

func nameSteps(steps []StepInfo) string {
	const most = 20
	var ids []string
	for _, step := range steps[:min(len(steps), most)] {
		ids = append(ids, step.ID.String())
	}
	if len(steps) > most {
		ids = append(ids, fmt.Sprintf("and %d more", len(steps)-most))
	}
	return strings.Join(ids, ", ")
}
