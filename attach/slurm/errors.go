package slurm

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/errkind"
)

// A refusal is a daemon's code for a request that it would not carry out.
type refusal struct {
	code slurmwire.Code
	text string // the daemon's own words, if any
}

var (
	errNotOwner    = fmt.Errorf("%w: only the step's owner, root and SlurmUser may attach or signal", attach.ErrDenied)
	errStandby     = failure(attach.ErrUnreachable, "the controller is on standby")
	errRateLimited = failure(attach.ErrUnreachable, "the controller is limiting this user's requests")
	errUnknownJob  = fmt.Errorf("%w: the job or step is unknown or has ended", attach.ErrNoStep)
	errJobFinished = failure(attach.ErrNotRunning, "the job has finished")
	errJobPending  = failure(errors.Join(attach.ErrNotRunning, attach.ErrNotYet), "the job is pending")
	errTLS         = failure(errors.ErrUnsupported, "the cluster requires TLS, which is not implemented; use sattach there")
)

var meanings = map[slurmwire.Code]error{
	slurmwire.CodeNotOwner:       errNotOwner,
	slurmwire.CodeAccessDenied:   errNotOwner,
	slurmwire.CodeUserRefused:    errNotOwner,
	slurmwire.CodeBadCredential:  fmt.Errorf("%w: the daemon did not accept this host's credential; check the MUNGE key or slurm.key, and the clock", attach.ErrDenied),
	slurmwire.CodeRateLimited:    errRateLimited,
	slurmwire.CodeNoSuchJob:      errUnknownJob,
	slurmwire.CodeJobNotRunning:  failure(attach.ErrNotRunning, "the job is not running"),
	slurmwire.CodeJobFinished:    errJobFinished,
	slurmwire.CodeJobPending:     errJobPending,
	slurmwire.CodeStepNotRunning: failure(errors.Join(attach.ErrNotRunning, attach.ErrNotYet), "the step is starting or ending"),
	slurmwire.CodeStandby:        errStandby,
	slurmwire.CodeStandbyBackup:  errStandby,
	slurmwire.CodeUnsupported:    failure(errors.ErrUnsupported, "the daemon cannot serve this job in this protocol version; a job with a step manager needs 41 or newer"),
	slurmwire.CodeNotConfigless:  failure(errors.ErrUnsupported, "the cluster is not configless; set SLURM_CONF to its slurm.conf"),
	slurmwire.CodeJobCredential:  failure(errors.ErrUnsupported, "the node wants a job credential, as Slurm 23.11.0 to 23.11.4 do even of sattach; 23.11.5 is the first 23.11 that users can attach to"),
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

const descriptorHint = "raise the limit on open files (ulimit -n)"

// failure is [fmt.Errorf] for an error that also matches kind, without kind's text.
func failure(kind error, format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	return errkind.New(err.Error(), errors.Join(kind, err))
}

// plain drops the operation and addresses that package net puts before a cause.
func plain(err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return errkind.New(lookup.Err, lookup)
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}

// joinOnOneLine adds next to the errors so far, which may be nil.
func joinOnOneLine(soFar, next error) error {
	if soFar == nil {
		return next
	}
	return fmt.Errorf("%w; %w", soFar, next)
}
