package main

import (
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func mustParse(t *testing.T, args ...string) *options {
	t.Helper()
	o, err := parseOptions(args)
	require.NoError(t, err)
	return o
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{"90": 90 * time.Minute, "90s": 90 * time.Second, "1:30:00": 90 * time.Minute, "2-00:00": 48 * time.Hour, "Unlimited": 0, "0": 0} {
		assert.Equal(t, want, mustParse(t, "-time", text, "true").spec.Time, text)
	}
	o := mustParse(t, "-n", "010", "-first-task", "08", "-grace", "30", "-interval", "0", "-mem", "33554432", "-swap", "0", "-alloc-mem", "4000M", "true")
	assert.Equal(t, []int{10, 8}, []int{o.spec.Tasks, o.spec.FirstTask})
	assert.Equal(t, 30*time.Second, o.spec.Grace)
	assert.Equal(t, "task=0s,filesystem=0s,taskio=0s", o.conf.Get("JobAcctGatherFrequency"))
	assert.Equal(t, cgroupacct.Limits{Memory: 32 * mib, Allocation: cgroupacct.Allocation{Memory: 4000 * mib}}, o.spec.Limits)
}

func FuzzFlagValues(f *testing.F) {
	f.Add("4000")
	f.Add("1-2:3")
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := parseSize(text); err == nil && size > 0 && isBareNumber(text) {
			require.GreaterOrEqual(t, size, jobstep.Size(leastBareSize))
		}
		wallTime, _ := parseWallTime(text)
		cores, _ := parseCores(text)
		count, _ := parseCount(text)
		require.True(t, wallTime >= 0 && cores >= 0 && count >= 0)
	})
}
