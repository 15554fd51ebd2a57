package slurmconf

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"strings"
	"sync"
	"time"
)

// ParseSeconds is [ParseDuration] with the error for a key that counts in seconds.
func ParseSeconds(text string) (time.Duration, error) {
	d, ok := ParseDuration(text)
	if !ok {
		return 0, fmt.Errorf("%.40q: want seconds, such as 30, or a duration, such as 500ms", text)
	}
	return d, nil
}

// durationForm is one way to write a time. Each of its groups has a unit.
type durationForm struct {
	syntax *regexp.Regexp
	units  []time.Duration
}

const day = 24 * time.Hour

// These are compiled at first use, since that would slow the start of every keeper.
var durationForms = sync.OnceValue(func() []durationForm {
	return []durationForm{
		{regexp.MustCompile(`^(?:(\d+):)?(\d+):(\d+)$`), []time.Duration{time.Hour, time.Minute, time.Second}},
		{regexp.MustCompile(`^(\d+)-(\d+)(?::(\d+)(?::(\d+))?)?$`), []time.Duration{day, time.Hour, time.Minute, time.Second}},
		{regexp.MustCompile(`^(\d+(?:\.\d+)?)d(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?$`), []time.Duration{day, time.Hour, time.Minute, time.Second}},
	}
})

// ParseDuration is documented as jobstep.ParseDuration.
func ParseDuration(text string) (d time.Duration, ok bool) {
	text = strings.TrimSpace(text)
	if strings.Trim(text, "0123456789.") == "" {
		text += "s"
	}
	for _, form := range durationForms() {
		if groups := form.syntax.FindStringSubmatch(text); groups != nil {
			return sum(groups[1:], form.units)
		}
	}
	d, err := time.ParseDuration(text)
	return d, err == nil && d >= 0
}

// sum adds up numbers of units, which are whole seconds. It fails on an overflow.
func sum(numbers []string, units []time.Duration) (total time.Duration, ok bool) {
	for i, number := range numbers {
		unscaled, err := time.ParseDuration(cmp.Or(number, "0") + "s")
		factor := units[i] / time.Second
		if err != nil || unscaled > (math.MaxInt64-total)/factor {
			return 0, false
		}
		total += unscaled * factor
	}
	return total, true
}
