package kerneltext

import (
	"fmt"
	"strconv"
	"strings"
)

// MaxListMember is the highest number of a CPU or memory node.
const MaxListMember = 1<<16 - 1

// ParseList reads CPUs or memory nodes as the kernel lists them, such as "0-3,8": ascending.
func ParseList(list string) ([]int, error) {
	var set []int
	for part := range strings.FieldsFuncSeq(strings.TrimSpace(list), func(r rune) bool { return r == ',' }) {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 16)
		last, lastErr := strconv.ParseUint(to, 10, 16)
		goesBack := len(set) > 0 && int(first) <= set[len(set)-1]
		if firstErr != nil || lastErr != nil || last < first || goesBack {
			return nil, fmt.Errorf("%.40q is not an ascending list of numbers and ranges up to %d", list, MaxListMember)
		}
		for n := first; n <= last; n++ {
			set = append(set, int(n))
		}
	}
	return set, nil
}
