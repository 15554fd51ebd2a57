package jobstep

import (
	"fmt"
	"time"

	"github.com/jobstep/jobstep/internal/slurmconf"
)

// ParseDuration reads a length of time with units, as in "90s", "1h30m" or "2d", or
// in Slurm's forms: M:S, H:M:S, D-H, D-H:M and D-H:M:S. A bare number is seconds.
// The time is from 0 to 292 years.
func ParseDuration(text string) (time.Duration, error) {
	d, ok := slurmconf.ParseDuration(text)
	if !ok {
		return 0, fmt.Errorf("jobstep: time %.40q: want one such as 90s, 15m, 1:30:00 or 2-00:00", text)
	}
	return d, nil
}
