package stat

import (
	"bytes"
	"fmt"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/jobstep/jobstep/internal/kerneltext"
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
	var hasTotal [keyCount]bool
	for data = kerneltext.Clean(data); len(data) > 0; {
		var line []byte
		line, data = cutAt(data, '\n')
		line = trimIndent(line)
		name, number := cutAt(line, ' ')
		key := keyOf(name)
		if key == keyNone {
			continue
		}
		isTotal := bytes.HasPrefix(name, []byte("total_"))
		if hasTotal[key] && !isTotal {
			continue
		}
		value, ok := parseNumber(number)
		if !ok {
			return line
		}
		s[key], hasTotal[key] = reading{value, true}, isTotal
	}
	return nil
}

// cutAt is bytes.Cut for one byte, which is faster.
func cutAt(text []byte, separator byte) (before, after []byte) {
	if i := bytes.IndexByte(text, separator); i >= 0 {
		return text[:i], text[i+1:]
	}
	return text, nil
}

func trimIndent(line []byte) []byte {
	for len(line) > 0 && line[0] == ' ' {
		line = line[1:]
	}
	return line
}

// parseNumber reads a decimal with white space around it. A negative one is 0:
// old kernels print per-CPU sums that have drifted below it.
func parseNumber(text []byte) (uint64, bool) {
	digits, negative := bytes.CutPrefix(bytes.TrimSpace(text), []byte("-"))
	n, ok := kerneltext.ParseUint(digits)
	if negative {
		return 0, ok
	}
	return n, ok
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
	value, ok := parseNumber(kerneltext.Clean(data))
	if !ok {
		return reading{}, fmt.Errorf("%s: want a whole number, found %.60q", f.Path(), string(data))
	}
	return reading{value, true}, nil
}
