package keeper

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/jobstep/jobstep/internal/stdio"
	"github.com/stretchr/testify/assert"
)

func TestTaskWaitsForASilentManagerOnlyUntilItsLeaseIsOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := &Keeper{news: make(chan struct{}, 1), followers: map[*follower]bool{}}
		k.changed = sync.NewCond(&k.mu)
		printer := &task{plan: new(wire.TaskPlan), recent: [2]*stdio.Ring{stdio.NewRing(10)}}
		k.started = []*task{printer}
		c := &connection{keeper: k}
		k.follow(c, &wire.Request{Output: true, Time: time.Minute})
		time.AfterFunc(30*time.Second, func() { c.handle(&wire.Request{Op: wire.OpPace, On: true, Time: time.Minute}) })

		began := time.Now()
		k.keepOutput(printer, 0, make([]byte, 100))
		assert.Equal(t, 90*time.Second, time.Since(began))
	})
}
