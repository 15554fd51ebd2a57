package main

import (
	"strings"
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

func TestWarningTakesEverySignal(t *testing.T) {
	assert.EqualValues(t, 64, mustParse(t, "-time", "1h", "-warn", "64@5m", "true").spec.Warning)
	_, err := parseOptions([]string{"-time", "1h", "-warn", "65@5m", "true"})
	assert.ErrorContains(t, err, "such as USR1@5m")
}

func TestALoneCPUIsNotTakenForACountInSilence(t *testing.T) {
	assert.Equal(t, []int{4}, mustParse(t, "-cpus", "4", "true").spec.Limits.CPUs)
	for _, name := range []string{"-cpus", "-alloc-cpus"} {
		for list, warns := range map[string]bool{"4": true, "4-4": false, "0": false} {
			p := steprun(t, name, list)
			p.exits(exitUsage) // for want of a command
			assert.Equal(t, warns, strings.Contains(p.stderr.String(), name+" "+list+" is only the CPU of that number"), "%s %s", name, list)
		}
	}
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
