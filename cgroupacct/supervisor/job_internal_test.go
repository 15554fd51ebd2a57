package supervisor

import (
	"errors"
	"os"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/life"
	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzEndedSteps(f *testing.F) {
	golden, err := os.ReadFile("testdata/golden/job-state-v2/steps.jsonl")
	require.NoError(f, err)
	f.Add(golden)
	f.Fuzz(func(t *testing.T, lines []byte) {
		steps := lastOfEach(parseEndedSteps(lines))
		record := Record{State: jobstep.StepCompleted}
		record.addSteps(life.Saved{}, jobstep.Usage{}, steps)
		require.Len(t, record.Job.Steps, len(steps))
		for _, step := range steps {
			require.GreaterOrEqual(t, gravity(record.State), gravity(step.State))
		}
	})
}

func TestAutomountsMustPropagate(t *testing.T) {
	assert.NoError(t, checkAutomounts([]*mountinfo.Info{{Optional: "shared:3"}, {Optional: "master:4"}}))
	err := checkAutomounts([]*mountinfo.Info{{Mountpoint: "/home"}})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "/home")
}
