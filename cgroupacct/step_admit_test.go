package cgroupacct_test

import (
	"context"
	"os/exec"
	"time"

	"github.com/jobstep/jobstep/cgroupacct"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// On v1 the job's new limit is in a hierarchy that the step was not made in.
func jobLimitReachesAnIdleStep(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
	w.openJob(w.open(), cgroupacct.Limits{Pids: 20, DenyDevices: []string{gpu0}})
	p := w.probe(step, 0)
	p.isRefused(demand{Pids: 22}, demand{Device: gpu0})
	p.isGranted(demand{Pids: 2}, demand{Device: gpu1})
}

func startHeedsAnotherProgramsFreeze(w *world) {
	step := create(w.T, w.open(), stepID, cgroupacct.StepConfig{})
	path, frozen := w.freezer()
	thawed := w.read(path)
	ctx, cancel := context.WithTimeout(w.Context(), time.Minute)
	defer cancel()

	require.NoError(w, w.sys.WriteFile(path, frozen))
	assert.ErrorIs(w, step.Start(ctx, 0, exec.Command("cat")), cgroupacct.ErrSuspended)

	require.NoError(w, step.Suspend(ctx))
	require.NoError(w, w.sys.WriteFile(path, thawed))
	start(w.T, step, 1, exec.Command("cat"))
}
