package filemon_test

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
)

func slowStat(by time.Duration) func(*filemon.Config) {
	return spying(func(string, filemon.StatOptions) { time.Sleep(by) })
}

// steppingClock returns an option for a clock that is ahead by step.
func steppingClock(step *atomic.Int64) func(*filemon.Config) {
	return func(cfg *filemon.Config) {
		cfg.Now = func() time.Time { return time.Now().Add(time.Duration(step.Load())) }
	}
}

func TestSlowChecksDoNotDrift(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.watch(filemon.Request{Interval: 1003 * time.Millisecond, Misses: 1000})
		w.until(2000)
		w.expect("16m43.2s missing")
		require.Zero(t, w.Stats().Skipped)
	}, slowStat(200*time.Millisecond))
}

func TestOverdueChecksAreSkipped(t *testing.T) {
	var step atomic.Int64
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{})
		w.until(0.5)
		step.Store(int64(100 * time.Second)) // as if the process had been stopped
		w.until(1.5)
		w.expect()
		require.Equal(t, filemon.Stats{Watches: 1, Checks: 2, Skipped: 100}, w.Stats())
		w.until(10)
		w.expect("1m42s stalled")
	}, steppingClock(&step))
}

func TestStoppedProcessDoesNotBlameTheStorage(t *testing.T) {
	var step atomic.Int64
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.Hang("/")
		w.watch(filemon.Request{})
		w.until(1)
		step.Store(int64(20 * time.Second))
		w.until(60)
		w.expect("30s storage not answering")
	}, steppingClock(&step))
}

func TestClockStepsBack(t *testing.T) {
	var step atomic.Int64
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{Misses: 3})
		w.until(1.5)
		step.Store(int64(-time.Hour))
		w.until(2.9)
		w.expect()
		w.until(5)
		require.Len(t, w.all(), 1)
	}, steppingClock(&step))
}

func TestBurstIsSpreadOverTheInterval(t *testing.T) {
	const watches = 10_000
	var perTenth [10]atomic.Int64
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		for i := range watches {
			require.NoError(t, w.Start(w.request(filemon.Request{ID: strconv.Itoa(i)})))
		}
		w.until(0.999)
		w.expect()
		w.until(2)
		require.Len(t, w.all(), watches)
		for i := range perTenth {
			require.InEpsilon(t, 2*watches/10, perTenth[i].Load(), 0.25)
		}
	}, spying(func(string, filemon.StatOptions) { perTenth[time.Now().Nanosecond()/1e8].Add(1) }))
}

func TestSlowMountGetsMoreThreads(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		for i := range 100 {
			w.watch(filemon.Request{ID: strconv.Itoa(i), Interval: 4 * time.Second, Misses: 3})
		}
		w.until(13)
		require.Equal(t, filemon.Stats{Checks: 400}, w.Stats())
	}, slowStat(50*time.Millisecond))
}

func TestHungMountIsContained(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.AddMount("/nfs")
		w.fs.Hang("/nfs")
		var mu sync.Mutex
		reported := make(map[string]int)
		count := func(alert filemon.Alert) {
			mu.Lock()
			defer mu.Unlock()
			reported[fmt.Sprint(alert.Reason, " ", alert.Mount, " ", alert.Misses)]++
		}
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{Requester: "healthy", Misses: 30})
		for round := range 3 { // new watches do not get new threads
			for i := range 1000 {
				req := filemon.Request{ID: strconv.Itoa(i), Path: "/nfs/" + strconv.Itoa(i), Repeat: true, Handler: count}
				require.NoError(t, w.Start(w.request(req)))
			}
			w.until(float64(10*round) + 9.5)
			require.Equal(t, 3, w.Stats().Threads)
			require.Equal(t, 1000, w.StopAll("job"))
		}
		w.until(40)
		w.expect("30s stalled")
		require.Equal(t, map[string]int{"storage not answering /nfs 0": 3000}, reported)

		require.NoError(t, w.Close())
		require.Equal(t, 40*time.Second, time.Since(w.began))
		w.fs.Answer("/nfs")
		w.until(41)
		require.Zero(t, w.Stats().Threads)
	}, func(cfg *filemon.Config) { cfg.ThreadsPerMount = 3 })
}

func TestManyHungMountsLeaveAThreadForAHealthyOne(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		for m := range 200 {
			dir := "/fuse/" + strconv.Itoa(m)
			w.fs.AddMount(dir)
			w.fs.Hang(dir)
			for i := range 8 {
				req := filemon.Request{Requester: dir, ID: strconv.Itoa(i), Path: dir, Timeout: time.Hour}
				require.NoError(t, w.Start(w.request(req)))
			}
		}
		w.until(2)
		require.InDelta(t, 1024+100, w.Stats().Threads, 100)
		w.watch(filemon.Request{})
		w.until(4)
		w.expect("3s missing")
	})
}

func TestOutage(t *testing.T) {
	for name, tt := range map[string]struct {
		misses int
		want   []string
	}{
		"allowance starts over": {5, []string{"7s storage not answering", "19.5s recovered", "25s stalled"}},
		"a stall stays a stall": {2, []string{"2s stalled", "7s storage not answering", "19.5s stalled"}},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(_ *testing.T, w *world) {
				w.fs.Append(logFile, 1)
				w.watch(filemon.Request{Misses: tt.misses, Repeat: true, Timeout: 3 * time.Second})
				w.until(3.5)
				w.fs.Hang("/")
				w.until(19.5)
				w.fs.Answer("/")
				w.until(60)
				w.expect(tt.want...)
			})
		})
	}
}

func TestPauseDuringAHungCheck(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Hang("/")
		w.watch(filemon.Request{})
		w.until(1)
		w.Pause("job", "")
		w.until(30)
		w.Resume("job", "")
		w.until(60)
		w.expect("35s storage not answering")
		require.Equal(t, 1, w.Stats().Threads)
	})
}

// The outages are shorter than the timeout, and the job's write waits them out.
func TestShortOutageIsNoStall(t *testing.T) {
	for name, tt := range map[string]struct {
		wroteBefore bool
		end         float64
		want        string
	}{
		"the check returns just before the next":   {true, 1.95, "14s stalled"},
		"the check returns before the job's write": {false, 5.5, "17s stalled"},
		"both": {false, 1.95, "14s stalled"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(_ *testing.T, w *world) {
				w.fs.Append(logFile, 1)
				w.watch(filemon.Request{})
				w.until(0.5)
				if tt.wroteBefore {
					w.fs.Append(logFile, 1)
				}
				w.fs.Hang("/")
				w.until(tt.end)
				w.fs.Answer("/")
				for i := range 20 {
					w.until(tt.end + 0.6 + float64(i)/2)
					w.fs.Append(logFile, 1)
				}
				w.until(60)
				w.expect(tt.want)
			})
		})
	}
}

func TestStorageThatIsAlwaysSlowStillShowsAStall(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{Misses: 2})
		w.until(60)
		w.expect("11s stalled") // checks begin at 0, 3, 6 and 9 s
		require.Equal(t, 3, w.all()[0].Misses)
	}, slowStat(2*time.Second))
}

func TestManagersShortageIsNoMiss(t *testing.T) {
	for _, shortage := range []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM} {
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.Append(logFile, 1)
			w.watch(filemon.Request{Misses: 2, Repeat: true})
			w.until(0.5)
			w.fs.Fail(logFile, shortage)
			w.until(9.95)
			w.fs.Fail(logFile, nil)
			w.until(20)
			w.expect("6s storage not answering", "10s recovered", "12s stalled")
			require.ErrorIs(t, w.all()[0].Err, shortage)
			require.Contains(t, w.all()[0].String(), shortage.Error())
		})
	}
}
