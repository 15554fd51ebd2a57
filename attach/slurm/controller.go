package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// A controller is where one slurmctld listens.
type controller struct {
	host  string
	ports portRange
}

// address picks any of the ports, to spread the load as Slurm's clients do.
func (c controller) address() string {
	return endpoint{c.host, c.ports.first + uint16(rand.IntN(c.ports.size()))}.String()
}

// callController sends a request to the controller that is in charge, and
// returns the version in which it went. It outlasts what Slurm's clients do.
func (b *Backend) callController(ctx context.Context, build request) (slurmwire.Message, slurmwire.Version, error) {
	var waitingFor string
	var since time.Time
	for {
		start := time.Now()
		reply, v, err := b.tryControllers(ctx, build)
		what, patience := b.controllerPatience(err)
		if what == "" {
			return reply, v, err
		}
		if what != waitingFor {
			waitingFor, since = what, start
			b.waiting(fmt.Sprintf("%s: %v", what, err))
		}
		if time.Since(since) >= patience {
			return reply, v, failure(attach.ErrNotYet, "gave up on %s after %v: %w", what, patience, err)
		}
		if ended := syncx.Sleep(ctx, b.retryPause); ended != nil {
			return reply, v, failure(ended, "stopped waiting for %s: %w", what, err)
		}
	}
}

// controllerPatience says what there is to wait for after err, if anything, and for how long.
func (b *Backend) controllerPatience(err error) (what string, patience time.Duration) {
	switch {
	case errors.Is(err, errRateLimited):
		return "our turn", math.MaxInt64
	case errors.Is(err, errSignalUnconfirmed):
		return "", 0
	case errors.Is(err, errStandby):
		return "a controller to take over", b.site.takeoverTimeout * 3 / 2
	case errors.Is(err, errNoConnection):
		return "the controller", b.site.timeout
	}
	return "", 0
}

// tryControllers goes once through the controllers in failover order, starting
// with the one that answered last.
func (b *Backend) tryControllers(ctx context.Context, build request) (reply slurmwire.Message, v slurmwire.Version, err error) {
	var failures error
	first := int(b.active.Load())
	for n := range b.site.controllers {
		i := (first + n) % len(b.site.controllers)
		address := b.site.controllers[i].address()
		reply, v, err = b.callControllerAt(ctx, address, build)
		inCharge := errors.Is(err, errRateLimited) || errors.Is(err, errSignalUnconfirmed)
		if inCharge || !errors.Is(err, attach.ErrUnreachable) {
			b.active.Store(int32(i))
			return reply, v, err
		}
		if errors.Is(err, errStandby) {
			err = fmt.Errorf("%s: %w", address, err)
		}
		failures = joinOnOneLine(failures, err)
	}
	return reply, v, failures
}

func (b *Backend) callControllerAt(ctx context.Context, address string, build request) (reply slurmwire.Message, v slurmwire.Version, err error) {
	v = cmp.Or(b.pinned, slurmwire.Version(b.version.Load()))
	if v != 0 {
		reply, err = b.call(ctx, address, build(v))
		if !errors.Is(err, errVersion) {
			return reply, v, err
		}
		if b.pinned != 0 {
			return reply, v, failure(errors.ErrUnsupported, "controller %s does not take the pinned version %v (%w); leave it to be discovered", address, v, err)
		}
		// The cluster may have been upgraded since the version was discovered.
	}
	reply, v, err = b.negotiate(ctx, address, slurmwire.Versions()[0], build)
	_, refused := errors.AsType[refusal](err)
	if err != nil && !refused {
		return reply, v, err
	}
	if b.site.tls && v.HasTLS() {
		return reply, v, errTLS
	}
	b.version.Store(uint32(v))
	return reply, v, err
}
