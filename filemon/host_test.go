package filemon_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/filemon"
)

// onHost is inWorld on real files. Time stands still during a system call.
func onHost(t *testing.T, test func(t *testing.T, w *world, dir string)) {
	dir := t.TempDir()
	inWorld(t, func(t *testing.T, w *world) { test(t, w, dir) }, func(cfg *filemon.Config) { cfg.FS = nil })
}

// files is what can be done to both the fake and the host.
type files interface {
	Append(name string, n int64)
	Truncate(name string, size int64)
	Rename(from, to string)
	Remove(name string)
}

type hostFiles struct{ t *testing.T }

func (h hostFiles) Append(name string, n int64) {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	require.NoError(h.t, err)
	_, err = f.Write(make([]byte, n))
	require.NoError(h.t, err)
	require.NoError(h.t, f.Close())
}

func (h hostFiles) Truncate(name string, n int64) { require.NoError(h.t, os.Truncate(name, n)) }
func (h hostFiles) Rename(from, to string)        { require.NoError(h.t, os.Rename(from, to)) }
func (h hostFiles) Remove(name string)            { require.NoError(h.t, os.Remove(name)) }

func TestFakeAndHostAgree(t *testing.T) {
	life := func(t *testing.T, w *world, f files, path string) {
		w.watch(filemon.Request{Path: path, Repeat: true, Grace: 2 * time.Second})
		for i, act := range []func(){
			func() {},
			func() { f.Append(path, 0) },
			func() { f.Append(path, 9) },
			func() { f.Truncate(path, 4) },
			func() { f.Rename(path, path+".1"); f.Append(path, 4) },
			func() { f.Append(path+".1", 1) },
			func() { f.Remove(path); f.Append(path, 5) },
			func() { f.Remove(path) },
		} {
			w.until(float64(i) + 0.5)
			act()
		}
		w.until(20)
		w.expect("6s stalled", "7s recovered", "8.5s missing")
		require.EqualValues(t, 5, w.all()[2].Last.Size)
		require.ErrorIs(t, w.all()[2].Err, fs.ErrNotExist)
	}
	inWorld(t, func(t *testing.T, w *world) { life(t, w, w.fs, logFile) })
	onHost(t, func(t *testing.T, w *world, dir string) { life(t, w, hostFiles{t}, dir+"/ünï \n.log") })
}

func TestHostRecreateWithTheSameSize(t *testing.T) {
	onHost(t, func(t *testing.T, w *world, dir string) {
		f, path := hostFiles{t}, dir+"/out"
		f.Append(path, 1)
		w.watch(filemon.Request{Path: path, Repeat: true})
		w.until(1.5)
		if w.all()[0].Last.BirthTime.IsZero() {
			t.Skip("this file system keeps no birth time")
		}
		pause := syscall.NsecToTimespec(20e6) // birth times are as coarse as the kernel's tick
		for syscall.Nanosleep(&pause, &pause) != nil {
			continue
		}
		f.Remove(path)
		f.Append(path, 1)
		w.until(2.5)
		w.expect("1s stalled", "2s recovered")
	})
}

func TestHostOutOfDescriptors(t *testing.T) {
	onHost(t, func(t *testing.T, w *world, dir string) {
		var limit syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1, Max: limit.Max}))
		defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		w.watch(filemon.Request{Path: dir})
		w.until(10)
		w.expect("5s storage not answering")
		require.ErrorIs(t, w.all()[0].Err, syscall.EMFILE)
	})
}

func TestHostTimes(t *testing.T) {
	onHost(t, func(t *testing.T, w *world, dir string) {
		path, future := dir+"/out", time.Date(2100, 1, 1, 0, 0, 0, 5, time.UTC)
		hostFiles{t}.Append(path, 1)
		require.NoError(t, os.Chtimes(path, future, future))
		w.watch(filemon.Request{Path: path, Signs: filemon.ModTime, Refresh: true})
		w.watch(filemon.Request{ID: "atime", Path: path, Signs: filemon.AccessTime, Misses: 2})
		w.until(0.5)
		require.NoError(t, os.Chtimes(path, future, future.Add(-1)))
		w.until(1.5)
		require.NoError(t, os.Chtimes(path, future.Add(1), future.Add(-1)))
		w.until(10)
		w.expect("2s stalled", "4s stalled")
		require.True(t, future.Add(-1).Equal(w.all()[0].Last.ModTime))
	})
}

func TestHostLinksAreFollowedAfresh(t *testing.T) {
	onHost(t, func(t *testing.T, w *world, dir string) {
		for i, run := range []string{"/run0", "/run1"} {
			require.NoError(t, os.Mkdir(dir+run, 0o755))
			hostFiles{t}.Append(dir+run+"/out", int64(i))
		}
		require.NoError(t, os.Symlink("run0", dir+"/latest"))
		w.watch(filemon.Request{Path: dir + "/latest/../latest//out"})
		w.until(0.5)
		require.NoError(t, os.Remove(dir+"/latest"))
		require.NoError(t, os.Symlink(dir+"/run1", dir+"/latest"))
		w.until(10)
		w.expect("2s stalled")
		require.EqualValues(t, 1, w.all()[0].Last.Size)
	})
}

func TestHostPathsThatCannotBeExamined(t *testing.T) {
	onHost(t, func(t *testing.T, w *world, dir string) {
		require.NoError(t, os.Symlink("loop", dir+"/loop"))
		require.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o600))
		for path, want := range map[string]string{
			dir + "/loop":     "too many levels",
			dir + "/fifo":     "stalled", // and never opened
			dir + "/fifo/x":   "missing",
			"/proc/self/fd/1": "links in /proc are not followed",
		} {
			alert, err := waitOnHost(t, w.request(filemon.Request{Path: path}))
			require.NoError(t, err)
			require.Contains(t, alert.String(), want)
		}
	})
}

func TestHostChecksAsTheUser(t *testing.T) {
	onHost(t, func(t *testing.T, w *world, dir string) {
		stranger := &filemon.User{UID: 54321, GID: 54321}
		if os.Geteuid() != 0 {
			require.ErrorIs(t, w.Start(w.request(filemon.Request{User: stranger})), fs.ErrPermission)
			w.watch(filemon.Request{Path: dir, User: &filemon.User{UID: uint32(os.Geteuid())}})
			w.until(2)
			w.expect("1s stalled")
			return
		}
		require.NoError(t, os.Chmod(filepath.Dir(dir), 0o755))
		require.NoError(t, os.Mkdir(dir+"/private", 0o750))
		require.NoError(t, os.Chown(dir+"/private", 54322, 777))
		hostFiles{t}.Append(dir+"/private/secret", 42)
		require.NoError(t, os.Symlink("private/secret", dir+"/link"))

		allowed := []*filemon.User{nil, {UID: 54322, GID: 1}, {UID: 54321, GID: 777}, {UID: 54321, GID: 1, Groups: []uint32{900, 777}}}
		for i, user := range allowed {
			id := strconv.Itoa(i)
			w.watch(filemon.Request{Requester: "allowed", ID: id, Path: dir + "/private/secret", User: user})
			for _, path := range []string{"/private/secret", "/private/absent", "/private/../link", "/link"} {
				w.watch(filemon.Request{ID: id + path, Path: dir + path, User: stranger})
			}
		}
		w.until(2)
		require.Len(t, w.all(), 20)
		for _, alert := range w.all() {
			if alert.Requester == "allowed" {
				require.EqualValues(t, 42, alert.Last.Size, alert)
				continue
			}
			require.ErrorIs(t, alert.Err, fs.ErrPermission, alert)
			require.Zero(t, alert.Last)
		}

		statuses, err := filepath.Glob("/proc/self/task/*/status")
		require.NoError(t, err)
		for _, name := range statuses {
			if status, err := os.ReadFile(name); err == nil {
				require.Contains(t, string(status), "Uid:\t0\t0\t0\t0\n")
				require.NotRegexp(t, `(Gid|Groups):.*\b(777|54321)\b`, string(status))
			}
		}
	})
}

func TestCloseLeavesNoDescriptor(t *testing.T) {
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	onHost(t, func(t *testing.T, w *world, dir string) {
		require.NoError(t, os.Symlink(".", dir+"/link"))
		before := descriptors()
		for _, path := range []string{"/link/link", "/link/absent/x", "/.."} {
			_, err := waitOnHost(t, w.request(filemon.Request{Path: dir + path}))
			require.NoError(t, err)
		}
		synctest.Wait()
		require.Equal(t, before, descriptors())
	})
}

func TestConcurrentUseLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Symlink(".", dir+"/link"))
	sensor := openSensor(t, filemon.Config{})
	var users sync.WaitGroup
	for user := range 4 {
		users.Go(func() {
			requester := strconv.Itoa(user / 2)
			for i := 0; sensor.Stats().Checks < 2000; i++ {
				id := strconv.Itoa(i % 50)
				err := sensor.Start(filemon.Request{
					Requester: requester, ID: id, Path: dir + []string{"", "/link", "/absent"}[i%3],
					Signs: filemon.Size, Interval: time.Millisecond, Repeat: i%2 == 0,
					Handler: func(filemon.Alert) { sensor.Stop(requester, id) },
				})
				if err != nil && !errors.Is(err, filemon.ErrDuplicate) {
					t.Error(err)
					return
				}
				if i%7 == 0 {
					sensor.PauseAll(requester)
					sensor.ResumeAll(requester)
					time.Sleep(time.Millisecond)
				}
			}
			sensor.StopAll(requester)
		})
	}
	users.Wait()
	require.Zero(t, sensor.Stats().Watches)
	eventually(t, func() bool { return sensor.Stats().Threads == 0 })
}

// waitOnHost returns the first alert of a sensor of its own, which it has closed by then.
func waitOnHost(t testing.TB, req filemon.Request) (filemon.Alert, error) {
	sensor, err := filemon.Open(filemon.Config{})
	require.NoError(t, err)
	defer sensor.Close()
	return sensor.Wait(t.Context(), req)
}
