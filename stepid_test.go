package jobstep_test

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/testkit/seeded"
)

func TestParseStepID(t *testing.T) {
	longest := strings.Repeat("x", 128)
	for text, want := range map[string][2]string{
		"42.0":                  {"42", "0"},
		"42.batch":              {"42", jobstep.BatchStep},
		"42.extern":             {"42", jobstep.ExternStep},
		"42.interactive":        {"42", jobstep.InteractiveStep},
		"42_7.0":                {"42_7", "0"},
		"42+1.0+2":              {"42+1", "0+2"},
		"17.pbs01.0":            {"17.pbs01", "0"},
		"f2Hx-9.007":            {"f2Hx-9", "007"},
		longest + "." + longest: {longest, longest},
	} {
		id, err := jobstep.ParseStepID(text)
		require.NoError(t, err)
		assert.Equal(t, want, [2]string{id.Job(), id.Step()})
		assert.Equal(t, text, id.String())
		assert.False(t, id.IsZero())
	}
}

func TestParseStepIDRefuses(t *testing.T) {
	tooLong := strings.Repeat("x", 129)
	for text, want := range map[string]string{
		"":             "want JOB.STEP",
		"42":           "want JOB.STEP",
		".0":           `job id "": is empty`,
		"42.":          `step id "": is empty`,
		"...0":         "must start with",
		"-rf.0":        "must start with",
		"４２.0":         "must start with",
		"a/../b.0":     "contains '/'",
		"42.0\n":       `contains '\n'`,
		"42.a b":       "contains ' '",
		"4,2.0":        "contains ','",
		"4\x002.0":     `contains '\x00'`,
		"4\xff.0":      "contains",
		tooLong + ".0": "longer than 128",
		"1." + tooLong: "longer than 128",
	} {
		id, err := jobstep.ParseStepID(text)
		assert.ErrorContains(t, err, want, "%q", text)
		assert.True(t, id.IsZero())
	}
	_, err := jobstep.NewStepID("1", "2.3")
	assert.ErrorContains(t, err, "contains '.'", "it would read back as job 1.2")
	assert.Panics(t, func() { jobstep.MustStepID("42") })
}

func TestStepIDInJSON(t *testing.T) {
	want := map[jobstep.StepID]jobstep.StepID{jobstep.MustStepID("1.batch"): {}}
	data, err := json.Marshal(want)
	require.NoError(t, err)
	assert.JSONEq(t, `{"1.batch":""}`, string(data))
	var got map[jobstep.StepID]jobstep.StepID
	require.NoError(t, json.Unmarshal(data, &got))
	assert.Equal(t, want, got)

	id := jobstep.MustStepID("1.0")
	require.Error(t, json.Unmarshal([]byte(`"../x.0"`), &id))
	assert.Equal(t, "1.0", id.String())
}

func TestStepIDRoundTrips(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		job := rapid.StringMatching(`[A-Za-z0-9][A-Za-z0-9_+.-]{0,127}`).Draw(t, "job")
		step := rapid.StringMatching(`[A-Za-z0-9][A-Za-z0-9_+-]{0,127}`).Draw(t, "step")
		id, err := jobstep.NewStepID(job, step)
		require.NoError(t, err)
		require.Equal(t, id, jobstep.MustStepID(id.String()))
	})
}

func FuzzParseStepID(f *testing.F) {
	for _, seed := range []string{"42.0", "17.pbs01.batch", "../.0", "1+2.3_4"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		id, err := jobstep.ParseStepID(text)
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		require.Equal(t, text, id.String())
		for _, part := range []string{id.Job(), id.Step()} {
			require.Equal(t, "/cgroup", filepath.Dir(filepath.Join("/cgroup", part)))
			require.False(t, strings.ContainsAny(part, " \t\r\n\x00,=\"'\\"))
		}
	})
}
