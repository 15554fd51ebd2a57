package filemon_test

import (
	"context"
	"io/fs"
	"log/slog"
	"math"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
)

func TestBadRequests(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		for want, spoil := range map[string]func(*filemon.Request){
			"Path is empty":      func(r *filemon.Request) { r.Path = "" },
			"is relative":        func(r *filemon.Request) { r.Path = "out.log" },
			"NUL":                func(r *filemon.Request) { r.Path = "/a\x00b" },
			"the limit is 4095":  func(r *filemon.Request) { r.Path = strings.Repeat("/a", 2048) },
			"Interval is 0s":     func(r *filemon.Request) { r.Interval = 0 },
			"Interval is -1s":    func(r *filemon.Request) { r.Interval = -time.Second },
			"at most 366 days":   func(r *filemon.Request) { r.Interval = math.MaxInt64 },
			"Signs is 0":         func(r *filemon.Request) { r.Signs = 0 },
			"Signs is 9":         func(r *filemon.Request) { r.Signs = 9 },
			"Misses is -1":       func(r *filemon.Request) { r.Misses = -1 },
			"Grace is":           func(r *filemon.Request) { r.Grace = -1 },
			"Timeout is":         func(r *filemon.Request) { r.Timeout = math.MaxInt64 },
			"Handler is nil":     func(r *filemon.Request) { r.Handler = nil },
			"at most 4096 bytes": func(r *filemon.Request) { r.ID = strings.Repeat("x", 4097) },
			"id -1":              func(r *filemon.Request) { r.User = &filemon.User{UID: math.MaxUint32} },
			"65537 groups":       func(r *filemon.Request) { r.User = &filemon.User{Groups: make([]uint32, 65537)} },
		} {
			req := w.request(filemon.Request{})
			spoil(&req)
			err := w.Start(req)
			require.ErrorIs(t, err, filemon.ErrInvalid, want)
			require.ErrorContains(t, err, want)
		}

		w.watch(filemon.Request{ID: "a", Interval: 366 * 24 * time.Hour, Misses: math.MaxInt32})
		require.ErrorIs(t, w.Start(w.request(filemon.Request{ID: "a"})), filemon.ErrDuplicate)
		require.ErrorIs(t, w.Start(w.request(filemon.Request{ID: "a"})), fs.ErrExist)
		w.watch(filemon.Request{ID: "b"})
		require.ErrorIs(t, w.Start(w.request(filemon.Request{ID: "c"})), filemon.ErrLimit)
		w.watch(filemon.Request{Requester: "other", ID: "a"})

		require.NoError(t, w.Close())
		require.ErrorIs(t, w.Start(w.request(filemon.Request{ID: "d"})), fs.ErrClosed)
		require.Zero(t, w.Stats().Watches)
	}, func(cfg *filemon.Config) { cfg.MaxPerRequester = 2 })

	_, err := filemon.Open(filemon.Config{ThreadsPerMount: -1})
	require.ErrorContains(t, err, "ThreadsPerMount is -1")
}

func TestAlertCarriesEverything(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 5)
		w.watch(filemon.Request{ID: "log", Path: "/scratch//./out.log", Misses: 2, Code: -110, Range: filemon.RangeNamespace})
		w.until(0.5)
		w.fs.Append(logFile, 2)
		w.until(60)
		at := func(ms time.Duration) time.Time { return w.began.Add(ms * time.Millisecond) }
		alerts := w.all()
		require.Len(t, alerts, 1)
		require.EqualExportedValues(t, filemon.Alert{
			Requester: "job", ID: "log", Path: "/scratch//./out.log", Code: -110, Range: 3,
			Reason: filemon.Stalled, Misses: 2, Time: at(3000), LastSeen: at(3000), LastActive: at(1000),
			Last: filemon.FileState{Size: 7, Inode: 1, AccessTime: at(0), BirthTime: at(0), ModTime: at(500)},
		}, alerts[0])
		require.Equal(t, 2*time.Second, alerts[0].LastSeen.Sub(alerts[0].LastActive))
		require.True(t, at(500).Equal(alerts[0].Last.ModTime))
		require.Equal(t, `file "/scratch//./out.log" of "job": stalled: no sign of life in 2 checks over 2s; `+
			`last seen with 7 bytes, modified 2000-01-01T00:00:00Z`, alerts[0].String())
		require.False(t, w.Watching("job", "log"))
	})
}

func TestAlertTextIsOneLine(t *testing.T) {
	alert := filemon.Alert{
		Requester: "a\nb", Path: "/\x1b[2J\n", Reason: filemon.Unreadable, Misses: 1,
		Err: &fs.PathError{Op: "stat", Path: "\n", Err: syscall.EIO},
	}
	require.Equal(t, `file "/\x1b[2J\n" of "a\nb": unreadable after 1 check: "stat \n: input/output error"`, alert.String())
	alert.LastSeen, alert.Last.Size = time.Now(), 1
	require.Contains(t, alert.String(), "with 1 byte,")
}

func TestWhatCountsAsLife(t *testing.T) {
	const all = filemon.Size | filemon.AccessTime | filemon.ModTime
	for name, tt := range map[string]struct {
		act    func(*world)
		seenBy filemon.Sign
	}{
		"nothing":  {func(*world) {}, 0},
		"append":   {func(w *world) { w.fs.Append(logFile, 1) }, filemon.Size | filemon.ModTime},
		"rewrite":  {func(w *world) { w.fs.Append(logFile, 0) }, filemon.ModTime},
		"read":     {func(w *world) { w.fs.Read(logFile) }, filemon.AccessTime},
		"truncate": {func(w *world) { w.fs.Truncate(logFile, 0) }, all},
		"rotate":   {func(w *world) { w.fs.Rename(logFile, "/old"); w.fs.Append(logFile, 10) }, all},
		"one nanosecond back": {func(w *world) {
			w.fs.StepClock(-500*time.Millisecond - 1)
			w.fs.Append(logFile, 0)
		}, filemon.ModTime},
	} {
		for signs := filemon.Sign(1); signs <= all; signs++ {
			t.Run(name+"/"+strconv.Itoa(int(signs)), func(t *testing.T) {
				inWorld(t, func(_ *testing.T, w *world) {
					w.fs.Append(logFile, 10)
					w.watch(filemon.Request{Signs: signs})
					w.until(0.5)
					tt.act(w)
					w.until(10)
					if signs&tt.seenBy != 0 {
						w.expect("2s stalled")
					} else {
						w.expect("1s stalled")
					}
				})
			})
		}
	}
}

func TestMissingAndUnreadable(t *testing.T) {
	for want, tt := range map[string]struct {
		fault error
		req   filemon.Request
	}{
		"1s missing":    {syscall.ENOENT, filemon.Request{}},
		"3s missing":    {syscall.ENOTDIR, filemon.Request{Misses: 3}},
		"2s unreadable": {syscall.EACCES, filemon.Request{Misses: 2}},
		"12s missing":   {fs.ErrNotExist, filemon.Request{Misses: 2, Grace: 10500 * time.Millisecond}},
	} {
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.Fail(logFile, tt.fault)
			w.watch(tt.req)
			w.until(60)
			w.expect(want)
			require.ErrorIs(t, w.all()[0].Err, tt.fault)
			require.Zero(t, w.all()[0].LastSeen)
		})
	}
}

func TestCheckBetweenDeleteAndCreate(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{})
		w.until(0.9)
		w.fs.Remove(logFile)
		w.until(1.1)
		w.fs.Append(logFile, 1)
		w.until(10)
		w.expect("2.5s stalled")
	})
}

// A new file can match the old in size and inode number, and have no birth time.
func TestFileThatIsBackIsLife(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{Misses: 3})
		for i, fault := range []error{syscall.ENOENT, syscall.EACCES, nil, syscall.EACCES, nil} {
			w.until(float64(i) + 0.5)
			w.fs.Fail(logFile, fault)
		}
		w.until(10)
		w.expect("6s stalled") // back at 3 s; being readable again at 5 s is no life
	})
}

func TestRepeatReportsRecovery(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.Append(logFile, 0)
		w.watch(filemon.Request{Misses: 2, Repeat: true})
		w.until(9.5)
		w.fs.Append(logFile, 1)
		w.until(10.5)
		w.fs.Remove(logFile)
		w.until(20)
		w.expect("2s stalled", "10s recovered", "12s missing")
	})
}

func TestPauseKeepsAllowanceAndGrace(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{ID: "a", Misses: 3})
		w.watch(filemon.Request{ID: "b", Path: "/late", Grace: 7 * time.Second})
		w.until(2.5)
		require.Equal(t, 2, w.PauseAll("job"))
		checks := w.Stats().Checks
		w.until(40)
		require.Equal(t, checks, w.Stats().Checks)
		require.True(t, w.Resume("job", "a"))
		w.until(41)
		require.Equal(t, 2, w.ResumeAll("job"))
		require.False(t, w.Pause("job", "c"))
		w.until(60)
		w.expect("43s stalled", "46s missing")
	})
}

func TestStop(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		for _, requester := range []string{"one", "two"} {
			for _, id := range []string{"a", "b", ""} {
				w.watch(filemon.Request{Requester: requester, ID: id})
			}
		}
		require.Equal(t, 3, w.StopAll("one"))
		require.Zero(t, w.StopAll("one"))
		require.True(t, w.Stop("two", "a"))
		require.True(t, w.Stop("two", ""))
		require.False(t, w.Stop("two", "a"))
		w.until(10)
		w.expect("1s missing")
		require.Equal(t, "two b", w.all()[0].Requester+" "+w.all()[0].ID)
	})
}

func TestSlowHandler(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		release := make(chan struct{})
		slow := func(alert filemon.Alert) { <-release; w.record(alert) }
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{ID: "kept", Repeat: true, Handler: slow})
		w.watch(filemon.Request{ID: "stopped", Misses: 2, Handler: slow})
		w.watch(filemon.Request{Requester: "other", Misses: 2})
		w.until(4.5)
		w.fs.Append(logFile, 1)
		w.until(10)
		w.expect("2s stalled")
		require.True(t, w.Stop("job", "stopped"), "its alert is still waiting")
		close(release)
		synctest.Wait()
		w.expect("2s stalled", "1s stalled", "5s recovered", "6s stalled")
	})
}

func TestHandlerCallsTheSensor(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.watch(filemon.Request{ID: "a", Handler: func(filemon.Alert) {
			require.Equal(t, 1, w.StopAll("job"))
			require.NoError(t, w.Start(w.request(filemon.Request{ID: "a", Repeat: true, Handler: func(alert filemon.Alert) {
				require.True(t, w.Stop("job", "a"))
				require.NoError(t, w.Close())
				w.record(alert)
			}})))
		}})
		w.watch(filemon.Request{ID: "b"})
		w.until(10)
		w.expect("2s missing")
	})
}

func TestAccessTimeWarning(t *testing.T) {
	var log strings.Builder
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.AddMount("/scratch")
		w.fs.NoAccessTime("/scratch")
		w.fs.Append(logFile, 1)
		w.fs.Append("/kept", 1)
		w.watch(filemon.Request{ID: "size"})
		w.watch(filemon.Request{ID: "kept", Path: "/kept", Signs: filemon.AccessTime})
		require.Empty(t, log.String())
		w.watch(filemon.Request{ID: "lazy", Signs: filemon.AccessTime, Misses: 3})
		w.until(0.5)
		w.fs.Read(logFile)
		w.until(10)
		w.expect("1s stalled", "1s stalled", "3s stalled")
		require.Equal(t, 1, strings.Count(log.String(), "level=WARN"))
		require.Contains(t, log.String(), "id=lazy path=/scratch/out.log mount=/scratch")
		for _, alert := range w.all() {
			require.Equal(t, alert.ID == "lazy", strings.Contains(alert.String(), "access time"), alert)
		}
	}, func(cfg *filemon.Config) { cfg.Logger = slog.New(slog.NewTextHandler(&log, nil)) })
}

func TestOptionsReachStat(t *testing.T) {
	got := make(chan filemon.StatOptions, 2)
	inWorld(t, func(t *testing.T, w *world) {
		user := &filemon.User{UID: 7, GID: 8, Groups: []uint32{9}}
		w.watch(filemon.Request{Refresh: true, User: user})
		<-got
		user.Groups[0] = 0
		w.until(1)
		require.Equal(t, filemon.StatOptions{Refresh: true, User: &filemon.User{UID: 7, GID: 8, Groups: []uint32{9}}}, <-got)
	}, spying(func(_ string, opts filemon.StatOptions) { got <- opts }))
}

func TestWait(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		req := filemon.Request{Path: logFile, Signs: filemon.Size, Interval: time.Hour}
		errs := make(chan error)
		wait := func(ctx context.Context) {
			go func() { _, err := w.Wait(ctx, req); errs <- err }()
			synctest.Wait()
		}

		ctx, cancel := context.WithCancel(t.Context())
		wait(ctx)
		wait(t.Context())
		cancel()
		require.ErrorIs(t, <-errs, context.Canceled)
		require.Equal(t, 1, w.StopAll(""))
		require.ErrorIs(t, <-errs, filemon.ErrStopped)

		alert, err := w.Wait(t.Context(), req)
		require.NoError(t, err)
		require.Equal(t, filemon.Stalled, alert.Reason)
		require.Equal(t, time.Hour, time.Since(w.began))

		_, err = w.Wait(t.Context(), filemon.Request{})
		require.ErrorIs(t, err, filemon.ErrInvalid)

		wait(t.Context())
		require.NoError(t, w.Close())
		require.ErrorIs(t, <-errs, fs.ErrClosed)
	})
}

func TestWaitSitsOutAnOutage(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.fs.Hang("/")
		time.AfterFunc(20*time.Second, func() { w.fs.Answer("/") })
		alert, err := w.Wait(t.Context(), w.request(filemon.Request{Repeat: true}))
		require.NoError(t, err)
		require.Equal(t, filemon.Stalled, alert.Reason)
		w.expect("5s storage not answering", "20s recovered", "21s stalled")
		require.Zero(t, w.Stats().Watches)
	})
}
