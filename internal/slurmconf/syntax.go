package slurmconf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// decodeConfText turns a file as editors save it into text with "\n" line ends.
func decodeConfText(data []byte) string {
	text := string(data)
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		text = decodeUTF16(data, binary.LittleEndian)
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		text = decodeUTF16(data, binary.BigEndian)
	}
	// Files that were concatenated have a byte order mark on each part.
	text = strings.ReplaceAll(text, "\ufeff", "")
	return strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\r", "\n")
}

func decodeUTF16(data []byte, order binary.ByteOrder) string {
	units := make([]uint16, len(data)/2)
	for i := range units {
		units[i] = order.Uint16(data[2*i:])
	}
	return string(utf16.Decode(units))
}

// confLine is a logical line: continuations joined, comments and escapes gone.
type confLine struct {
	text   string
	first  int   // number of its first physical line
	breaks []int // offsets in text at which each further physical line starts
}

// confLines yields the logical lines that are not blank.
func confLines(text string) iter.Seq[confLine] {
	return func(yield func(confLine) bool) {
		var joined strings.Builder
		var line confLine
		number, continued, at := 0, false, inKey
		emit := func() bool {
			line.text = strings.TrimRightFunc(joined.String(), unicode.IsSpace)
			joined.Reset()
			return line.text == "" || yield(line)
		}
		for physical := range strings.Lines(text) {
			number++
			if continued {
				line.breaks = append(line.breaks, joined.Len())
			} else {
				line, at = confLine{first: number}, inKey
			}
			continued, at = appendPhysicalLine(&joined, physical, at)
			if !continued && !emit() {
				return
			}
		}
		emit()
	}
}

// pairPart is a position within a pair. It is tracked while comments are removed
// because a quote hides '#' only where it opens a value.
type pairPart int

const (
	inKey pairPart = iota
	beforeValue
	inBareValue
	inQuotedValue
)

func (p pairPart) after(r rune) pairPart {
	switch {
	case p == inKey && r == '=':
		return beforeValue
	case p == beforeValue && r == '"':
		return inQuotedValue
	case p == beforeValue && !unicode.IsSpace(r), p == inQuotedValue && r == '"':
		return inBareValue
	case p == inBareValue && unicode.IsSpace(r):
		return inKey
	}
	return p
}

// appendPhysicalLine adds a line without its comment, and reports whether it
// ends in a backslash and in which part of a pair. As in Slurm, any other
// backslash is dropped and the next character kept, which matters for '#' and '\'.
// Bytes that are not UTF-8 are kept as they are.
func appendPhysicalLine(to *strings.Builder, line string, at pairPart) (continued bool, end pairPart) {
	line = strings.TrimSuffix(line, "\n")
	for line != "" {
		switch {
		case line[0] == '#' && at != inQuotedValue:
			return false, at
		case line[0] == '\\':
			line = line[1:]
			rest := trimSpace(line)
			if rest == "" || rest != line && rest[0] == '#' && at != inQuotedValue {
				return true, at
			}
		}
		r, size := utf8.DecodeRuneInString(line)
		to.WriteString(line[:size])
		line, at = line[size:], at.after(r)
	}
	return false, at
}

func trimSpace(s string) string { return strings.TrimLeftFunc(s, unicode.IsSpace) }

// cutWord splits s at its first space.
func cutWord(s string) (word, rest string) {
	if i := strings.IndexFunc(s, unicode.IsSpace); i >= 0 {
		return s[:i], s[i:]
	}
	return s, ""
}

// includePath returns the file that an "Include PATH" line names.
func (l confLine) includePath() (path string, ok bool) {
	word, rest := cutWord(trimSpace(l.text))
	path = trimSpace(rest)
	if !strings.EqualFold(word, "include") || strings.HasPrefix(path, "=") {
		return "", false
	}
	if len(path) >= 2 && path[0] == '"' && path[len(path)-1] == '"' {
		path = path[1 : len(path)-1]
	}
	return path, true
}

// pairs splits the line into at most limit settings.
func (l confLine) pairs(file string, limit int) ([]Pair, error) {
	var record []Pair
	for rest := trimSpace(l.text); rest != ""; rest = trimSpace(rest) {
		breaksPassed, _ := slices.BinarySearch(l.breaks, len(l.text)-len(rest)+1)
		s := Pair{File: file, Line: l.first + breaksPassed}
		var err error
		if s.Key, s.Value, rest, err = cutPair(rest); err != nil {
			if errors.Is(err, errNoPair) {
				err = describeStrayText(record, rest)
			}
			return nil, fmt.Errorf("%s:%d: %w", file, s.Line, err)
		}
		if len(record) == limit {
			return nil, fmt.Errorf("%s:%d: more than %d pairs in one configuration", file, s.Line, maxConfSettings)
		}
		record = append(record, s)
	}
	return record, nil
}

var errNoPair = errors.New("want Key=Value")

// describeStrayText quotes text that is no pair, unless it follows a value: then
// it may be the second half of a password.
func describeStrayText(before []Pair, text string) error {
	if len(before) > 0 {
		return fmt.Errorf(`%.40s: text that is not Key=Value follows the value; a value with spaces needs "quotes"`, before[len(before)-1].Key)
	}
	word, _ := cutWord(text)
	if equals := strings.IndexAny(word, "=:"); equals >= 0 {
		word = word[:equals+1]
	}
	return fmt.Errorf("%w, found %.40q", errNoPair, word)
}

func isKeyRune(r rune) bool {
	return r < utf8.RuneSelf && (unicode.IsLetter(r) || unicode.IsDigit(r) || r == '_' || r == '.' || r == '-')
}

// cutPair takes one pair off s. With errNoPair, rest is s.
func cutPair(s string) (key, value, rest string, err error) {
	key = s[:len(s)-len(strings.TrimLeftFunc(s, isKeyRune))]
	key = strings.TrimSuffix(key, "-") // the operator of "Key-=Value"
	rest = trimSpace(s[len(key):])
	// Slurm accepts these operators before any "=", and ignores them in these files.
	if rest != "" && strings.IndexByte("+-*/", rest[0]) >= 0 {
		rest = rest[1:]
	}
	rest, hasEquals := strings.CutPrefix(rest, "=")
	if key == "" || !hasEquals {
		return "", "", s, errNoPair
	}
	if value, rest, err = cutValue(trimSpace(rest)); err != nil {
		return "", "", "", fmt.Errorf("%.40s: %w", key, err)
	}
	if strings.ContainsRune(value, 0) {
		return "", "", "", fmt.Errorf("%.40s: the value holds a NUL byte; is this a text file?", key)
	}
	return key, value, rest, nil
}

func cutValue(s string) (value, rest string, err error) {
	if strings.HasPrefix(s, "“") || strings.HasPrefix(s, "„") || strings.HasPrefix(s, "”") {
		return "", "", errors.New(`the value starts with a typographic quote; use "`)
	}
	if inside, quoted := strings.CutPrefix(s, `"`); quoted {
		value, rest, closed := strings.Cut(inside, `"`)
		switch {
		case !closed:
			return "", "", errors.New("the quote is never closed")
		case rest == "" || rest != trimSpace(rest):
			return value, rest, nil
		case strings.ContainsFunc(value, unicode.IsSpace):
			return "", "", errors.New("a space must follow the closing quote")
		}
		// As in Slurm, the quotes of a word such as "a","b" are part of it.
	}
	value, rest = cutWord(s)
	return value, rest, nil
}
