// Package kerneltext holds all the tolerance that the parsers of kernel files
// have. People write such files by hand to make a test tree, and editors and web
// pages add characters that no kernel prints. A parser calls [Clean] or
// [TrimMark] once, and is strict from there on.
package kerneltext

import (
	"bytes"
	"math"
	"strings"
)

const (
	byteOrderMark = "\ufeff"
	noBreakSpace  = "\u00a0"
)

var cleaner = strings.NewReplacer(byteOrderMark, "", noBreakSpace, " ", "\t", " ", "\r\n", "\n", "\r", "\n")

// Clean returns a file of names and numbers without byte order marks, with "\n"
// as its only line end and " " as its only blank. It returns the kernel's own
// text as it is, without allocating.
func Clean(data []byte) []byte {
	for _, first := range [...]byte{byteOrderMark[0], noBreakSpace[0], '\t', '\r'} {
		if bytes.IndexByte(data, first) >= 0 {
			return []byte(cleaner.Replace(string(data)))
		}
	}
	return data
}

// TrimMark is [Clean] for a file that holds names chosen by users, such as a
// mount table. Any byte may be part of those, so it only drops a leading mark.
func TrimMark(data []byte) []byte { return bytes.TrimPrefix(data, []byte(byteOrderMark)) }

// ParseUint reads a decimal number with nothing around it, without allocating.
func ParseUint(digits []byte) (n uint64, ok bool) {
	for _, c := range digits {
		digit := uint64(c - '0')
		if digit > 9 || n > math.MaxUint64/10 || n*10 > math.MaxUint64-digit {
			return 0, false
		}
		n = n*10 + digit
	}
	return n, len(digits) > 0
}
