package attach_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
)

func TestWaitEndsWithWhatWaitingCannotMend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pending := fmt.Errorf("pending: %w", attach.ErrNotYet)
		answers := []error{attach.ErrUnreachable, pending, pending, attach.ErrDenied}
		var told []error
		cfg := attach.WaitConfig{AlsoFor: []error{attach.ErrUnreachable}, Notify: func(reason error) { told = append(told, reason) }}
		err := attach.Wait(t.Context(), cfg, func(context.Context) error {
			answer := answers[0]
			answers = answers[1:]
			return answer
		})
		assert.Equal(t, attach.ErrDenied, err)
		assert.Equal(t, []error{attach.ErrUnreachable, pending}, told)
	})
}

func TestWaitBacksOffAndSaysWhatItGaveUpOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		tries := 0
		err := attach.Wait(ctx, attach.WaitConfig{}, func(context.Context) error {
			tries++
			return attach.ErrNotYet
		})
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorIs(t, err, attach.ErrNotYet)
		assert.InDelta(t, 3600/3.75, tries, 100, "a pause is 2.5 to 5 s")
	})
}

// numberedSteps is a Lister whose every job has this many steps.
type numberedSteps int

func (n numberedSteps) Steps(_ context.Context, job string) (steps []attach.StepInfo, _ error) {
	for i := range n {
		steps = append(steps, attach.StepInfo{ID: jobstep.MustStepID(fmt.Sprint(job, ".", i))})
	}
	return steps, nil
}

func TestOnlyStep(t *testing.T) {
	step, err := attach.OnlyStep(t.Context(), numberedSteps(1), "7")
	require.NoError(t, err)
	assert.Equal(t, "7.0", step.String())

	_, err = attach.OnlyStep(t.Context(), numberedSteps(0), "7")
	assert.ErrorIs(t, err, attach.ErrNoStep)
	assert.ErrorIs(t, err, attach.ErrNotYet)

	_, err = attach.OnlyStep(t.Context(), numberedSteps(25), "7")
	assert.ErrorIs(t, err, attach.ErrSeveralSteps)
	assert.False(t, errors.Is(err, attach.ErrNotYet))
	assert.Regexp(t, `25 running steps; name one of 7.0, 7.1, .* 7.19, and 5 more$`, err.Error())

	_, err = attach.OnlyStep(t.Context(), numberedSteps(1), "")
	assert.ErrorContains(t, err, "no job id")
}
