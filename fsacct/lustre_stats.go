package fsacct

import (
	"bytes"
	"fmt"
)

// lustreStats is what an llite stats file says. The file has had these forms,
// and vendors backport, so nothing here goes by version:
//
//	snapshot_time  1420750934.57342 secs.usecs       always, in secs.nsecs from 2.10
//	start_time     1748858812.971617845 secs.nsecs   from 2.15, unless turned off
//	read_bytes     3 samples [bytes] 28 40 96 3168   count, min, max, sum; from 2.14 sum of squares
//
// A counter at zero has no line. Names are matched whole: osc_read, readdir,
// read (microseconds) and lockless_, hybrid_ and cached_read_bytes only look alike.
type lustreStats struct {
	counters Counters
	epoch    uint64
}

// parseLustreStats reads the start of a stats file, or all of it if atEOF. done
// is false if the rest is needed.
func parseLustreStats(data []byte, atEOF bool) (stats lustreStats, done bool, err error) {
	var recognized, haveReads, haveWrites bool
	data = plainText(data)
	for number := 1; len(data) > 0 && (!haveReads || !haveWrites); number++ {
		line, rest, whole := cutLine(data)
		if !whole && !atEOF {
			break
		}
		data = rest
		if recognized && len(line) > 0 && line[0] > ' ' && line[0] != 'r' && line[0] != 'w' && line[0] != 's' {
			continue
		}
		name, values := cutField(line)
		ok := true
		switch string(name) {
		case "read_bytes":
			stats.counters.Reads, stats.counters.ReadBytes, ok = parseByteCounter(values)
			ok, haveReads, recognized = ok && !haveReads, true, true
		case "write_bytes":
			stats.counters.Writes, stats.counters.WriteBytes, ok = parseByteCounter(values)
			ok, haveWrites, recognized = ok && !haveWrites, true, true
		case "start_time":
			stats.epoch, ok = parseStartTime(values)
		case "snapshot_time":
			recognized = true
		default:
			if !recognized {
				_, _, recognized = cutSampleCount(values)
			}
		}
		if !ok {
			return lustreStats{}, true, fmt.Errorf("%w: line %d is cut short, garbled or repeated: %.100q", ErrMalformed, number, line)
		}
	}
	if atEOF && !recognized {
		// Taking it for zeros would look like a reset, and count everything twice.
		return lustreStats{}, true, fmt.Errorf("%w: no snapshot_time or counter line", ErrMalformed)
	}
	return stats, atEOF || haveReads && haveWrites, nil
}

// cutSampleCount splits off "3 samples".
func cutSampleCount(values []byte) (count uint64, rest []byte, ok bool) {
	count, rest, ok = cutUint(values)
	word, rest := cutField(rest)
	return count, rest, ok && string(word) == "samples"
}

// parseByteCounter reads "3 samples [bytes] MIN MAX SUM". A sum of squares may
// follow, which overflows and is of no use.
func parseByteCounter(values []byte) (count, sum uint64, ok bool) {
	count, values, ok = cutSampleCount(values)
	unit, values := cutField(values)
	if !ok || string(unit) != "[bytes]" {
		return 0, 0, false
	}
	if next, _ := cutField(values); count == 0 && len(next) == 0 {
		return 0, 0, true
	}
	for range 3 {
		if sum, values, ok = cutUint(values); !ok {
			return 0, 0, false
		}
	}
	return count, sum, true
}

// parseStartTime reads "SECONDS.FRACTION" as a value that only has to differ
// when the time does.
func parseStartTime(values []byte) (epoch uint64, ok bool) {
	stamp, _ := cutField(values)
	whole, fraction, hasFraction := bytes.Cut(stamp, []byte{'.'})
	seconds, ok := parseUint(whole)
	nanoseconds, fractionOK := parseUint(fraction)
	return seconds*1e9 + nanoseconds, ok && (fractionOK || !hasFraction)
}
