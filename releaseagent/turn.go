package releaseagent

import (
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// A pass holds the hierarchy's lock in turns. It lets go to let managers in, and
// for all work whose amount a job chooses. A manager may claim a step between two
// turns, so each new turn looks again at the steps that the pass is inside.

const (
	longestTurn = 200 * time.Millisecond
	// Slurm's tools can come in at any moment of a turn that passed the flock by.
	longestTurnWithoutFlock = 10 * time.Millisecond
)

// turn is a pass's hold on the lock.
type turn struct {
	number int
	unlock func() // nil between turns
	ends   time.Time

	probe     cgroupfs.ByteProbe // of probePath
	probePath string
}

// enteredStep is a step that a pass found unprotected and went into.
type enteredStep struct {
	place         // its own entered field is the step around it, if any
	checkedIn int // the number of the turn
	protected bool
}

// secure takes or gives up the lock, as work on c requires, and reports whether
// that work may go on.
func (p *pass) secure(c place) bool {
	switch {
	case c.jobsOwn:
		p.endTurn()
	case c.inJobs || c.role == stepRole:
		p.beginTurn(c.Hierarchy)
		p.recheckSteps(c)
	}
	return !p.mustLeave(c)
}

// mustLeave reports whether the pass has ended, or has lost a step at or above c.
func (p *pass) mustLeave(c place) bool {
	for step := c.entered; step != nil; step = step.entered {
		if step.protected {
			return true
		}
	}
	return p.stopped()
}

func (p *pass) recheckSteps(c place) {
	for step := c.entered; step != nil && !p.mustLeave(c); step = step.entered {
		if step.checkedIn == p.turn.number {
			continue
		}
		step.checkedIn = p.turn.number
		reason, err := p.stepProtection(step.place)
		if err != nil {
			gone := p.fail(step.place, err)
			step.protected = !gone
		} else if reason != "" {
			p.keep(step.place, reason)
			step.protected = true
		}
	}
}

// beginTurn does nothing during a turn. If it cannot get the lock, the pass stops.
func (p *pass) beginTurn(h *cgroupfs.Hierarchy) {
	if p.turn.unlock != nil || p.lockless || p.stopped() {
		return
	}
	lock := p.locks[h]
	p.turn.unlock, p.aborted = lock.Take(p.ctx)
	p.turn.number++
	p.turn.ends = time.Now().Add(longestTurn)
	if lock.PassedBy() {
		p.turn.ends = time.Now().Add(longestTurnWithoutFlock)
	}
}

// giveWay ends a turn that has been long, and leaves a waiter the time to take one.
func (p *pass) giveWay() {
	if p.turn.unlock != nil && time.Now().After(p.turn.ends) {
		p.endTurn()
		time.Sleep(cgroupfs.MaxLockPause + time.Millisecond)
	}
}

func (p *pass) endTurn() {
	p.turn.closeProbe()
	if p.turn.unlock != nil {
		p.turn.unlock()
		p.turn.unlock = nil
	}
}

// probeOf keeps a claim file open for the turn, since a user's steps come in a row.
func (t *turn) probeOf(sys cgroupfs.System, claimFile string) (cgroupfs.ByteProbe, error) {
	if claimFile == t.probePath {
		return t.probe, nil
	}
	t.closeProbe()
	probe, err := sys.ProbeByteLocks(claimFile)
	if err != nil {
		return nil, err
	}
	t.probe, t.probePath = probe, claimFile
	return probe, nil
}

func (t *turn) closeProbe() {
	if t.probe != nil {
		_ = t.probe.Close()
		t.probe, t.probePath = nil, ""
	}
}
