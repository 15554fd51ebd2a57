package syncx

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMutexWaiterGivesUpOnlyIfItIsHeld(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	var m Mutex
	require.NoError(t, m.Lock(ended))
	assert.False(t, m.TryLock())
	assert.ErrorIs(t, m.Lock(ended), context.Canceled)
	m.Unlock()
	assert.Panics(t, m.Unlock)
}

func TestMutexPassesToAWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Mutex
		require.True(t, m.TryLock())
		time.AfterFunc(time.Hour, m.Unlock)
		began := time.Now()
		require.NoError(t, m.Lock(t.Context()))
		assert.Equal(t, time.Hour, time.Since(began))
	})
}

func TestBackoffDoublesUpToItsMax(t *testing.T) {
	b := Backoff{First: time.Second, Max: 5 * time.Second}
	for _, seconds := range []time.Duration{1, 2, 4, 5, 5} {
		pause := b.Next()
		assert.LessOrEqual(t, pause, seconds*time.Second)
		assert.GreaterOrEqual(t, pause, seconds*time.Second/2)
	}
}

func TestSleepEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		began := time.Now()
		require.NoError(t, Sleep(ctx, time.Second))
		require.ErrorIs(t, Sleep(ctx, time.Hour), context.DeadlineExceeded)
		assert.Equal(t, time.Minute, time.Since(began))
	})
}

func TestWakeupsMerge(t *testing.T) {
	w := NewWakeup()
	w.Send()
	w.Send()
	assert.Len(t, w, 1)
}
