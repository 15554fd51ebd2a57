package filemon_test

import (
	"context"
	"fmt"
	"io/fs"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/filemon"
)

var cpuMetric = jobstep.Metric{Name: "cpu_nanoseconds", Unit: jobstep.Nanoseconds, Kind: jobstep.Counter, Scope: jobstep.TaskScope}

// A drivenStep stands in for the supervisor. Its step computes for 30 s.
type drivenStep struct {
	jobstep.StepControl
	jobstep.Attendance
	world *world
	stops chan string
}

func (d *drivenStep) Stop(state jobstep.StepState, cause string) {
	d.stops <- fmt.Sprint(time.Since(d.world.began), " ", state, ": ", cause)
}

func (*drivenStep) Metrics() []jobstep.Metric { return []jobstep.Metric{cpuMetric} }

func (d *drivenStep) Gather(_ context.Context, target jobstep.Target, usage *jobstep.Usage) error {
	if target == (jobstep.Target{Step: jobstep.MustStepID("7.0"), Task: jobstep.WholeStep}) {
		usage.Set(cpuMetric, uint64(min(time.Since(d.world.began), 30*time.Second)))
	}
	return nil
}

func (d *drivenStep) running() { d.Attendance.(jobstep.RunObserver).Running() }

func (w *world) attend(attendant jobstep.Attendant) (*drivenStep, error) {
	d := &drivenStep{world: w, stops: make(chan string, 10)}
	var err error
	d.Attendance, err = attendant.Attend(w.t.Context(), jobstep.AttendedStep{
		ID: jobstep.MustStepID("7.0"), User: jobstep.User{UID: 7, GID: 8, Groups: []uint32{9}},
		Tasks: []int{4, 5}, Accounting: d, Control: d, Pids: func(int) ([]int, error) { return []int{40, 41}, nil },
	})
	return d, err
}

func (w *world) mustAttend(req filemon.Request, metrics ...jobstep.Metric) *drivenStep {
	d, err := w.attend(w.Attendant(req, metrics...))
	require.NoError(w.t, err)
	return d
}

func TestAttendantStopsAStepOnlyForItsOwnFault(t *testing.T) {
	users := make(chan *filemon.User, 100)
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		d := w.mustAttend(w.request(filemon.Request{Misses: 2, User: &filemon.User{}}))
		w.until(10) // a slow launch
		d.running()
		w.until(10.5)
		w.fs.Fail(logFile, syscall.EIO)
		w.until(29.5)
		w.fs.Fail(logFile, nil)
		w.until(60)
		w.expect("16s storage not answering", "30s recovered", "32s stalled")
		require.Equal(t, "32s stalled: "+w.all()[2].String(), <-d.stops)
		require.Empty(t, d.stops)
		require.Equal(t, "7.0", w.all()[2].Requester)
		require.Equal(t, &filemon.User{UID: 7, GID: 8, Groups: []uint32{9}}, <-users)
	}, spying(func(_ string, opts filemon.StatOptions) { users <- opts.User }))
}

func TestAttendantWatchesCPUTime(t *testing.T) {
	for _, req := range []filemon.Request{{}, {Path: logFile, Signs: filemon.Size}} {
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.Append(logFile, 1)
			req.Interval, req.Misses = time.Second, 2
			d := w.mustAttend(req, cpuMetric)
			d.running()
			require.Regexp(t, `^32s stalled: .*counters "cpu_nanoseconds" of "7.0"`, <-d.stops)
		})
	}
}

// threadOf41 is a /proc in which one thread's state and CPU time depend on the clock.
type threadOf41 func() (state string, ticks int)

func (thread threadOf41) Open(name string) (fs.File, error) {
	state, ticks := thread()
	const stat = "%d (a) D (b) %s 1 41 41 0 -1 0 0 0 0 0 0 %d 0 0 20 0 2 0 100\n"
	return fstest.MapFS{
		"proc/41/task/41/stat": {Data: fmt.Appendf(nil, stat, 41, "S", 0)},
		"proc/41/task/42/stat": {Data: fmt.Appendf(nil, stat, 42, state, ticks)},
	}.Open(name)
}

func TestAttendantSparesAStepThatWaitsForOtherStorage(t *testing.T) {
	cpu := []jobstep.Metric{cpuMetric}
	for _, c := range []struct {
		request filemon.Request
		metrics []jobstep.Metric
		state   string // from 30 s to 60 s
		runs    bool
		want    []string
	}{
		{filemon.Request{Misses: 2}, cpu, "D", false, []string{"37s storage not answering", "1m0s recovered", "1m2s stalled"}},
		{filemon.Request{Misses: 1}, cpu, "I", false, []string{"37s storage not answering", "1m0s recovered", "1m1s stalled"}},
		{filemon.Request{Misses: 2}, cpu, "S", false, []string{"32s stalled"}},
		{filemon.Request{Misses: 40, Timeout: 5 * time.Second, Path: logFile, Signs: filemon.Size}, nil, "D", false,
			[]string{"36s storage not answering", "1m0s recovered", "1m40s stalled"}},
		{filemon.Request{Misses: 40, Path: logFile, Signs: filemon.Size}, nil, "D", true, []string{"41s stalled"}},
	} {
		var began time.Time
		thread := threadOf41(func() (string, int) {
			second := int(time.Since(began).Seconds())
			switch {
			case second < 30 || second >= 60:
				return "S", 0
			case c.runs:
				return c.state, second
			}
			return c.state, 7
		})
		inWorld(t, func(t *testing.T, w *world) {
			began = w.began
			w.fs.Append(logFile, 1)
			c.request.Interval, c.request.Handler = time.Second, w.record
			d := w.mustAttend(c.request, c.metrics...)
			d.running()
			w.until(120)
			w.expect(c.want...)
			require.Len(t, d.stops, 1)
			if first := w.all()[0]; first.Reason == filemon.NotAnswering {
				require.Contains(t, first.String(), `storage not answering: "thread 42 is blocked in the kernel"`)
			}
		}, func(cfg *filemon.Config) { cfg.KernelFiles = thread })
	}
}

func TestAttendantThroughSuspensionAndTakeover(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		req := w.request(filemon.Request{Misses: 3})
		first := w.mustAttend(req)
		first.running()
		w.until(2.5)
		first.Attendance.(jobstep.SuspendObserver).Suspended()
		w.until(20)
		first.Attendance.(jobstep.Detacher).Detach()
		require.Zero(t, w.Stats().Watches)

		second := w.mustAttend(req)
		second.Attendance.(jobstep.SuspendObserver).Suspended()
		second.running()
		w.until(40)
		second.Attendance.(jobstep.SuspendObserver).Resumed()
		require.Contains(t, <-second.stops, "43s stalled")
		require.Empty(t, first.stops)

		require.NoError(t, first.End(t.Context()))
		require.Equal(t, 1, w.Stats().Watches, "the id is the second's by now")
		require.NoError(t, second.End(t.Context()))
		require.Zero(t, w.Stats().Watches)
	})
}

func TestAttendantLetsGoWithTheLastTask(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		d := w.mustAttend(w.request(filemon.Request{}))
		d.Attendance.(jobstep.TaskObserver).TaskExited(jobstep.TaskExit{Task: 4})
		require.Equal(t, 1, w.Stats().Watches)
		d.Attendance.(jobstep.TaskObserver).TaskExited(jobstep.TaskExit{Task: 5})
		d.running() // as after a takeover
		w.until(60)
		require.Empty(t, d.stops)
	})
}

func TestAttendantRefusesABadRequest(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		_, err := w.attend(w.Attendant(w.request(filemon.Request{Path: "out"})))
		require.ErrorIs(t, err, filemon.ErrInvalid)
		_, err = w.attend(w.Attendant(w.request(filemon.Request{}), jobstep.Metric{Name: "gpu"}))
		require.ErrorContains(t, err, `has no metric "gpu"`)
		require.Zero(t, w.Stats().Watches)
		require.Equal(t, "filemon/log", w.Attendant(filemon.Request{ID: "log"}).Name())
	})
}
