package hostlist

import "strings"

// Compress writes names as Slurm prints them: neighbours that differ only in
// a final number share one bracket, and nothing is sorted or dropped.
func Compress(names []string) string {
	var b strings.Builder
	for len(names) > 0 {
		g, n := leadingGroup(names)
		if n <= 1 {
			b.WriteString(names[0])
		} else {
			g.writeTo(&b)
		}
		names = names[max(n, 1):]
		if len(names) > 0 {
			b.WriteByte(',')
		}
	}
	return b.String()
}

// leadingGroup gathers the first n names, which are one prefix and a number.
func leadingGroup(names []string) (g group, n int) {
	for _, name := range names {
		prefix := strings.TrimRight(name, "0123456789")
		digits := name[len(prefix):]
		number, ok := parseNumber(digits)
		otherPrefix := n > 0 && prefix != g.text
		if !ok || otherPrefix {
			break
		}
		g.text = prefix
		n++
		i := len(g.spans) - 1
		if i >= 0 && g.spans[i].format(g.spans[i].last+1) == digits {
			g.spans[i].last++
		} else {
			g.spans = append(g.spans, span{first: number, last: number, width: len(digits)})
		}
	}
	return g, n
}

func (g group) writeTo(b *strings.Builder) {
	b.WriteString(g.text)
	separator := "["
	for _, s := range g.spans {
		b.WriteString(separator + s.format(s.first))
		if s.last > s.first {
			b.WriteString("-" + s.format(s.last))
		}
		separator = ","
	}
	b.WriteByte(']')
}
