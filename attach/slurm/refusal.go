package slurm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// A refusal is a daemon's code for a request that it would not carry out.
type refusal struct {
	code slurmwire.Code
	text string // the daemon's own words, if any
}

var (
	errNotOwner = fmt.Errorf("%w: only the step's owner, root and SlurmUser may attach", attach.ErrDenied)
	errStandby  = fmt.Errorf("%w: the controller is on standby", attach.ErrUnreachable)
)

var meanings = map[slurmwire.Code]error{
	slurmwire.CodeNotOwner:       errNotOwner,
	slurmwire.CodeAccessDenied:   errNotOwner,
	slurmwire.CodeUserRefused:    errNotOwner,
	slurmwire.CodeBadCredential:  fmt.Errorf("%w: the daemon did not accept this host's credential; check the MUNGE key and the clock", attach.ErrDenied),
	slurmwire.CodeRateLimited:    fmt.Errorf("%w: the controller is limiting this user's requests; try again later", attach.ErrUnreachable),
	slurmwire.CodeNoSuchJob:      fmt.Errorf("%w: the job or step is unknown or has ended; squeue --steps lists those that run", attach.ErrNoStep),
	slurmwire.CodeJobFinished:    fmt.Errorf("%w: the job has finished", attach.ErrNotRunning),
	slurmwire.CodeJobPending:     fmt.Errorf("%w: the job is pending", attach.ErrNotRunning),
	slurmwire.CodeStepNotRunning: fmt.Errorf("%w: it is starting or ending", attach.ErrNotRunning),
	slurmwire.CodeStandby:        errStandby,
	slurmwire.CodeStandbyBackup:  errStandby,
	slurmwire.CodeUnsupported:    fmt.Errorf("the daemon cannot serve this job in this protocol version; a job with a step manager needs 41 or newer: %w", errors.ErrUnsupported),
	slurmwire.CodeTLSRequired:    errTLS,
}

func (r refusal) Error() string {
	text := "the request was refused"
	if meaning := r.Unwrap(); meaning != nil {
		text = meaning.Error()
	}
	if r.text != "" {
		return fmt.Sprintf("%s (Slurm error %d: %.200q)", text, r.code, r.text)
	}
	return fmt.Sprintf("%s (Slurm error %d)", text, r.code)
}

func (r refusal) Unwrap() error { return meanings[r.code] }

func refusedWith(err error, codes ...slurmwire.Code) bool {
	r, ok := errors.AsType[refusal](err)
	return ok && slices.Contains(codes, r.code)
}
