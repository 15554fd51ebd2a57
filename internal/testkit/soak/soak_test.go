// Package soak runs every package together for a long time on a real kernel:
//
//	internal/lab/kernel-test v2 --nfs -v ./internal/testkit/soak -steps 2000
//
// Steps go through the supervisor 20 at a time, with and without a state directory. They meet
// limits, OOM kills, daemons, stalls, suspension, viewers, a racing release agent,
// and a new manager every 100 steps. --nfs turns taskio on. Each step must have its
// usage, cgroups, descriptors and goroutines must return to their baseline, and the
// heap must stay flat. Go keeps idle threads, so those only have a bound.
package soak

import (
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/supervisor"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

var steps = flag.Int("steps", 300, "how many steps to run; a multiple of 100, and at least 200")

const (
	atOnce        = 20
	perManager    = 100
	leftToTheNext = 10
	patient       = 5 * time.Minute
)

func TestMain(m *testing.M) {
	supervisor.KeepIfAsked()
	os.Exit(m.Run())
}

// footprint is what the process holds between two managers.
type footprint struct {
	cgroups, descriptors, goroutines, threads int
	heap                                      uint64
}

func measure(t *testing.T) (f footprint) {
	goleak.VerifyNone(t) // also waits for goroutines that are on their way out
	require.NoError(t, filepath.WalkDir("/sys/fs/cgroup", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			f.cgroups++
		}
		return err
	}))
	count := func(dir string) int {
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		return len(entries)
	}
	// Count before collecting garbage, whose finalizers would hide a leak.
	f.descriptors, f.threads, f.goroutines = count("/proc/self/fd"), count("/proc/self/task"), runtime.NumGoroutine()
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	f.heap = stats.HeapAlloc
	return f
}

// live runs managers one after another, and a last one to end what is left.
func (s *site) live(t *testing.T, first, count int) {
	for from := first; from < first+count && !t.Failed(); from += perManager {
		m := startManager(t, s)
		m.endRecoveredSteps(t.Context())
		slots := make(chan struct{}, atOnce)
		var running sync.WaitGroup
		for number := from; number < from+perManager; number++ {
			j := jobs[number%len(jobs)]
			if number-from < leftToTheNext {
				j = survivor
			}
			slots <- struct{}{}
			running.Go(func() {
				defer func() { <-slots }()
				assert.NoError(t, m.run(t.Context(), number, j), "step %d: %s", number, j.script)
			})
		}
		running.Wait()
		m.stop()
	}
	m := startManager(t, s)
	m.endRecoveredSteps(t.Context())
	m.stop()
}

func TestKernelSoak(t *testing.T) {
	if os.Getenv("KERNEL_LAB") == "" {
		t.Skip("needs internal/lab/kernel-test")
	}
	s := &site{dir: t.TempDir(), lustre: fsaccttest.NewLustre(t, "2.15")}
	s.scratch = s.lustre.Mount("scratch")
	cold := measure(t)
	s.live(t, 0, perManager)
	warm := measure(t)
	s.live(t, perManager, *steps-perManager)
	end := measure(t)
	t.Logf("cold %+v\nwarm %+v\nend  %+v", cold, warm, end)

	assert.EqualValues(t, *steps, s.recorded.Load())
	assert.Equal(t, cold.cgroups, end.cgroups)
	assert.Equal(t, cold.goroutines, end.goroutines)
	assert.Equal(t, warm.descriptors, end.descriptors)
	assert.LessOrEqual(t, end.descriptors, cold.descriptors+3, "Go's poller and opencontainers/cgroups keep three")
	// Go never ends an idle thread, so these can only stop at what is busy at once.
	assert.LessOrEqual(t, end.threads, cold.threads+3*atOnce)
	assert.Less(t, end.heap, warm.heap+1<<20)
}
