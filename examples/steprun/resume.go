package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
)

// resumeFlags are those that -resume heeds.
const resumeFlags = "state resume json profile interval conf set listen tls-cert tls-key tls-ca"

func (p *parts) startOrResume(ctx context.Context, sup *supervisor.Supervisor) (*supervisor.Step, error) {
	if !p.resume {
		return p.start(ctx, sup)
	}
	steps, err := sup.Recover(context.WithoutCancel(ctx))
	if len(steps) == 0 {
		return nil, errors.Join(fmt.Errorf("no step in %s can be taken over; does another steprun have it?", p.stateDir), err)
	}
	return steps[0], nil
}
