package syncx

// Wakeup tells one goroutine that it has work. Calls of Send that come before it
// next receives count as one.
type Wakeup chan struct{}

// NewWakeup returns a Wakeup with nothing pending.
func NewWakeup() Wakeup { return make(Wakeup, 1) }

// Send never blocks.
func (w Wakeup) Send() {
	select {
	case w <- struct{}{}:
	default:
	}
}
