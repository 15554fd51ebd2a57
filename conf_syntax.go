package jobstep

import (
	"bytes"
	"encoding/binary"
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
	return strings.NewReplacer("\ufeff", "", "\r\n", "\n", "\r", "\n").Replace(text)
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
		number, continued, quoted := 0, false, false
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
				line, quoted = confLine{first: number}, false
			}
			continued, quoted = appendPhysicalLine(&joined, physical, quoted)
			if !continued && !emit() {
				return
			}
		}
		emit()
	}
}

// appendPhysicalLine adds a line without its comment, and reports whether it
// ends in a backslash and whether a quoted value is still open. "\#" and "\\"
// are the only escapes.
func appendPhysicalLine(to *strings.Builder, line string, quoted bool) (continued, stillQuoted bool) {
	line = strings.TrimSuffix(line, "\n")
	for i := 0; i < len(line); i++ {
		c := line[i]
		switch {
		case c == '#' && !quoted:
			return false, false
		case c == '"' && (quoted || endsInEquals(to.String())):
			quoted = !quoted
		case c == '\\' && i+1 < len(line) && (line[i+1] == '#' || line[i+1] == '\\'):
			i++
			c = line[i]
		case c == '\\':
			if rest := trimSpace(line[i+1:]); rest == "" || rest[0] == '#' && !quoted {
				return true, quoted
			}
		}
		to.WriteByte(c)
	}
	return false, quoted
}

func endsInEquals(s string) bool {
	return strings.HasSuffix(strings.TrimRightFunc(s, unicode.IsSpace), "=")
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
func (l confLine) pairs(file string, limit int) (Record, error) {
	var record Record
	for rest := trimSpace(l.text); rest != ""; rest = trimSpace(rest) {
		breaksPassed, _ := slices.BinarySearch(l.breaks, len(l.text)-len(rest)+1)
		s := Setting{File: file, Line: l.first + breaksPassed}
		var err error
		if s.Key, s.Value, rest, err = cutPair(rest); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", file, s.Line, err)
		}
		if len(record) == limit {
			return nil, fmt.Errorf("%s:%d: more than %d pairs in one configuration", file, s.Line, maxConfSettings)
		}
		record = append(record, s)
	}
	return record, nil
}

func isKeyRune(r rune) bool {
	return r < utf8.RuneSelf && (unicode.IsLetter(r) || unicode.IsDigit(r) || r == '_' || r == '.' || r == '-')
}

func cutPair(s string) (key, value, rest string, err error) {
	rest = strings.TrimLeftFunc(s, isKeyRune)
	key = s[:len(s)-len(rest)]
	rest, hasEquals := strings.CutPrefix(trimSpace(rest), "=")
	if key == "" || !hasEquals {
		word, _ := cutWord(s)
		return "", "", "", fmt.Errorf(`want Key=Value, found %.40q (a value with spaces needs "quotes")`, word)
	}
	rest = trimSpace(rest)
	if inside, quoted := strings.CutPrefix(rest, `"`); quoted {
		var closed bool
		if value, rest, closed = strings.Cut(inside, `"`); !closed {
			return "", "", "", fmt.Errorf("%.40s: the quote is never closed", key)
		}
		if rest != "" && rest == trimSpace(rest) {
			return "", "", "", fmt.Errorf("%.40s: a space must follow the closing quote", key)
		}
	} else {
		value, rest = cutWord(rest)
		if strings.HasPrefix(value, "“") || strings.HasPrefix(value, "„") {
			return "", "", "", fmt.Errorf(`%.40s: the value starts with a typographic quote; use "`, key)
		}
	}
	if strings.ContainsRune(value, 0) {
		return "", "", "", fmt.Errorf("%.40s: the value holds a NUL byte; is this a text file?", key)
	}
	return key, value, rest, nil
}
