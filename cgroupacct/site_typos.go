package cgroupacct

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/jobstep/jobstep"
)

// limitKeys are those of cgroup.conf whose misspelling would lift a limit.
var limitKeys = strings.Fields(`ConstrainRAMSpace ConstrainSwapSpace ConstrainCores ConstrainDevices
	AllowedRAMSpace AllowedSwapSpace MaxRAMPercent MaxSwapPercent MinRAMSpace MemorySwappiness`)

// unknownKeys returns the settings that look meant for us and that neither we nor
// Slurm know: any in a cgroup.conf, and elsewhere those close to one of limitKeys.
// conf has been through [Config.with].
func unknownKeys(conf *jobstep.Conf) []jobstep.Setting {
	return slices.DeleteFunc(conf.Unread(), func(setting jobstep.Setting) bool {
		isSlurms := slices.ContainsFunc(ignoredKeys, func(key string) bool { return strings.EqualFold(key, setting.Key) })
		looksOurs := filepath.Base(setting.File) == "cgroup.conf" || likelyKey(setting.Key) != ""
		return isSlurms || isKeyOfOtherPackage(setting.Key) || !looksOurs
	})
}

// isKeyOfOtherPackage is for a site that keeps jobstep's other keys in cgroup.conf.
func isKeyOfOtherPackage(key string) bool {
	return slices.ContainsFunc([]string{"jobacctgather", "acctgather", "profile", "cgroupmountpoint"},
		func(prefix string) bool { return strings.HasPrefix(strings.ToLower(key), prefix) })
}

// likelyKey returns the one of limitKeys that typed is closest to, or "" if none is close.
func likelyKey(typed string) (likely string) {
	fewest := 3
	for _, key := range limitKeys {
		if edits := editDistance(strings.ToLower(typed), strings.ToLower(key)); edits < fewest {
			likely, fewest = key, edits
		}
	}
	return likely
}

// editDistance counts the bytes that must be added, removed or replaced to make b of a.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1) // the distance from the part of a so far to each start of b
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
