package slurm

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// maxSignal is Linux's highest. Slurm gives higher numbers meanings of its own.
const maxSignal = 64

// errSignalUnconfirmed is final: asking again could deliver the signal twice.
var errSignalUnconfirmed = failure(attach.ErrUnreachable, "the controller did not answer, so the signal may or may not have been sent")

var _ attach.Signaler = (*link)(nil)

// Signal goes through the controller, which can only signal a whole step.
func (l *link) Signal(ctx context.Context, tasks []attach.Task, sig syscall.Signal) error {
	targets, err := l.controlTargets(tasks)
	if err != nil || len(targets) == 0 {
		return err
	}
	if sig < 1 || sig > maxSignal {
		return fmt.Errorf("slurm: %d is not a signal from 1 to %d", sig, maxSignal)
	}
	if !l.coversRunningTasks(targets) {
		return failure(errors.ErrUnsupported, "slurm: a signal goes to all of a step's tasks, and cannot be sent to only some")
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.life, cancel)()
	reply, _, err := l.backend.callController(ctx, func(v slurmwire.Version) slurmwire.Message {
		return slurmwire.SignalRequest(v, l.step.id, uint16(sig))
	})
	if err == nil {
		_, _, err = slurmwire.ParseCode(reply)
	}
	switch {
	case err == nil:
		return nil
	case l.life.Err() != nil:
		return errClosed
	}
	return fmt.Errorf("slurm: sending signal %d: %w", sig, err)
}

func (l *link) coversRunningTasks(targets []*task) bool {
	chosen := make(map[*task]bool, len(targets))
	for _, t := range targets {
		chosen[t] = true
	}
	for _, n := range l.nodes {
		for i := range n.tasks {
			if !chosen[&n.tasks[i]] && !n.tasks[i].exited.Load() {
				return false
			}
		}
	}
	return true
}
