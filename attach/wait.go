package attach

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jobstep/jobstep/internal/errkind"
	"github.com/jobstep/jobstep/internal/syncx"
)

// ErrNotYet is matched, besides the cause, by an error that waiting may mend: the
// job is pending, it runs and may still start the step, or its controller is away.
var ErrNotYet = errors.New("the step is not there yet")

// WaitConfig says how to [Wait]. The zero value waits silently for [ErrNotYet].
type WaitConfig struct {
	// AlsoFor lists further errors to wait out. A native server cannot tell
	// whether a step will come, so give [ErrNoStep] and [ErrUnreachable] for it.
	AlsoFor []error
	// Notify, unless nil, is told what is being waited for, whenever that changes.
	Notify func(reason error)
}

// Wait calls try, which finds or opens a step, until it succeeds or fails in a
// way that waiting cannot mend. The pauses grow to five seconds, since a Slurm
// controller counts each request against the user. If ctx ends first, the error
// matches both the context's and the last reason for waiting.
func Wait(ctx context.Context, cfg WaitConfig, try func(context.Context) error) error {
	pause := syncx.Backoff{First: 250 * time.Millisecond, Max: 5 * time.Second}
	var reason error
	for {
		err := try(ctx)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil && reason != nil:
			return gaveUp(ctx, reason)
		case !cfg.waitsFor(err):
			return err
		}
		isNews := reason == nil || reason.Error() != err.Error()
		if isNews && cfg.Notify != nil {
			cfg.Notify(err)
		}
		reason = err
		if err := pause.Wait(ctx); err != nil {
			return gaveUp(ctx, reason)
		}
	}
}

func (c WaitConfig) waitsFor(err error) bool {
	for _, kind := range c.AlsoFor {
		if errors.Is(err, kind) {
			return true
		}
	}
	return errors.Is(err, ErrNotYet)
}

func gaveUp(ctx context.Context, reason error) error {
	return errkind.New(fmt.Sprintf("%v; gave up waiting", reason), errors.Join(reason, ctx.Err()))
}
