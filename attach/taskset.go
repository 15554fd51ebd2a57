package attach

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// A TaskSet selects tasks by id. The zero value selects all of them.
// A *TaskSet can be given to flag.TextVar.
type TaskSet struct {
	narrowed bool
	spans    []span // sorted, and apart from each other
}

type span struct{ first, last int }

// TaskIDs returns the set of exactly these ids, which may be none.
func TaskIDs(ids ...int) TaskSet {
	spans := make([]span, len(ids))
	for i, id := range ids {
		spans[i] = span{id, id}
	}
	return mergeSpans(spans)
}

// ParseTaskSet reads ids and ranges such as "0,4-7", with or without square
// brackets, or the words "all" and "none".
func ParseTaskSet(text string) (TaskSet, error) {
	list := strings.TrimSpace(text)
	switch strings.ToLower(list) {
	case "all":
		return TaskSet{}, nil
	case "none":
		return TaskIDs(), nil
	}
	if strings.HasPrefix(list, "[") && strings.HasSuffix(list, "]") {
		list = list[1 : len(list)-1]
	}
	var spans []span
	for item := range strings.SplitSeq(strings.TrimRightFunc(list, isSeparator), ",") {
		low, high, isRange := strings.Cut(item, "-")
		if !isRange {
			high = low
		}
		first, errFirst := strconv.ParseUint(strings.TrimSpace(low), 10, 31)
		last, errLast := strconv.ParseUint(strings.TrimSpace(high), 10, 31)
		if errFirst != nil || errLast != nil || first > last {
			return TaskSet{}, fmt.Errorf("attach: %.40q is not a task id or a rising range; want a list such as 0,4-7", item)
		}
		spans = append(spans, span{int(first), int(last)})
	}
	return mergeSpans(spans), nil
}

func isSeparator(r rune) bool { return r == ',' || unicode.IsSpace(r) }

func mergeSpans(spans []span) TaskSet {
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.first, b.first) })
	set := TaskSet{narrowed: true}
	for _, next := range spans {
		n := len(set.spans)
		joinsLast := n > 0 && next.first-1 <= set.spans[n-1].last
		if joinsLast {
			set.spans[n-1].last = max(set.spans[n-1].last, next.last)
		} else {
			set.spans = append(set.spans, next)
		}
	}
	return set
}

// Contains reports whether the set selects the tasks with this id.
func (s TaskSet) Contains(id int) bool {
	if !s.narrowed {
		return true
	}
	i, _ := slices.BinarySearchFunc(s.spans, id, func(sp span, id int) int { return cmp.Compare(sp.last, id) })
	return i < len(s.spans) && s.spans[i].first <= id
}

// String returns the shortest text that [ParseTaskSet] reads as this set.
func (s TaskSet) String() string {
	switch {
	case !s.narrowed:
		return "all"
	case len(s.spans) == 0:
		return "none"
	}
	items := make([]string, len(s.spans))
	for i, sp := range s.spans {
		items[i] = strconv.Itoa(sp.first)
		if sp.last > sp.first {
			items[i] += "-" + strconv.Itoa(sp.last)
		}
	}
	return strings.Join(items, ",")
}

// MarshalText returns the same text as String.
func (s TaskSet) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText is [ParseTaskSet].
func (s *TaskSet) UnmarshalText(text []byte) error {
	parsed, err := ParseTaskSet(string(text))
	if err == nil {
		*s = parsed
	}
	return err
}
