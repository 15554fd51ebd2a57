package slurm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// callController tries the controllers in failover order, starting with the
// one that answered last. It returns the version in which the request went.
func (b *Backend) callController(ctx context.Context, build request) (reply slurmwire.Message, v slurmwire.Version, err error) {
	var failures error
	first, ports := int(b.active.Load()), b.site.controllerPorts
	for i := range b.site.controllers {
		i = (first + i) % len(b.site.controllers)
		address := endpoint{b.site.controllers[i], ports.first + uint16(rand.IntN(ports.size()))}.String()
		reply, v, err = b.callControllerAt(ctx, address, build)
		if !errors.Is(err, attach.ErrUnreachable) {
			b.active.Store(int32(i))
			return reply, v, err
		}
		if err = fmt.Errorf("controller %s: %w", address, err); failures != nil {
			err = fmt.Errorf("%w; %w", failures, err)
		}
		failures = err
	}
	return reply, v, failures
}

func (b *Backend) callControllerAt(ctx context.Context, address string, build request) (reply slurmwire.Message, v slurmwire.Version, err error) {
	if v = cmp.Or(b.pinned, slurmwire.Version(b.version.Load())); v != 0 {
		reply, err = b.call(ctx, address, build(v))
		if !errors.Is(err, errVersion) {
			return reply, v, err
		}
		if b.pinned != 0 {
			return reply, v, fmt.Errorf("controller %s does not take the pinned version %v; leave it to be discovered (%w): %w", address, v, errors.ErrUnsupported, err)
		}
		// The cluster may have been upgraded since the version was discovered.
	}
	// Only a controller may be pinged: a slurmd logs it as a security violation.
	_, v, err = b.negotiate(ctx, address, slurmwire.Versions()[0], func(v slurmwire.Version) slurmwire.Message {
		return slurmwire.Message{Version: v, Type: slurmwire.TypePing}
	})
	if err != nil {
		return reply, v, err
	}
	b.version.Store(uint32(v))
	if reply, err = b.call(ctx, address, build(v)); errors.Is(err, errVersion) {
		err = fmt.Errorf("%w: it answered a ping in version %v, but not the request", attach.ErrUnreachable, v)
	}
	return reply, v, err
}
