package slurm

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/pack"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

func TestJobNames(t *testing.T) {
	for text, want := range map[string]jobName{
		"036":            {form: rawID, id: 36},
		"36_0":           {form: arrayElement, id: 36, suffix: 0},
		"38+1":           {form: hetComponent, id: 38, suffix: 1},
		"s0000000000010": {form: sluid, unique: 32},
		"SOOOOOOOOOOOiL": {form: sluid, unique: 33},
		"sFZZZZZZZZZZZz": {form: sluid, unique: 1<<64 - 1},
	} {
		name, err := parseJobName(text)
		require.NoError(t, err)
		assert.Equal(t, want, name)
	}
	for _, text := range []string{
		"", "0", "36_", "36.1", "36_1_2", "36_[1-2]",
		"4294967332",     // 36, if it were cut to 32 bits
		"36_4294967294",  // "no index", which stands for the whole array
		"36+4294967270",  // 10, if the sum wrapped round
		"s0000000000000", // "any job"
		"sG000000000001", // 65 bits
		"s000000000000U", "s000000000001",
	} {
		_, err := parseJobName(text)
		assert.ErrorContains(t, err, "not a Slurm job id", text)
	}
}

func TestStepNumbers(t *testing.T) {
	for text, want := range map[string]uint32{"36.0": 0, "36.010": 10, "36.interactive": slurmwire.InteractiveStep} {
		number, err := parseStepNumber(jobstep.MustStepID(text))
		require.NoError(t, err)
		assert.Equal(t, want, number)
	}
	for text, want := range map[string]string{
		"38.0+1":        "attached together, as 38.0",
		"36.batch":      "batch and extern steps",
		"36.extern":     "batch and extern steps",
		"36.4294967291": "not a Slurm step id", // the number of the batch step
		"36.4294967296": "not a Slurm step id",
		"36.0x":         "not a Slurm step id",
	} {
		_, err := parseStepNumber(jobstep.MustStepID(text))
		assert.ErrorContains(t, err, want, text)
	}
}

func TestAnotherJobIsNeverTakenForTheOneNamed(t *testing.T) {
	const running = uint32(slurmwire.StateRunning)
	one := func() pack.Buffer { return pack.Buffer(nil).U32(1) }
	waiting := one().U32(7).U32(7).U32(slurmwire.Unset).U32(8).String("0x30").U32(0) // elements 4 and 5
	for _, test := range []struct {
		id      string
		answer  pack.Buffer
		is      error
		mayCome bool
	}{
		{"7_4.1", waiting, attach.ErrNotRunning, true},
		{"7_3.1", waiting, attach.ErrNoStep, false},
		{"7_4.1", one().U32(7).U32(7).U32(9).U32(slurmwire.Unset).U32(running), attach.ErrNoStep, false},
		{"7_0.1", one().U32(7).U32(0).U32(0).U32(running), attach.ErrNoStep, false},
		{"6+1.1", one().U32(7).U32(0).U32(0).U32(running), attach.ErrNoStep, false},
		{"6+1.1", one().U32(7).U32(0).U32(5).U32(running), attach.ErrNoStep, false},
	} {
		c := newCluster(t, []uint32{0})
		c.controller.speak(0, slurmwire.Message{Version: 45, Type: slurmwire.TypeJobStateReply, Body: test.answer}.Marshal())
		_, err := c.backend(Config{}).Layout(t.Context(), jobstep.MustStepID(test.id))
		assert.ErrorIs(t, err, test.is, test.id)
		assert.Equal(t, test.mayCome, errors.Is(err, attach.ErrNotYet), test.id)
		assert.Equal(t, "2057@45", c.controller.seen())
	}
}

func FuzzJobName(f *testing.F) {
	for _, seed := range []string{"1", "1_2", "1+2", "s8FVNS0DR1M800"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, err := parseJobName(text)
		if err != nil {
			return
		}
		require.NotEqual(t, name.id == 0, name.unique == 0, "it names a job in exactly one way")
		require.LessOrEqual(t, max(name.id, name.suffix), uint32(slurmwire.MaxID))
	})
}
