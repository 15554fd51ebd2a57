package filemon_test

import (
	"io/fs"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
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

func TestLustreViewThatCannotBeRead(t *testing.T) {
	for _, tree := range []fs.FS{nil, fstest.MapFS{}} {
		inWorld(t, func(t *testing.T, w *world) {
			w.fs.SetLustreTarget(logFile, 0, "DISCONN")
			w.fs.Append(logFile, 1)
			w.watch(filemon.Request{})
			w.until(60)
			w.expect("1s stalled")
			require.Contains(t, w.all()[0].String(), "a Lustre outage cannot be ruled out")
		}, func(cfg *filemon.Config) { cfg.KernelFiles = tree })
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
