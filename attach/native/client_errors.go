package native

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"syscall"
	"unicode"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/errkind"
)

// A refusedError is a server's refusal.
type refusedError struct {
	reason wire.Reason
	text   string
}

var errRefused = errors.New("refused")

func (e *refusedError) Error() string { return e.Unwrap().Error() + ": " + e.text }

func (e *refusedError) Unwrap() error {
	switch e.reason {
	case wire.BadVersion:
		return errors.ErrUnsupported
	case wire.Denied:
		return attach.ErrDenied
	case wire.NoStep:
		return attach.ErrNoStep
	case wire.StepClosed:
		return attach.ErrNotRunning
	}
	return errRefused
}

func refusalError(payload []byte) error {
	var m wire.Refusal
	if err := m.Decode(payload); err != nil {
		return err
	}
	return &refusedError{m.Reason, strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, m.Text)}
}

func isRefusal(err error, reason wire.Reason) bool {
	refused, ok := errors.AsType[*refusedError](err)
	return ok && refused.reason == reason
}

// explain says in one line why a node was not reached. Only failures that may pass
// match ErrUnreachable.
func explain(ctx context.Context, addr address, err error) error {
	say := func(kind error, format string, args ...any) error {
		return errkind.New(fmt.Sprintf(format, args...), errors.Join(kind, err))
	}
	var (
		refused   *refusedError
		untrusted *tls.CertificateVerificationError
		notTLS    tls.RecordHeaderError
		op        *net.OpError
	)
	switch {
	case errors.As(err, &refused) && refused.reason == wire.NoStep:
		return err // it names the node
	case refused != nil, errors.Is(err, wire.ErrProtocol), errors.As(err, &notTLS):
		return say(nil, "%s: %s", addr, err)
	case errors.Is(err, attach.ErrDenied):
		return err
	case errors.As(err, &untrusted):
		return say(attach.ErrDenied, "access denied: the server's certificate is not trusted at %s (%s)", addr, untrusted.Err)
	case errors.As(err, &op) && op.Op == "remote error":
		return say(attach.ErrDenied, "access denied: %s does not accept our certificate (%s)", addr, op.Err)
	case errors.Is(err, fs.ErrPermission):
		return say(attach.ErrDenied, "access denied: no permission to connect to %s", addr)
	case errors.Is(err, fs.ErrNotExist):
		return say(attach.ErrUnreachable, "there is no socket at %s", addr.target)
	case errors.Is(err, syscall.ECONNREFUSED):
		return say(attach.ErrUnreachable, "%s is unreachable (nothing listens there)", addr)
	case ctx.Err() != nil:
		return errkind.New(addr.String()+" is unreachable (no answer in time)", attach.ErrUnreachable)
	case errors.Is(err, io.EOF):
		return errkind.New(addr.String()+" is unreachable (the server hung up)", attach.ErrUnreachable)
	}
	return say(attach.ErrUnreachable, "%s is unreachable (%s)", addr, rootCause(err))
}

// rootCause leaves out the calls and addresses that package net puts in front of a cause.
func rootCause(err error) error {
	errno, isErrno := errors.AsType[syscall.Errno](err)
	if isErrno {
		return errno
	}
	op, isOp := errors.AsType[*net.OpError](err)
	if isOp {
		return op.Err
	}
	return err
}

// nodeErrors reads as one line that names the first few, and matches them all.
type nodeErrors []error

func (errs nodeErrors) Error() string {
	const named = 3
	var texts []string
	for _, err := range errs[:min(len(errs), named)] {
		texts = append(texts, err.Error())
	}
	if len(errs) > named {
		texts = append(texts, fmt.Sprintf("and %d more", len(errs)-named))
	}
	return strings.Join(texts, "; ")
}

func (errs nodeErrors) Unwrap() []error { return errs }
