package fsacct

import (
	"bytes"

	"github.com/jobstep/jobstep/internal/kerneltext"
)

// cutLine splits off the first line. whole is false if no newline ends it.
func cutLine(data []byte) (line, rest []byte, whole bool) {
	if i := bytes.IndexByte(data, '\n'); i >= 0 {
		return data[:i], data[i+1:], true
	}
	return data, nil, false
}

// isBlank knows the two characters with which the kernel pads.
func isBlank(c byte) bool { return c == ' ' || c == '\t' }

// cutField splits off the first word, which is empty if there is none.
func cutField(line []byte) (field, rest []byte) {
	start := 0
	for start < len(line) && isBlank(line[start]) {
		start++
	}
	end := start
	for end < len(line) && !isBlank(line[end]) {
		end++
	}
	return line[start:end], line[end:]
}

// cutUint splits off the first word as a number.
func cutUint(line []byte) (n uint64, rest []byte, ok bool) {
	field, rest := cutField(line)
	n, ok = kerneltext.ParseUint(field)
	return n, rest, ok
}
