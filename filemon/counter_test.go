package filemon_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
)

// growsUntil is a counter that gains 10 a second up to a time from the beginning.
func (w *world) growsUntil(seconds time.Duration) filemon.Counter {
	return filemon.Counter{Name: "work", Read: func(context.Context) (uint64, error) {
		return uint64(min(time.Since(w.began), seconds*time.Second) / (100 * time.Millisecond)), nil
	}}
}

func (w *world) counterRequest(counters ...filemon.Counter) filemon.Request {
	return filemon.Request{Requester: "job", Counters: counters, Interval: time.Second, Misses: 2, Repeat: true, Handler: w.record}
}

func TestCounterSensor(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		m, err := openMonitor(t, filemon.CounterPlugin(filemon.Config{}))
		require.NoError(t, err)
		require.ErrorContains(t, m.Start(w.request(filemon.Request{})), "the counter sensor needs Counters")
		require.ErrorContains(t, m.Start(w.counterRequest(filemon.Counter{Name: "x"})), "Counters[0] needs")
		tooMany := slices.Repeat([]filemon.Counter{w.growsUntil(1)}, 65)
		require.ErrorContains(t, m.Start(w.counterRequest(tooMany...)), "the limit is 64")

		require.NoError(t, m.Start(w.counterRequest(w.growsUntil(3), w.growsUntil(10))))
		w.until(60)
		w.expect("12s stalled")
		require.Equal(t, `counters "work, work" of "job": stalled: no sign of life in 2 checks over 2s`, w.all()[0].String())
	})
}

func TestCounterGrowth(t *testing.T) {
	for want, values := range map[string][]uint64{
		"2s stalled": {100, 109, 118},
		"3s stalled": {100, 110, 111, 112},
		"4s stalled": {100, 100, 99, 99, 99},
	} {
		inWorld(t, func(t *testing.T, w *world) {
			read := func(context.Context) (uint64, error) { return values[time.Since(w.began)/time.Second], nil }
			_, err := w.WaitForStall(t.Context(), w.counterRequest(filemon.Counter{Name: "n", Read: read, MinGrowth: 10}))
			require.NoError(t, err)
			w.expect(want)
		})
	}
}

func TestAnySignIsLife(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		// The file does not exist while the job computes.
		w.watch(filemon.Request{Misses: 2, Counters: []filemon.Counter{w.growsUntil(10)}})
		for i := 10; i < 20; i++ {
			w.until(float64(i) + 0.5)
			w.fs.Append(logFile, 1)
		}
		w.until(60)
		w.expect("22s stalled")
	})
	inWorld(t, func(t *testing.T, w *world) {
		m := bothSensors(t, w)
		req := w.request(filemon.Request{Heartbeat: true, Misses: 2, Counters: []filemon.Counter{w.growsUntil(10)}})
		require.NoError(t, m.Start(req))
		w.until(11.5)
		m.Beat("job")
		w.until(60)
		w.expect("14s stalled")
	})
}

func TestCounterThatFailsIsNoStall(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		broken := errors.New("driver is reloading")
		require.NoError(t, w.Start(w.counterRequest(filemon.Counter{Name: "gpu", Read: func(context.Context) (uint64, error) {
			if time.Since(w.began) < 20*time.Second {
				return 0, broken
			}
			return 7, nil
		}})))
		w.until(60)
		w.expect("6s storage not answering", "20s recovered", "22s stalled") // the check at 0 s is only a baseline
		require.ErrorIs(t, w.all()[0].Err, broken)
		require.Equal(t, `counters "gpu" of "job": counter not answering: "read counter gpu: driver is reloading"`, w.all()[0].String())
	})
}

func TestStorageIsNamedWhenItFailsBesideACounter(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Hang("/")
		defer w.fs.Answer("/")
		w.watch(filemon.Request{Counters: []filemon.Counter{w.growsUntil(1)}})
		w.until(60)
		w.expect("5s storage not answering")
		require.Contains(t, w.all()[0].String(), `storage not answering at mount "/"`)
	})
}

func TestCounterThatBlocksHoldsUpNothing(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		reads, release := make(chan context.Context, 100), make(chan struct{})
		defer close(release)
		require.NoError(t, w.Start(w.counterRequest(filemon.Counter{Name: "gpu", Read: func(ctx context.Context) (uint64, error) {
			reads <- ctx
			<-release
			return 0, nil
		}})))
		w.watch(filemon.Request{ID: "other", Misses: 9})
		w.until(60)
		w.expect("5s storage not answering", "9s missing")
		require.Contains(t, w.all()[0].String(), "counter not answering")
		require.Len(t, reads, 1)
		require.ErrorIs(t, (<-reads).Err(), context.DeadlineExceeded)
		require.NoError(t, w.Close())
	})
}

func TestStopEndsAReadOfACounter(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		ended := make(chan error, 1)
		require.NoError(t, w.Start(w.counterRequest(filemon.Counter{Name: "gpu", Read: func(ctx context.Context) (uint64, error) {
			<-ctx.Done()
			ended <- ctx.Err()
			return 0, ctx.Err()
		}})))
		w.until(1)
		require.Equal(t, 1, w.StopAll("job"))
		require.ErrorIs(t, <-ended, context.Canceled)
		w.until(60)
		w.expect()
	})
}
