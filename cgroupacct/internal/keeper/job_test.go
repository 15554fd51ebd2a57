package keeper

import (
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
	"github.com/stretchr/testify/assert"
)

func TestStepIsWarnedOfACutThatCameWhileItJoined(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		keeperOf := func(plan wire.Plan) *Keeper {
			k := &Keeper{plan: &plan, news: make(chan struct{}, 1), followers: map[*follower]bool{}}
			k.changed = sync.NewCond(&k.mu)
			k.step.StartedAt, k.step.Time = k.now(), plan.Time
			return k
		}
		job := keeperOf(wire.Plan{Time: time.Hour, Job: new(wire.JobPlan)})
		step := keeperOf(wire.Plan{WarnAt: time.Minute})
		job.openJob(nil)

		jobsEnd, stepsEnd := net.Pipe()
		defer stepsEnd.Close()
		go job.serveMember(jobsEnd, &wire.Request{Op: wire.OpJoin})
		synctest.Wait() // the step is admitted, and has yet to read the answer
		job.change(func() { job.step.Time = 30 * time.Second })

		_, err := stepsEnd.Read(make([]byte, 4096))
		assert.NoError(t, err)
		go step.Serve(stepsEnd)
		synctest.Wait()
		step.change(func() { assert.Equal(t, -30*time.Second, step.untilWarning()) })
	})
}
