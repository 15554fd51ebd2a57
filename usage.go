package jobstep

import (
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Usage holds a value for each metric that was measured, and none for a metric
// that was not. The zero Usage is empty and ready to use.
//
// Like a slice, a copy shares storage with its original, so that refilling one
// allocates nothing. Use [Usage.Clone] to keep a reading.
type Usage struct{ entries []usageEntry }

type usageEntry struct {
	metric Metric
	value  uint64
}

func (u Usage) index(name string) int {
	for i := range u.entries {
		if u.entries[i].metric.Name == name {
			return i
		}
	}
	return -1
}

// Get returns the value of the metric with m's name. ok is false where it was
// not measured.
func (u Usage) Get(m Metric) (value uint64, ok bool) {
	if i := u.index(m.Name); i >= 0 {
		return u.entries[i].value, true
	}
	return 0, false
}

// Set records a value for m, replacing any earlier one.
func (u *Usage) Set(m Metric, value uint64) {
	i := u.index(m.Name)
	if i < 0 {
		i = len(u.entries)
		u.entries = slices.Grow(u.entries, 1)[:i+1]
	}
	entry := &u.entries[i]
	entry.metric, entry.value = m, value
}

// Merge sets every value that other holds. Where other knows a metric only by
// name, as after UnmarshalJSON, u keeps its own description of it.
func (u *Usage) Merge(other Usage) {
	for _, e := range other.entries {
		if e.metric.Unit == "" {
			if i := u.index(e.metric.Name); i >= 0 {
				e.metric = u.entries[i].metric
			}
		}
		u.Set(e.metric, e.value)
	}
}

// Reset empties u and keeps its storage.
func (u *Usage) Reset() { u.entries = u.entries[:0] }

// Clone returns a copy that shares nothing with u.
func (u Usage) Clone() Usage { return Usage{slices.Clone(u.entries)} }

// Len returns the number of metrics that were measured.
func (u Usage) Len() int { return len(u.entries) }

// All yields the measured metrics in the order in which they were first set.
// JSON holds only names, so after UnmarshalJSON a Metric has only its Name.
func (u Usage) All() iter.Seq2[Metric, uint64] {
	return func(yield func(Metric, uint64) bool) {
		for _, e := range u.entries {
			if !yield(e.metric, e.value) {
				return
			}
		}
	}
}

// String returns "name=value" pairs, for logs.
func (u Usage) String() string {
	pairs := make([]string, len(u.entries))
	for i, e := range u.entries {
		pairs[i] = e.metric.Name + "=" + strconv.FormatUint(e.value, 10)
	}
	return strings.Join(pairs, " ")
}

// MarshalJSON writes an object of exact integers, sorted by metric name.
func (u Usage) MarshalJSON() ([]byte, error) {
	values := make(map[string]uint64, len(u.entries))
	for _, e := range u.entries {
		values[e.metric.Name] = e.value
	}
	return json.Marshal(values)
}

// UnmarshalJSON replaces u with what MarshalJSON wrote. A null value is
// unmeasured, and null in place of the object leaves u as it is.
func (u *Usage) UnmarshalJSON(data []byte) error {
	var values map[string]*uint64
	if err := json.Unmarshal(data, &values); err != nil {
		return fmt.Errorf("jobstep: usage must be an object of unsigned integers: %w", err)
	}
	if values == nil {
		return nil
	}
	u.entries = nil
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if value := values[name]; value != nil {
			u.entries = append(u.entries, usageEntry{Metric{Name: name}, *value})
		}
	}
	return nil
}
