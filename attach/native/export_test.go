package native

import "time"

// IsLingering reports whether the step's tasks are over and its viewers have gone.
func (s *Step) IsLingering() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tasksAreOver() && len(s.viewers) == 0
}

// StopExpectingTakeovers does what the passing of takeoverWait would.
func (s *Server) StopExpectingTakeovers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.takeoversUntil = time.Time{}
}
