package filemon

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const benchWatches = 100_000

var filesPerDir = flag.Int("files-per-dir", 100, "how many of BenchmarkWatches' files share a directory")

// A rig is a set of running watches.
type rig struct {
	checks     func() uint64
	worstDelay func() time.Duration // since the last call
	stop       func()
}

// BenchmarkWatches checks 100,000 real files once a second. An operation is one
// second of that, so use -benchtime 10x. B/watch is live heap and stacks, with
// the paths and ids. Four fifths of jobstep's time is the statx call.
func BenchmarkWatches(b *testing.B) {
	root := b.TempDir()
	pathOf := func(i int) string { return fmt.Sprintf("%s/job%d/rank%d.out", root, i / *filesPerDir, i) }
	for i := range benchWatches {
		if i%*filesPerDir == 0 {
			require.NoError(b, os.Mkdir(filepath.Dir(pathOf(i)), 0o755))
		}
		require.NoError(b, os.WriteFile(pathOf(i), nil, 0o644))
	}
	b.Run("jobstep", func(b *testing.B) { measure(b, func() rig { return startSensor(b, pathOf) }) })
	b.Run("naive", func(b *testing.B) { measure(b, func() rig { return startNaive(b, pathOf) }) })
}

func measure(b *testing.B, start func() rig) {
	before := liveBytes()
	r := start()
	defer r.stop()
	time.Sleep(2 * time.Second)
	perWatch := float64(liveBytes()-before) / benchWatches
	time.Sleep(2 * time.Second) // to catch up after the collections

	r.worstDelay()
	began, cpu, checks := time.Now(), cpuTime(b), r.checks()
	for b.Loop() {
		time.Sleep(time.Second)
	}
	elapsed, cpu, checks := time.Since(began), cpuTime(b)-cpu, r.checks()-checks
	b.ReportMetric(float64(cpu)/float64(checks), "cpu-ns/check")
	b.ReportMetric(perWatch, "B/watch")
	b.ReportMetric(float64(checks)/elapsed.Seconds(), "checks/s")
	b.ReportMetric(r.worstDelay().Seconds()*1000, "worst-late-ms")
}

func benchRequest(i int, path string, handler func(Alert)) Request {
	return Request{
		Requester: "job" + strconv.Itoa(i/100), ID: strconv.Itoa(i), Path: path,
		Signs: Size | ModTime, Interval: time.Second, Misses: 1 << 30, Handler: handler,
	}
}

func startSensor(b *testing.B, pathOf func(int) string) rig {
	sensor, err := Open(Config{})
	require.NoError(b, err)
	handler := func(alert Alert) { b.Error(alert) }
	for i := range benchWatches {
		require.NoError(b, sensor.Start(benchRequest(i, pathOf(i), handler)))
	}
	return rig{
		checks: func() uint64 { return sensor.Stats().Checks },
		worstDelay: func() time.Duration {
			sensor.mu.Lock()
			defer sensor.mu.Unlock()
			worst := sensor.tally.worstDelay
			sensor.tally.worstDelay = 0
			return worst
		},
		stop: func() {
			sensor.mu.Lock()
			unseen := 0
			for _, w := range sensor.watches {
				if w.presence != present {
					unseen++
				}
			}
			sensor.mu.Unlock()
			require.NoError(b, sensor.Close())
			require.Zero(b, unseen, "checks that fail would be cheaper")
		},
	}
}

// startNaive gives each watch a goroutine, a ticker and os.Stat, evenly staggered.
func startNaive(b *testing.B, pathOf func(int) string) rig {
	var (
		checks  atomic.Uint64
		worst   atomic.Int64
		running sync.WaitGroup
	)
	stops := make([]chan struct{}, benchWatches)
	for i := range stops {
		path, stop := pathOf(i), make(chan struct{})
		stops[i] = stop
		running.Go(func() {
			time.Sleep(time.Duration(i) * time.Second / benchWatches)
			ticker := time.NewTicker(time.Second)
			defer ticker.Stop()
			var size int64
			var modified time.Time
			for misses := 0; misses < 1<<30; misses++ {
				select {
				case <-stop:
					return
				case due := <-ticker.C:
					if late := int64(time.Since(due)); late > worst.Load() {
						worst.Store(late)
					}
				}
				info, err := os.Stat(path)
				if err != nil {
					b.Error(err)
					return
				}
				if info.Size() != size || !info.ModTime().Equal(modified) {
					size, modified, misses = info.Size(), info.ModTime(), 0
				}
				checks.Add(1)
			}
		})
	}
	return rig{
		checks:     checks.Load,
		worstDelay: func() time.Duration { return time.Duration(worst.Swap(0)) },
		stop: func() {
			for _, stop := range stops {
				close(stop)
			}
			running.Wait()
		},
	}
}

// BenchmarkStartStop starts and stops one watch beside few others, and beside many.
func BenchmarkStartStop(b *testing.B) {
	for _, others := range []int{100, benchWatches} {
		b.Run(strconv.Itoa(others), func(b *testing.B) {
			sensor, err := Open(Config{})
			require.NoError(b, err)
			defer sensor.Close()
			req := benchRequest(0, b.TempDir(), func(Alert) {})
			req.Interval = time.Hour
			for i := range others {
				req.ID = strconv.Itoa(i)
				require.NoError(b, sensor.Start(req))
			}
			req.ID = "extra"
			b.ReportAllocs()
			for b.Loop() {
				if sensor.Start(req) != nil || !sensor.Stop(req.Requester, req.ID) {
					b.Fatal("the watch did not start and stop")
				}
			}
		})
	}
}

func liveBytes() int64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
