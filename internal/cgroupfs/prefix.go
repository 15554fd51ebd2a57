package cgroupfs

import (
	"cmp"
	"fmt"
	"os"
	"path"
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

const maxPrefixBytes = 1024

// SplitPrefix returns the names of the directories in a prefix. As in any path,
// "." and spare slashes mean nothing. An empty prefix is the default.
func SplitPrefix(prefix string) ([]string, error) {
	var names []string
	for name := range strings.SplitSeq(cmp.Or(prefix, DefaultPrefix), "/") {
		if name == ".." || strings.ContainsAny(name, "\n\x00") {
			return nil, fmt.Errorf("prefix %.80q: want a directory such as jobstep or /slurm; %.80q cannot be part of it", prefix, name)
		}
		if name != "" && name != "." {
			names = append(names, name)
		}
	}
	if len(names) == 0 || len(prefix) > maxPrefixBytes {
		return nil, fmt.Errorf("prefix %.80q: want a directory such as jobstep or /slurm, in at most 1,024 bytes", prefix)
	}
	return names, nil
}

// IsDefaultPrefix reports whether prefix is the default, however it is spelled.
// That one is made and removed as needed, by any manager or agent.
func IsDefaultPrefix(prefix string) bool { return prefix == "" || path.Clean(prefix) == DefaultPrefix }
