package fsacct

import (
	"bytes"
	"math"
)

const byteOrderMark = "\ufeff"

// plainText undoes what editors and web pages do to the files of a hand-made
// tree. It returns the kernel's own text as it is, without allocating.
func plainText(data []byte) []byte {
	data = bytes.TrimPrefix(data, []byte(byteOrderMark))
	for _, r := range [...][2]string{{"\r\n", "\n"}, {"\r", "\n"}, {"\u00a0", " "}} {
		if bytes.IndexByte(data, r[0][0]) >= 0 {
			data = bytes.ReplaceAll(data, []byte(r[0]), []byte(r[1]))
		}
	}
	return data
}

// cutLine splits off the first line. whole is false if no newline ends it.
func cutLine(data []byte) (line, rest []byte, whole bool) {
	if i := bytes.IndexByte(data, '\n'); i >= 0 {
		return data[:i], data[i+1:], true
	}
	return data, nil, false
}

func isSpace(c byte) bool { return c == ' ' || c == '\t' || c == '\r' }

// cutField splits off the first word, which is empty if there is none.
func cutField(line []byte) (field, rest []byte) {
	start := 0
	for start < len(line) && isSpace(line[start]) {
		start++
	}
	end := start
	for end < len(line) && !isSpace(line[end]) {
		end++
	}
	return line[start:end], line[end:]
}

// parseUint reads a decimal number without allocating.
func parseUint(digits []byte) (n uint64, ok bool) {
	for _, c := range digits {
		digit := uint64(c - '0')
		if digit > 9 || n > math.MaxUint64/10 || n*10 > math.MaxUint64-digit {
			return 0, false
		}
		n = n*10 + digit
	}
	return n, len(digits) > 0
}

// cutUint splits off the first word as a number.
func cutUint(line []byte) (n uint64, rest []byte, ok bool) {
	field, rest := cutField(line)
	n, ok = parseUint(field)
	return n, rest, ok
}
