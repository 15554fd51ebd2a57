package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

// A finder turns what the user named into a step, waiting for it under --wait.
type finder struct {
	backend  attach.Backend
	opts     *options
	messages *messageQueue
}

// find calls use with the step until that succeeds, and returns the step.
func (f finder) find(ctx context.Context, use func(context.Context, jobstep.StepID) error) (jobstep.StepID, error) {
	step := f.opts.step
	try := func(ctx context.Context) (err error) {
		if f.opts.job != "" {
			step, err = attach.OnlyStep(ctx, f.backend.(attach.Lister), f.opts.job)
		}
		if err != nil {
			return err
		}
		return use(ctx, step)
	}
	if f.opts.wait == 0 {
		err := try(ctx)
		return step, err
	}

	cfg := attach.WaitConfig{Notify: func(reason error) { f.messages.notice("waiting: " + withoutPackage(reason.Error())) }}
	if len(f.opts.connect) > 0 {
		cfg.AlsoFor = []error{attach.ErrNoStep, attach.ErrUnreachable}
	}
	ctx, cancel := context.WithTimeout(ctx, f.opts.wait)
	defer cancel()
	err := attach.Wait(ctx, cfg, try)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("%w (--wait=%v)", err, f.opts.wait)
	}
	return step, err
}

func (f finder) open(ctx context.Context, cfg attach.Config) (session *attach.Session, step jobstep.StepID, err error) {
	step, err = f.find(ctx, func(ctx context.Context, step jobstep.StepID) (err error) {
		// Open succeeds as soon as one server has the step, and Layout when all have.
		if f.opts.wait > 0 && len(f.opts.connect) > 0 {
			if _, err := f.backend.Layout(ctx, step); err != nil {
				return err
			}
		}
		session, err = attach.Open(ctx, f.backend, step, cfg)
		return err
	})
	return session, step, err
}
