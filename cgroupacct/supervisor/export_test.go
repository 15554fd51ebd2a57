package supervisor

// KeepInProcess makes s behave as in a program that does not call KeepIfAsked.
func (s *Supervisor) KeepInProcess() { s.keeper = nil }
