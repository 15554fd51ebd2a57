package stat

import (
	"bytes"
	"fmt"
	"math"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
)

// reading is a number that the kernel may not have given.
type reading struct {
	value uint64
	ok    bool
}

func (r reading) setIn(usage *jobstep.Usage, m jobstep.Metric) {
	if r.ok {
		usage.Set(m, r.value)
	}
}

// statKey is a line of memory.stat, memory.events, cpu.stat or their v1 kin.
type statKey int

const (
	keyNone statKey = iota
	keyRSS
	keyCache
	keyShared
	keySwap
	keySwapCached
	keyInactiveFile
	keyMajorFaults
	keyOwnFaults
	keyTreeFaults
	keyOOMKill
	keyUser
	keySystem
	keyCount
)

// stats holds the lines that we use.
type stats [keyCount]reading

// keyOf knows both versions' names. Where v1 has a name of v2's, it is for the
// cgroup alone, and the "total_" line that follows overrides it.
func keyOf(name []byte) statKey {
	switch string(name) {
	case "anon", "total_rss":
		return keyRSS
	case "file", "total_cache":
		return keyCache
	case "shmem", "total_shmem":
		return keyShared
	case "total_swap":
		return keySwap
	case "swapcached":
		return keySwapCached
	case "inactive_file", "total_inactive_file":
		return keyInactiveFile
	case "pgmajfault", "total_pgmajfault":
		return keyMajorFaults
	case "pgfault":
		return keyOwnFaults
	case "total_pgfault":
		return keyTreeFaults
	case "oom_kill":
		return keyOOMKill
	case "user_usec", "user":
		return keyUser
	case "system_usec", "system":
		return keySystem
	}
	return keyNone
}

// parse reads "name number" lines. It returns the first line of ours whose
// number is malformed, or nil.
func (s *stats) parse(data []byte) (malformed []byte) {
	var isTotal [keyCount]bool
	hasTabs := bytes.IndexByte(data, '\t') >= 0
	for len(data) > 0 {
		line := data
		if end := bytes.IndexByte(data, '\n'); end >= 0 {
			line, data = data[:end], data[end+1:]
		} else {
			data = nil
		}
		space := bytes.IndexByte(line, ' ')
		if hasTabs || space <= 0 || line[0] > 'z' || line[0] < 'a' {
			if line, space = tidyLine(line); space <= 0 {
				if keyOf(line) != keyNone {
					return line
				}
				continue
			}
		}
		key := keyOf(line[:space])
		if key == keyNone || isTotal[key] && line[0] != 't' {
			continue
		}
		value, ok := parseNumber(line[space+1:])
		if !ok {
			return line
		}
		s[key], isTotal[key] = reading{value, true}, line[0] == 't'
	}
	return nil
}

// tidyLine copes with a file that someone typed: indents, tabs and a BOM.
func tidyLine(line []byte) (tidy []byte, space int) {
	line = bytes.Trim(line, " \t\r\ufeff")
	return line, bytes.IndexAny(line, " \t")
}

// parseNumber reads a decimal with white space around it. A negative one is 0:
// old kernels print per-CPU sums that have drifted below it.
func parseNumber(text []byte) (uint64, bool) {
	if len(text) > 0 && text[len(text)-1] == '\n' {
		text = text[:len(text)-1]
	}
	if n, ok := parseDigits(text); ok {
		return n, true
	}
	text = bytes.Trim(text, " \t\r\n\ufeff")
	digits, negative := bytes.CutPrefix(text, []byte("-"))
	n, ok := parseDigits(digits)
	if negative {
		n = 0
	}
	return n, ok
}

func parseDigits(digits []byte) (n uint64, ok bool) {
	for _, c := range digits {
		digit := uint64(c - '0')
		if digit > 9 || n >= math.MaxUint64/10 && n > (math.MaxUint64-digit)/10 {
			return 0, false
		}
		n = n*10 + digit
	}
	return n, len(digits) > 0
}

// readStats adds a file's lines to s. A nil file has none.
func readStats(f *cgroupfs.File, buffer []byte, s *stats) error {
	if f == nil {
		return nil
	}
	data, err := f.Read(buffer)
	if err != nil {
		return err
	}
	if line := s.parse(data); line != nil {
		return fmt.Errorf("%s: want a name and a whole number, found %.60q", f.Path(), string(line))
	}
	return nil
}

// readNumber reads a file that holds one number. A nil file has none.
func readNumber(f *cgroupfs.File, buffer []byte) (reading, error) {
	if f == nil {
		return reading{}, nil
	}
	data, err := f.Read(buffer)
	if err != nil {
		return reading{}, err
	}
	value, ok := parseNumber(data)
	if !ok {
		return reading{}, fmt.Errorf("%s: want a whole number, found %.60q", f.Path(), string(data))
	}
	return reading{value, true}, nil
}
