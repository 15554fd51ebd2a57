package native

import (
	"slices"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/stdio"
)

// maxUnwanted is how much output of an attended step we take while nobody watches. Most
// steps print less, and their viewers then need no replay from the keeper.
const maxUnwanted = 256 << 10

// demand is whether an attended step's output comes here. The step's keeper buffers it in
// any case, so ours is a second copy, for viewers alone. It is guarded by Step.mu.
type demand struct {
	jobstep.OutputSwitch // nil if the output always comes

	isOff        bool
	isCatchingUp bool // it is on again, and the keeper is repeating its buffer
	received     int  // bytes since it was turned on
	arriving     int  // viewers that wait to be admitted
}

// wantOutput needs mu.
func (s *Step) wantOutput() {
	d := &s.demand
	if !d.isOff {
		return
	}
	d.isOff, d.isCatchingUp, d.received = false, true, 0
	caughtUp := d.WantOutput(true)
	go func() {
		<-caughtUp
		s.mu.Lock()
		defer s.mu.Unlock()
		d.isCatchingUp = false
		s.notify()
	}()
}

// dropUnwantedOutput needs mu.
func (s *Step) dropUnwantedOutput() {
	d := &s.demand
	if d.OutputSwitch == nil || d.isOff || d.received <= maxUnwanted || s.isOutputWanted() {
		return
	}
	d.isOff = true
	d.WantOutput(false)
	for _, stream := range s.streams {
		stream.kept = stdio.NewRing(stream.kept.Limit())
	}
}

// dropOutputAfter is for a viewer that has left, and may redial within that time. It needs mu.
func (s *Step) dropOutputAfter(wait time.Duration) {
	if s.demand.OutputSwitch != nil {
		time.AfterFunc(wait, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.dropUnwantedOutput()
		})
	}
}

func (s *Step) isOutputWanted() bool {
	return len(s.viewers) > 0 || s.closed || s.demand.isCatchingUp || s.demand.arriving > 0 ||
		slices.ContainsFunc(s.records, (*viewerRecord).isInUse) || time.Now().Before(s.viewersExpectedUntil) || s.isOverForRedials()
}

// isOverForRedials reports whether the keeper is about to go with its buffer, while
// viewers of the last manager may still be on their way.
func (s *Step) isOverForRedials() bool {
	return time.Since(s.recoveredAt) < takeoverWait && s.tasksAreOver()
}
