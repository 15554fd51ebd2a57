package hostfs

import (
	"path"
	"strings"
)

// MaxPath is the length of the longest path that the kernel takes.
const MaxPath = 4095

// Tidy drops the empty and "." components of an absolute path. It keeps "..",
// whose meaning depends on the links before it.
func Tidy(name string) string {
	if !strings.Contains(name, "//") && !strings.Contains(name, "/.") && !strings.HasSuffix(name, "/") {
		return name
	}
	var tidy strings.Builder
	for part := range strings.SplitSeq(name, "/") {
		if part != "" && part != "." {
			tidy.WriteByte('/')
			tidy.WriteString(part)
		}
	}
	switch tidy.Len() {
	case 0:
		return "/"
	case len(name):
		return name
	}
	return tidy.String()
}

// cutDotDot splits a tidy path before its first "..".
func cutDotDot(name string) (before, rest string) {
	i := strings.Index(name, "/../")
	if i < 0 && strings.HasSuffix(name, "/..") {
		i = len(name) - len("/..")
	}
	if i < 0 {
		return name, ""
	}
	return name[:i], name[i:]
}

// join appends rest to dir, which holds no link, so that each ".." at the
// start of rest can be applied to its text.
func join(dir, rest string) string {
	rest = Tidy("/" + rest)
	for rest == "/.." || strings.HasPrefix(rest, "/../") {
		dir, rest = path.Dir("/"+dir), rest[len("/.."):]
	}
	return Tidy("/" + dir + rest)
}
