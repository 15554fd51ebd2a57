package fsacct

import (
	"bytes"
	"fmt"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// lustreStats is what an llite or osc stats file says. The file has had these forms,
// and vendors backport, so nothing here goes by version:
//
//	snapshot_time  1420750934.57342 secs.usecs       always, in secs.nsecs from 2.10
//	start_time     1748858812.971617845 secs.nsecs   from 2.15, unless turned off
//	read_bytes     3 samples [bytes] 28 40 96 3168   count, min, max, sum; from 2.14 sum of squares
//	write          5 samples [usecs] 8 14 52 570     from 2.14, after the lines of bytes and before "open"
//	open           9 samples [usecs] 8 14 52 570     or "[regs]"; the other metadata calls follow
//	inode_permission ...                             after all the lines that are of use
//
// A counter at zero has no line. Names are matched whole: osc_read, readdir,
// read (microseconds) and lockless_, hybrid_ and cached_read_bytes only look alike.
type lustreStats struct {
	counters Counters // of read_bytes and write_bytes
	// timedWrites is the count of the "write" line. It includes the small writes
	// that write_bytes leaves out.
	timedWrites uint64
	metadata    Metadata
	epoch       uint64
}

// statsParser is the progress through one stats file.
type statsParser struct {
	lustreStats
	recognized            bool // some line has shown that this is a stats file
	haveReads, haveWrites bool
	pastMetadata          bool
}

func (p *statsParser) hasAll() bool { return p.haveReads && p.haveWrites && p.pastMetadata }

// parseLustreStats reads the start of a stats file, or all of it if atEOF. done
// is false if the rest is needed.
func parseLustreStats(data []byte, atEOF bool) (stats lustreStats, done bool, err error) {
	var p statsParser
	data = kerneltext.Clean(data)
	for number := 1; len(data) > 0 && !p.hasAll(); number++ {
		line, rest, whole := cutLine(data)
		if !whole && !atEOF {
			break
		}
		data = rest
		if sound := p.take(line); !sound {
			return lustreStats{}, true, badLine(number, line)
		}
	}
	if atEOF && !p.recognized {
		// Taking it for zeros would look like a reset, and count everything twice.
		return lustreStats{}, true, fmt.Errorf("%w: no snapshot_time or counter line", ErrMalformed)
	}
	return p.lustreStats, atEOF || p.hasAll(), nil
}

func badLine(number int, line []byte) error {
	return fmt.Errorf("%w: line %d is cut short, garbled or repeated: %.100q", ErrMalformed, number, line)
}

// take reads one line, and reports whether it was sound.
func (p *statsParser) take(line []byte) (sound bool) {
	name, values := cutField(line)
	switch string(name) {
	case "read_bytes":
		repeated := p.haveReads
		p.haveReads, p.recognized = true, true
		p.counters.Reads, p.counters.ReadBytes, sound = parseByteCounter(values)
		return sound && !repeated
	case "write_bytes":
		repeated := p.haveWrites
		p.haveWrites, p.recognized = true, true
		p.counters.Writes, p.counters.WriteBytes, sound = parseByteCounter(values)
		return sound && !repeated
	case "write":
		p.recognized = true
		p.timedWrites, _, sound = cutSampleCount(values)
		return sound
	case "start_time":
		p.epoch, sound = parseStartTime(values)
		return sound
	case "snapshot_time":
		p.recognized = true
	case "open":
		return p.addCalls(&p.metadata.Opens, values)
	case "getattr":
		return p.addCalls(&p.metadata.Stats, values)
	case "unlink", "rmdir":
		return p.addCalls(&p.metadata.Removes, values)
	case "mkdir", "rename", "link", "symlink": // "mknod" counts new files, which "open" has too
		return p.addCalls(&p.metadata.NameChanges, values)
	case "inode_permission":
		p.pastMetadata = p.haveWrites
	}
	if !p.recognized {
		_, _, p.recognized = cutSampleCount(values)
	}
	return true
}

func (p *statsParser) addCalls(to *uint64, values []byte) (sound bool) {
	count, _, sound := cutSampleCount(values)
	*to, p.recognized = saturatingAdd(*to, count), true
	return sound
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
	if count == 0 && len(bytes.TrimSpace(values)) == 0 {
		return 0, 0, true
	}
	for range 3 {
		sum, values, ok = cutUint(values)
		if !ok {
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
	seconds, ok := kerneltext.ParseUint(whole)
	nanoseconds, fractionOK := kerneltext.ParseUint(fraction)
	return seconds*1e9 + nanoseconds, ok && (fractionOK || !hasFraction)
}
