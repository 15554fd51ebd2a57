package filemon

import (
	"errors"

	"github.com/jobstep/jobstep/filemon/internal/hostfs"
)

var errNoBeat = errors.New("no heartbeat yet")

// HeartbeatSensor alerts when a requester stops calling Beat. It takes requests
// that set Heartbeat, and counts misses as the [FileSensor] does.
type HeartbeatSensor struct{ engine }

// NewHeartbeatSensor returns a running sensor, which the caller closes.
func NewHeartbeatSensor(cfg Config) (*HeartbeatSensor, error) {
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	s := &HeartbeatSensor{}
	s.init(cfg, s)
	return s, nil
}

// Start begins a watch. A bad request's error matches [ErrInvalid],
// [ErrDuplicate] or [ErrLimit].
func (s *HeartbeatSensor) Start(req Request) error {
	if !req.Heartbeat || req.Path != "" || req.Signs != 0 {
		return req.refuse(invalid("the heartbeat sensor needs Heartbeat set, and neither Path nor Signs"))
	}
	if err := req.validate(); err != nil {
		return req.refuse(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	w, err := s.add(&req)
	if err == nil {
		w.signs, w.last.Size = Size, w.owner.beats
	}
	return err
}

// Beat is a sign of life for all of the requester's watches, and reports
// whether it has any.
func (s *HeartbeatSensor) Beat(requester string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	owner := s.requesters[requester]
	if owner == nil || owner.count == 0 {
		return false
	}
	owner.beats++
	return true
}

// check treats the beats as a file that appears with the first, and grows with each.
func (s *HeartbeatSensor) check(w *watch, now moment) {
	var err error
	if !w.seen && w.owner.beats == w.last.Size {
		err = errNoBeat
	}
	s.finish(w, hostfs.State{Size: w.owner.beats}, err, now, now)
}

func (*HeartbeatSensor) prepare()           {}
func (*HeartbeatSensor) tend(moment) moment { return never }
func (*HeartbeatSensor) release()           {}
