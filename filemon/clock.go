package filemon

import "time"

// clock counts from the sensor's creation and never runs backwards.
type clock struct {
	read   func() time.Time // nil is the host's monotonic clock
	epoch  time.Time
	latest moment
}

func newClock(read func() time.Time) clock {
	if read == nil {
		return clock{epoch: time.Now()}
	}
	return clock{read: read, epoch: read()}
}

func (c *clock) now() moment {
	if c.read == nil {
		return time.Since(c.epoch) // half the cost of time.Now
	}
	t := c.read()
	if t.Sub(c.epoch) < c.latest {
		c.epoch = t.Add(-c.latest)
	}
	c.latest = t.Sub(c.epoch)
	return c.latest
}

// wall returns the time of day, to which a sensor's moments are fixed only when
// they are reported: the time of day may have been stepped since it was made.
func (c *clock) wall() time.Time {
	if c.read == nil {
		return time.Now()
	}
	return c.read()
}
