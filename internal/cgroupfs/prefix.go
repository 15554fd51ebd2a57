package cgroupfs

import (
	"cmp"
	"fmt"
	"os"
	"strings"
)

// ExpandPrefix replaces each %n in a value of CgroupPrefix by the short host name.
func ExpandPrefix(value string) (string, error) {
	host, err := os.Hostname()
	if err != nil {
		return "", err
	}
	host, _, _ = strings.Cut(host, ".")
	return strings.ReplaceAll(value, "%n", host), nil
}

// SplitPrefix returns the names of the directories in a prefix.
func SplitPrefix(prefix string) ([]string, error) {
	names := strings.FieldsFunc(cmp.Or(prefix, DefaultPrefix), func(r rune) bool { return r == '/' })
	if len(names) == 0 || len(prefix) > 1024 {
		return nil, fmt.Errorf("prefix %.80q: want a directory such as jobstep or /slurm, in at most 1,024 bytes", prefix)
	}
	for _, name := range names {
		if name == "." || name == ".." || name == ManagerLeaf || strings.ContainsAny(name, "\n\x00") {
			return nil, fmt.Errorf("prefix %.80q: %q cannot be part of it", prefix, name)
		}
	}
	return names, nil
}
