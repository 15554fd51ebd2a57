package stat

import (
	"fmt"
	"strconv"
	"strings"
)

// table holds a file's numbers by the first word of their line, and then by name.
type table map[string]map[string]uint64

// parseTable reads the three forms of line that the extra files have:
//
//	nr_throttled 3                 cpu.stat; the number's name is ""
//	8:0 Read 4096                  v1's blkio files
//	8:0 rbytes=4096 cost.usage=1   io.stat and the pressure files
//
// In the last form it passes over values that are not counts, such as the
// averages of pressure. A device without traffic has no pairs, and some kernels
// then begin the next device on the same line.
func parseTable(text []byte) (table, error) {
	rows := table{}
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		switch {
		case len(words) == 0:
		case strings.Contains(line, "=") || isDevice(words[len(words)-1]):
			rows.addPairs(words)
		default:
			value, err := strconv.ParseUint(words[len(words)-1], 10, 64)
			if err != nil || len(words) < 2 {
				return nil, fmt.Errorf("want a name and a whole number, found %.60q", strings.TrimSpace(line))
			}
			rows.set(words[0], strings.Join(words[1:len(words)-1], " "), value)
		}
	}
	return rows, nil
}

func isDevice(word string) bool { return strings.Contains(word, ":") }

func (t table) addPairs(words []string) {
	var row string
	for _, word := range words {
		name, text, isPair := strings.Cut(word, "=")
		if !isPair {
			row = word
		} else if value, err := strconv.ParseUint(text, 10, 64); err == nil {
			t.set(row, name, value)
		}
	}
}

func (t table) set(row, name string, value uint64) {
	if t[row] == nil {
		t[row] = map[string]uint64{}
	}
	t[row][name] = value
}

func (t table) sum(name string) uint64 {
	var sum uint64
	for _, row := range t {
		sum += row[name]
	}
	return sum
}
