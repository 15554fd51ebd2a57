package hostlist

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

const (
	// MaxHosts is the most names that Expand returns.
	MaxHosts = 1 << 18
	// MaxNameLength is the longest name that Expand returns, in bytes.
	MaxNameLength = 255

	maxDigits = 18 // always fits an int64
)

var (
	errTooMany = fmt.Errorf("more than %d hosts", MaxHosts)
	errTooLong = fmt.Errorf("a name is longer than %d bytes", MaxNameLength)
)

// Expand returns the names in list, in order. Commas and white space separate
// names. The lower bound of a range sets its zero padding, and the rightmost
// bracket varies fastest. An empty list has no names.
func Expand(list string) ([]string, error) {
	var names []string
	for rest := list; rest != ""; {
		var pattern string
		pattern, rest = cutPattern(rest)
		if pattern == "" {
			continue
		}
		more, err := expandPattern(pattern, MaxHosts-len(names))
		if err != nil {
			return nil, fmt.Errorf("hostlist %.80q: %w", list, err)
		}
		names = append(names, more...)
	}
	return names, nil
}

// cutPattern splits s at its first separator outside brackets.
func cutPattern(s string) (pattern, rest string) {
	inBrackets := false
	for i := range len(s) {
		switch s[i] {
		case '[':
			inBrackets = true
		case ']':
			inBrackets = false
		case ',', ' ', '\t', '\r', '\n':
			if !inBrackets {
				return s[:i], s[i+1:]
			}
		}
	}
	return s, ""
}

// A group is literal text and the bracket that follows it.
type group struct {
	text  string
	spans []span
}

// expandPattern sizes the result before it builds any of it, so that a huge
// pattern costs nothing.
func expandPattern(pattern string, room int) ([]string, error) {
	groups, tail, err := parsePattern(pattern)
	if err != nil {
		return nil, err
	}
	count, length := int64(1), len(tail)
	for _, g := range groups {
		var size int64
		width := 0
		for _, s := range g.spans {
			size = min(size+s.last-s.first+1, MaxHosts+1)
			width = max(width, len(s.format(s.last)))
		}
		count = min(count*size, MaxHosts+1)
		length += len(g.text) + width
	}
	if count > int64(room) {
		return nil, errTooMany
	}
	if length > MaxNameLength {
		return nil, errTooLong
	}
	return appendNames(make([]string, 0, count), make([]byte, 0, length), groups, tail), nil
}

func appendNames(names []string, prefix []byte, groups []group, tail string) []string {
	if len(groups) == 0 {
		return append(names, string(prefix)+tail)
	}
	prefix = append(prefix, groups[0].text...)
	for _, s := range groups[0].spans {
		for n := s.first; n <= s.last; n++ {
			names = appendNames(names, append(prefix, s.format(n)...), groups[1:], tail)
		}
	}
	return names
}

func parsePattern(pattern string) (groups []group, tail string, err error) {
	for {
		text, rest, opened := strings.Cut(pattern, "[")
		if strings.Contains(text, "]") {
			return nil, "", errors.New("] without [")
		}
		if !opened {
			return groups, text, nil
		}
		inside, after, closed := strings.Cut(rest, "]")
		if !closed {
			return nil, "", errors.New("[ without ]")
		}
		g := group{text: text}
		for item := range strings.SplitSeq(inside, ",") {
			s, err := parseSpan(strings.TrimSpace(item))
			if err != nil {
				return nil, "", err
			}
			g.spans = append(g.spans, s)
		}
		groups, pattern = append(groups, g), after
	}
}

func parseSpan(item string) (span, error) {
	low, high, isRange := strings.Cut(item, "-")
	if !isRange {
		high = low
	}
	first, firstOK := parseNumber(low)
	last, lastOK := parseNumber(high)
	if !firstOK || !lastOK {
		return span{}, fmt.Errorf("%.40q is not a number or a range of numbers of up to %d digits", item, maxDigits)
	}
	if last < first {
		return span{}, fmt.Errorf("range %s runs backwards", item)
	}
	return span{first: first, last: last, width: len(low)}, nil
}

func parseNumber(digits string) (n int64, ok bool) {
	u, err := strconv.ParseUint(digits, 10, 63)
	return int64(u), err == nil && len(digits) <= maxDigits
}

// A span is a run of consecutive numbers, zero-padded to a width.
type span struct {
	first, last int64
	width       int
}

func (s span) format(n int64) string {
	digits := strconv.FormatInt(n, 10)
	return strings.Repeat("0", max(0, s.width-len(digits))) + digits
}
