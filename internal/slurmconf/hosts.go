package slurmconf

import (
	"regexp"
	"strconv"
	"strings"
	"sync"
)

// Commas and white space separate the patterns of a list, except within brackets.
var hostPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?:\[[^\]]*\]|[^,\s])+`) })

// maxHostDigits is the longest number in a host's name. It always fits a uint64.
const maxHostDigits = 18

// ListsHost reports whether a list such as "login,gpu[01-16,20]" has the name. It
// expands nothing, so a list of any size is cheap. A malformed range matches no name.
func ListsHost(list, name string) bool {
	for _, pattern := range hostPattern().FindAllString(list, -1) {
		if matchesHost(pattern, name) {
			return true
		}
	}
	return false
}

// matchesHost keeps every way to read the name so far, since a number may run on into
// digits that follow its bracket.
func matchesHost(pattern, name string) bool {
	rests := map[string]bool{name: true}
	for {
		text, after, opened := strings.Cut(pattern, "[")
		if !opened {
			return rests[text]
		}
		var ranges string
		ranges, pattern, _ = strings.Cut(after, "]")
		next := map[string]bool{}
		for rest := range rests {
			rest, hasText := strings.CutPrefix(rest, text)
			for digits := 1; hasText && digits <= min(len(rest), maxHostDigits); digits++ {
				if inRanges(ranges, rest[:digits]) {
					next[rest[digits:]] = true
				}
			}
		}
		rests = next
	}
}

// inRanges reads ranges such as "01-16,20", whose lower bounds set the zero padding.
func inRanges(ranges, digits string) bool {
	n, err := strconv.ParseUint(digits, 10, 64)
	if err != nil {
		return false
	}
	for item := range strings.SplitSeq(ranges, ",") {
		low, high, isRange := strings.Cut(strings.TrimSpace(item), "-")
		if !isRange {
			high = low
		}
		first, lowErr := strconv.ParseUint(low, 10, 64)
		last, highErr := strconv.ParseUint(high, 10, 64)
		width := max(len(low), len(strconv.FormatUint(n, 10)))
		if lowErr == nil && highErr == nil && first <= n && n <= last && len(digits) == width {
			return true
		}
	}
	return false
}
