package filemon_test

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
	"github.com/jobstep/jobstep/filemon/filemontest"
)

func TestStorageThatFailsIsNoStall(t *testing.T) {
	for _, fault := range []error{
		syscall.EIO, syscall.ETIMEDOUT, syscall.ESHUTDOWN, syscall.ESTALE, syscall.ENOTCONN,
		&fs.PathError{Op: "stat", Path: logFile, Err: syscall.EHOSTDOWN},
	} {
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.AddMount("/scratch")
			w.fs.Append(logFile, 1)
			w.watch(filemon.Request{Misses: 3, Repeat: true})
			w.until(2.5) // one miss short of an alert
			w.fs.Fail(logFile, fault)
			w.until(37.5)
			w.fs.Fail(logFile, nil)
			w.until(60)
			w.expect("8s storage not answering", "38s recovered", "41s stalled")
			require.ErrorIs(t, w.all()[0].Err, fault)
			require.Equal(t, "/scratch", w.all()[0].Mount)
		})
	}
}

func TestBriefFailureRestoresTheAllowanceWithoutAnAlert(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{Misses: 3})
		w.until(2.5)
		w.fs.Fail(logFile, syscall.EIO)
		w.until(3.5)
		w.fs.Fail(logFile, nil)
		w.until(60)
		w.expect("7s stalled")
	})
}

func TestFileThatIsGoneAfterAnOutage(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.Fail(logFile, syscall.EIO)
		w.watch(filemon.Request{Misses: 3, Repeat: true})
		w.until(9.5)
		w.fs.Fail(logFile, nil)
		w.until(60)
		w.expect("5s storage not answering", "13s missing")
	})
}

func TestLustreTargetThatIsDown(t *testing.T) {
	for name, end := range map[string]string{"comes back": "FULL", "is switched off": "DISCONN\tDEACTIVATED"} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(t *testing.T, w *world) {
				w.fs.SetLustreTarget(logFile, 0, "IDLE")
				w.fs.SetLustreTarget(logFile, 1, "FULL")
				w.fs.Append(logFile, 1)
				w.watch(filemon.Request{Misses: 3, Repeat: true})
				w.until(2.5)
				w.fs.SetLustreTarget(logFile, 1, "DISCONN")
				w.until(37.5)
				w.fs.SetLustreTarget(logFile, 1, end)
				w.until(60)
				w.expect("8s storage not answering", "38s recovered", "41s stalled")
				require.EqualError(t, w.all()[0].Err, "target fs0-OST0001 is in state DISCONN")
				require.Empty(t, w.all()[2].Warning)
			})
		})
	}
}

func TestLustreOutageElsewhereChangesNothing(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.fs.AddMount("/scratch")
		w.fs.SetLustreTarget(logFile, 0, "FULL")
		w.fs.SetLustreTarget("/busy", 0, "DISCONN")
		w.fs.Append(logFile, 1)
		w.watch(filemon.Request{ID: "on another file system", Misses: 3})
		w.watch(filemon.Request{ID: "on another target", Path: "/busy", Misses: 3})
		for i := range 10 {
			w.until(float64(2*i) + 0.5)
			w.fs.Append("/busy", 1)
		}
		w.expect("3s stalled")
	})
}

func TestLustreTargetThatSitsOnARequest(t *testing.T) {
	for _, misses := range []int{1, 3} {
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.SetLustreTarget(logFile, 0, "FULL")
			w.fs.Append(logFile, 1)
			w.watch(filemon.Request{Misses: misses, Timeout: 5 * time.Second, Repeat: true})
			w.until(float64(misses) - 0.5) // just before the check that would blame the job
			w.fs.SetLustreRequests(logFile, 0, 1, 16)
			w.until(600.5)
			w.fs.SetLustreRequests(logFile, 0, 0, 17)
			w.until(700)
			w.expect(fmt.Sprint(misses+6, "s storage not answering"), "10m1s recovered", fmt.Sprint("10m", misses+1, "s stalled"))
			require.ErrorContains(t, w.all()[0].Err, "fs0-OST0000 has requests in flight")
		})
	}
}

func TestHealthyLustreDelaysBlameByOneCheckAtMost(t *testing.T) {
	for name, change := range map[string]func(files *filemontest.FS, second int){
		"serving others": func(files *filemontest.FS, second int) { files.SetLustreRequests(logFile, 0, 8, second) },
		"renewing idle connections in turn": func(files *filemontest.FS, second int) {
			files.SetLustreTarget(logFile, second%2, "CONNECTING")
			files.SetLustreTarget(logFile, 1-second%2, "IDLE")
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(_ *testing.T, w *world) {
				w.fs.SetLustreTarget(logFile, 0, "FULL")
				w.fs.Append(logFile, 1)
				w.watch(filemon.Request{Misses: 3})
				for second := range 10 {
					w.until(float64(second) + 0.5)
					change(w.fs, second)
				}
				w.expect("4s stalled")
			})
		})
	}
}

func TestLustreViewThatCannotBeRead(t *testing.T) {
	for _, tree := range []fs.FS{nil, fstest.MapFS{}} {
		var log strings.Builder
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.SetLustreTarget(logFile, 0, "DISCONN")
			w.fs.Append(logFile, 1)
			w.watch(filemon.Request{Repeat: true})
			busy := filemon.Counter{Name: "busy", Read: func(context.Context) (uint64, error) { return uint64(time.Now().Unix()), nil }}
			w.watch(filemon.Request{ID: "alive", Counters: []filemon.Counter{busy}})
			w.until(600)
			w.expect("6s storage not answering")
			require.Contains(t, w.all()[0].String(), "a Lustre outage cannot be ruled out")
			require.Equal(t, 1, strings.Count(log.String(), "no job is blamed"))
		}, func(cfg *filemon.Config) {
			cfg.KernelFiles, cfg.Logger = tree, slog.New(slog.NewTextHandler(&log, nil))
		})

		inWorld(t, func(t *testing.T, w *world) {
			w.fs.SetLustreTarget(logFile, 0, "DISCONN")
			w.fs.Append(logFile, 1)
			w.watch(filemon.Request{})
			w.until(60)
			w.expect("1s stalled")
			require.Contains(t, w.all()[0].Warning, "a Lustre outage cannot be ruled out")
		}, func(cfg *filemon.Config) { cfg.KernelFiles, cfg.BlameWhenStorageUnseen = tree, true })
	}
}

func TestRefusalJustAfterAnOutageIsNotBelieved(t *testing.T) {
	for name, outage := range map[string]func(*filemontest.FS){
		"fails":  func(files *filemontest.FS) { files.Fail(logFile, syscall.ETIMEDOUT) },
		"blocks": func(files *filemontest.FS) { files.Hang(logFile) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(_ *testing.T, w *world) {
				outage(w.fs)
				w.watch(filemon.Request{Misses: 3, Repeat: true})
				w.until(10)
				w.fs.Fail(logFile, syscall.EACCES)
				w.fs.Answer(logFile)
				w.until(100)
				w.expect("5s storage not answering")
				w.until(110)
				require.Equal(t, filemon.Unreadable, w.all()[1].Reason, "a refusal that lasts is the job's")
			})
		})
	}
}

func TestWaitForStallReturnsOnlyForTheJobsFault(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.fs.Append(logFile, 1)
		w.fs.Hang("/")
		time.AfterFunc(20*time.Second, func() { w.fs.Answer("/") })
		alert, err := w.WaitForStall(t.Context(), w.request(filemon.Request{}))
		require.NoError(t, err)
		require.Equal(t, filemon.Stalled, alert.Reason)
		w.expect("5s storage not answering", "20s recovered", "21s stalled")
	})
}
