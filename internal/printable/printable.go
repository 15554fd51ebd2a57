// Package printable keeps text that a job's user chose from steering a terminal.
package printable

import (
	"strconv"
	"strings"
	"unicode"
)

// String returns text as it is if that is one harmless line, and quoted otherwise.
func String(text string) string {
	// Bytes that are not UTF-8 read as the replacement character.
	if strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		return strconv.Quote(text)
	}
	return text
}
