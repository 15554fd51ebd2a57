package slurmconf

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	xunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// decode honours a byte order mark, and leaves other bytes as they are.
func decode(data []byte) (string, error) {
	text, _, err := transform.Bytes(xunicode.BOMOverride(transform.Nop), data)
	return string(text), err
}

// physicalLines yields each line without its end, which is LF, CRLF or CR.
func physicalLines(text string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for line := range strings.Lines(text) {
			line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
			for part := range strings.SplitSeq(line, "\r") {
				// Where files were joined with cat, each begins with its own mark.
				if !yield(strings.TrimLeft(part, "\ufeff")) {
					return
				}
			}
		}
	}
}

// logicalLine is a logical line: continuations joined, comments and escapes gone.
type logicalLine struct {
	text   string
	first  int   // number of its first physical line
	breaks []int // offsets in text at which each further physical line starts
}

// logicalLines yields the logical lines that are not blank.
func logicalLines(text string) iter.Seq[logicalLine] {
	return func(yield func(logicalLine) bool) {
		var joined strings.Builder
		var line logicalLine
		number, continued, at := 0, false, inKey
		emit := func() bool {
			line.text = strings.TrimRightFunc(joined.String(), unicode.IsSpace)
			joined.Reset()
			return line.text == "" || yield(line)
		}
		for physical := range physicalLines(text) {
			number++
			if continued {
				line.breaks = append(line.breaks, joined.Len())
			} else {
				line, at = logicalLine{first: number}, inKey
			}
			continued, at = appendPhysicalLine(&joined, physical, at)
			if continued {
				continue
			}
			if more := emit(); !more {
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
	case p == beforeValue && !unicode.IsSpace(r):
		return inBareValue
	case p == inQuotedValue && r == '"':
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
	for line != "" {
		switch {
		case line[0] == '#' && at != inQuotedValue:
			return false, at
		case line[0] == '\\':
			line = line[1:]
			rest := trimSpace(line)
			commentFollows := rest != line && strings.HasPrefix(rest, "#") && at != inQuotedValue
			if rest == "" || commentFollows {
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
func (l logicalLine) includePath() (path string, ok bool) {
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

// pairs splits the line into at most limit pairs.
func (l logicalLine) pairs(file string, limit int) ([]Pair, error) {
	var record []Pair
	for rest := trimSpace(l.text); rest != ""; rest = trimSpace(rest) {
		breaksPassed, _ := slices.BinarySearch(l.breaks, len(l.text)-len(rest)+1)
		s := Pair{File: file, Line: l.first + breaksPassed}
		var err error
		s.Key, s.Value, rest, err = cutPair(rest)
		if errors.Is(err, errNoPair) {
			err = describeStrayText(record, rest)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", file, s.Line, err)
		}
		if len(record) == limit {
			return nil, fmt.Errorf("%s:%d: more than %d pairs in one configuration", file, s.Line, maxPairs)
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
	value, rest, err = cutValue(trimSpace(rest))
	if err != nil {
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
