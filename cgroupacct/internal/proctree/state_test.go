package proctree

import (
	"encoding/json"
	"os"
	"testing"
	"time"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func restored(t *testing.T, state *State) Group {
	table, err := Open()
	require.NoError(t, err)
	group := table.NewGroup(true, 0)
	require.True(t, group.Restore(state))
	return group
}

// The state is of an earlier boot, so its pids are not taken for today's processes.
func TestGoldenStateOpensWhole(t *testing.T) {
	golden, err := os.ReadFile("testdata/golden/state-v1.json")
	require.NoError(t, err)
	var state State
	require.NoError(t, json.Unmarshal(golden, &state))
	again, err := json.Marshal(state)
	require.NoError(t, err)
	assert.JSONEq(t, string(golden), string(again))

	first, err := restored(t, new(State)).step.table.stat(1)
	require.NoError(t, err)
	state.Tasks[0].Processes[0].Birth = first.Birth
	group := restored(t, &state)
	pids, err := group.Pids(jobstep.WholeStep)
	require.NoError(t, err)
	assert.Empty(t, pids)
	totals, err := group.step.Measure(3)
	require.NoError(t, err)
	// What had retired, the first process, and its children: one gone, and one that it never reaped.
	assert.Equal(t, proc.Counters{User: (1 + 10 + 200 + 3000) * time.Second, System: time.Second, MajorFaults: 7}, totals.Counters)
}
