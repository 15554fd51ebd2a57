package jobstep_test

import (
	"context"
	"errors"
	"io/fs"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/jobstep/jobstep"
)

// unshiftedBaseline forgets to count from the first Advance.
type unshiftedBaseline struct{ *funcGatherer }

func (b unshiftedBaseline) NewBaseline([]byte) (jobstep.Baseline, error) { return b, nil }
func (unshiftedBaseline) Advance(usage *jobstep.Usage) bool              { usage.Set(nodeJoules, 7); return true }
func (unshiftedBaseline) State() ([]byte, error)                         { return []byte("7"), nil }

// lossyBaseline never claims to be exact, so every step would be incomplete.
type lossyBaseline struct{ unshiftedBaseline }

func (b lossyBaseline) NewBaseline([]byte) (jobstep.Baseline, error) { return b, nil }
func (lossyBaseline) Advance(*jobstep.Usage) bool                    { return false }

func TestCheckGathererWantsANewBaselineExact(t *testing.T) {
	err := jobstep.CheckGatherer(t.Context(), lossyBaseline{unshiftedBaseline{clockGatherer(nodeJoules)}}, jobstep.CheckConfig{})
	assert.ErrorContains(t, err, "a new Baseline is not exact")
}

func TestCheckGathererFindsEachBreach(t *testing.T) {
	node := func(gather func(*jobstep.Usage)) *funcGatherer {
		return gathererOf(func(_ context.Context, _ jobstep.Target, usage *jobstep.Usage) error {
			gather(usage)
			return nil
		}, nodeJoules)
	}
	sound := func(u *jobstep.Usage) { u.Set(nodeJoules, 7) }
	var cfg jobstep.CheckConfig
	cfg.Want.Set(nodeJoules, 7)
	assert.NoError(t, jobstep.CheckGatherer(t.Context(), node(sound), cfg))

	var pile, unread atomic.Uint64
	unread.Store(7)
	var kept atomic.Pointer[jobstep.Usage]
	keeper := node(sound)
	keeper.gather = func(_ context.Context, _ jobstep.Target, u *jobstep.Usage) error {
		if keeper.calls.Load() == 9 { // the first call that the check watches
			kept.Store(u)
		} else if keeper.calls.Load() == 11 {
			sound(kept.Load())
		}
		sound(u)
		return nil
	}
	for want, g := range map[string]jobstep.Gatherer{
		"Metrics lists nothing":       gathererOf(nil),
		"is listed twice":             gathererOf(nil, nodeJoules, nodeJoules),
		"has no unit":                 gathererOf(nil, jobstep.Metric{Name: "x"}),
		"does not suit a gatherer":    clockGatherer(taskCPU),
		"nothing for the node":        node(func(*jobstep.Usage) {}),
		"which Metrics does not list": node(func(u *jobstep.Usage) { sound(u); u.Set(taskCPU, 1) }),
		"got {energy_joules=14}":      node(func(u *jobstep.Usage) { u.Set(nodeJoules, pile.Add(7)) }),
		"energy_joules fell":          node(func(u *jobstep.Usage) { u.Set(nodeJoules, unread.Swap(0)) }),
		"do not reset":                node(func(u *jobstep.Usage) { u.Reset(); sound(u) }),
		"did not replace":             node(func(u *jobstep.Usage) { old, _ := u.Get(nodeJoules); u.Set(nodeJoules, old+7) }),
		"do not keep it":              keeper,
		"panic: oops":                 node(func(*jobstep.Usage) { panic("oops") }),
		"nothing has happened":        unshiftedBaseline{node(sound)},
		"Gather failed: no sensor":    gathererOf(func(context.Context, jobstep.Target, *jobstep.Usage) error { return errors.New("no sensor") }, nodeJoules),
	} {
		assert.ErrorContains(t, jobstep.CheckGatherer(t.Context(), g, cfg), want)
	}

	synctest.Test(t, func(t *testing.T) {
		mended := make(chan struct{})
		defer close(mended)
		assert.ErrorContains(t, jobstep.CheckGatherer(t.Context(), node(func(*jobstep.Usage) { <-mended }), cfg), "it hangs")
	})
}

func TestCheckGathererOfTasks(t *testing.T) {
	cfg := jobstep.CheckConfig{Target: jobstep.Target{Step: firstStep}}
	careless := clockGatherer(taskCPU)
	err := jobstep.CheckGatherer(t.Context(), careless, cfg)
	assert.ErrorContains(t, err, "matches fs.ErrNotExist")
	assert.ErrorContains(t, err, "unmeasured is not zero")

	assert.NoError(t, jobstep.CheckGatherer(t.Context(), gathererOf(func(ctx context.Context, target jobstep.Target, usage *jobstep.Usage) error {
		if target.Step != firstStep {
			return fs.ErrNotExist
		}
		return careless.Gather(ctx, target, usage)
	}, taskCPU), cfg))
}
