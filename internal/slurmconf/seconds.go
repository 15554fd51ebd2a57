package slurmconf

import (
	"fmt"
	"strings"
	"time"
)

// ParseSeconds reads a bare number of seconds, as Slurm does, or a Go duration.
// Neither may be negative.
func ParseSeconds(text string) (time.Duration, error) {
	withUnit := text
	if strings.Trim(text, "0123456789.") == "" {
		withUnit += "s"
	}
	d, err := time.ParseDuration(withUnit)
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%.40q: want seconds, such as 30, or a duration, such as 500ms", text)
	}
	return d, nil
}
