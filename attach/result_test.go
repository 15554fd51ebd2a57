package attach_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach"
)

func TestStatusIsZeroOnlyForKnownSuccess(t *testing.T) {
	succeeded := attach.TaskResult{Status: attach.Status{Known: true}}
	failed := attach.TaskResult{Status: attach.Status{Known: true, Code: 3}}
	for name, c := range map[string]struct {
		result           attach.Result
		status, exitCode int
	}{
		"all succeeded":            {attach.Result{Tasks: []attach.TaskResult{succeeded}, Missed: 1}, 0, 0},
		"nothing is known":         {attach.Result{}, attach.Unknown, 1},
		"one is unknown":           {attach.Result{Tasks: []attach.TaskResult{succeeded, {}}}, attach.Unknown, 1},
		"one failed":               {attach.Result{Tasks: []attach.TaskResult{failed, {}}}, 3, 3},
		"a node was never reached": {attach.Result{Tasks: []attach.TaskResult{succeeded}, Lost: []attach.LostNode{{Node: 1}}}, attach.Unknown, 1},
		"a node was lost too late": {attach.Result{Tasks: []attach.TaskResult{succeeded}, Lost: []attach.LostNode{{Node: 0}}}, 0, 0},
	} {
		require.Equal(t, c.status, c.result.Status(), name)
		require.Equal(t, c.exitCode, c.result.ExitCode(), name)
	}
}
