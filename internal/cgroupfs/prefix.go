package cgroupfs

import (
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
