package supervisor_test

import (
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMergeBlamesTheNodeThatFailedFirst(t *testing.T) {
	t.Parallel()
	// Each node ends a second after the one before.
	nodes := []supervisor.Record{nodeRecord(0, 2), nodeRecord(1, 2), nodeRecord(2, 2)}
	nodes[0].State, nodes[0].Cause = jobstep.StepCancelled, "less grave"
	nodes[1].State, nodes[1].Cause = jobstep.StepFailed, "sooner"
	nodes[2].State, nodes[2].Cause = jobstep.StepFailed, "later"
	check := func(cause string, culprit *int) {
		t.Helper()
		for _, order := range [][]supervisor.Record{nodes, {nodes[2], nodes[1], nodes[0]}} {
			merged, err := supervisor.Merge(order...)
			require.NoError(t, err)
			assert.Equal(t, cause, merged.Cause)
			assert.Equal(t, culprit, merged.Culprit)
		}
	}
	check("n1: sooner", nil)

	culprit := 5
	nodes[2].Cause, nodes[2].Culprit, nodes[2].Tasks[1].End = "before its grace", &culprit, nodes[2].End.Add(-30*time.Second)
	check("n2: before its grace", &culprit)

	nodes[1].End = time.Time{}
	check("n2: before its grace", &culprit)
}
