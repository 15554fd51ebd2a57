package pmi

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// The limits of PMI-1. A rank is told those of a name, a key and a value.
const (
	maxName  = 256
	maxKey   = 64
	maxValue = 1024
	maxLine  = 2048
	maxKeys  = 1 << 19
)

// store has a job's keys and values. A node's part of a round is what its ranks have
// put since the last: for each key a line, with a space before the value.
type store struct {
	name   string
	values map[string]string
	size   int
	fresh  []byte // the next part
}

func newStore(layout Layout) store {
	// MPICH 5 names its files in /dev/shm after this. It hangs on one that an earlier step
	// of the same id has left, or that another user has made. No rank compares it with another node's.
	s := store{name: fmt.Sprintf("%s-%016x", layout.Name, rand.Uint64()), values: map[string]string{}}
	// MPICH does without a mapping, by exchanging host names, but not with half of one.
	if mapping := layout.mapping(); len(mapping) < maxValue {
		s.values["PMI_process_mapping"] = mapping
	}
	return s
}

// put takes a key without spaces, and neither it nor the value has a newline.
func (s *store) put(key, value string) error {
	if len(s.fresh)+len(key)+len(value)+2 > MaxExchanged {
		return ErrTooLarge
	}
	if err := s.set(key, value); err != nil {
		return err
	}
	s.fresh = fmt.Appendf(s.fresh, "%s %s\n", key, value)
	return nil
}

func (s *store) set(key, value string) error {
	earlier, isKnown := s.values[key]
	growth := len(value) - len(earlier)
	if !isKnown {
		growth += len(key)
	}
	switch {
	case key == "" || len(key) > maxKey:
		return fmt.Errorf("a key has 1 to %d bytes, not %d", maxKey, len(key))
	case len(value) > maxValue:
		return fmt.Errorf("a value of %d bytes is past the limit of %d", len(value), maxValue)
	case !isKnown && len(s.values) >= maxKeys:
		return fmt.Errorf("the ranks have put more than the limit of %d keys", maxKeys)
	case s.size+growth > MaxExchanged:
		return ErrTooLarge
	}
	// A copy keeps no more of a line or a part alive than is counted.
	s.values[strings.Clone(key)], s.size = strings.Clone(value), s.size+growth
	return nil
}

func (s *store) takePart() (part []byte) {
	part, s.fresh = s.fresh, nil
	return part
}

// merge goes in the nodes' order, so that all agree on a key that several have put.
func (s *store) merge(parts [][]byte) error {
	for node, part := range parts {
		for line := range strings.Lines(string(part)) {
			line, isWhole := strings.CutSuffix(line, "\n")
			key, value, hasValue := strings.Cut(line, " ")
			if !isWhole || !hasValue {
				return fmt.Errorf("the part of node %d is not keys and values; do all nodes use PMI-1?", node)
			}
			if err := s.set(key, value); err != nil {
				return err
			}
		}
	}
	return nil
}
