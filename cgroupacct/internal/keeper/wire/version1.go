package wire

import (
	"context"
	"errors"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/jobstep/jobstep/internal/syncx"
)

// A keeper of version 1 tells the same, but does less. It starts each task by a
// request of its own, and refuses signal, set_time, hold and deposit. It never
// freezes, so its steps lack Freezes, and it waits for blocked output for ever.

// IsVersion1 is known once Follow has returned.
func (c *Client) IsVersion1() bool { return c.isVersion1.Load() }

func (c *Client) doInVersion1(ctx context.Context, req Request) error {
	switch req.Op {
	case OpLaunch:
		return c.goOnLaunching(ctx, req.Plan)
	case OpStop:
		return c.stopInVersion1(ctx, req)
	case OpSuspend:
		// Its reply does not wait for the frame that shows the change.
		err := c.do(ctx, req)
		pause := syncx.Backoff{Max: 10 * time.Millisecond}
		for err == nil && (c.lastStep().SuspendedAt != 0) != req.On {
			err = errors.Join(pause.Wait(ctx), c.do(ctx, req))
		}
		return err
	}
	return c.do(ctx, req)
}

func (c *Client) lastStep() StepState {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.step
}

// goOnLaunching starts the plan's tasks. The keeper has their commands already.
func (c *Client) goOnLaunching(ctx context.Context, plan *Plan) error {
	for _, task := range plan.Tasks {
		at := spawn.Placement{Cgroups: spawn.OfTask(plan.Cgroups, task.Task)}
		for _, variable := range task.Env {
			at.Env = append(at.Env, string(variable))
		}
		err := c.do(ctx, Request{Op: "start", Task: task.Task, Placement: &at, Output: plan.Observed})
		if errors.Is(err, ErrStopping) {
			return nil
		}
		if err != nil {
			return err
		}
	}
	return c.do(ctx, Request{Op: "launched"})
}

// stopInVersion1 uses a connection of its own, since the keeper sends a stop's
// signal only when that ends.
func (c *Client) stopInVersion1(ctx context.Context, req Request) error {
	own, err := Dial(c.dial, Follower{})
	if err != nil {
		return err
	}
	defer own.Close()
	if c.lastStep().SuspendedAt != 0 {
		req.Signal, req.Grace = 0, 0
	}
	return own.do(ctx, req)
}
