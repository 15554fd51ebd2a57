// Package seeded makes property tests repeatable.
package seeded

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

// The command line is parsed later, so -rapid.seed still wins.
var errSeed = flag.Set("rapid.seed", "1")

// Check is [rapid.Check] with the same seed in every run.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	if errSeed != nil {
		t.Fatal(errSeed)
	}
	rapid.Check(t, property)
}
