package filemon

import "errors"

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
func (s *HeartbeatSensor) Start(req Request) error { return s.startWatch(req) }

func (s *HeartbeatSensor) accept(req Request) (*watch, error) {
	if !req.Heartbeat || req.Path != "" || req.Signs != 0 {
		return nil, req.refuse(invalid("the heartbeat sensor needs Heartbeat set, and neither Path nor Signs"))
	}
	w, err := s.add(&req)
	if err != nil {
		return nil, err
	}
	w.signs, w.last.Size = Size, w.owner.beats
	return w, nil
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
	var result checkResult
	result.state.Size = w.owner.beats
	if !w.seen && w.owner.beats == w.last.Size {
		result.err = errNoBeat
	}
	s.finish(w, &result, now, now)
}
