package taskio_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// BenchmarkCall times calls, all but one of which the cache answers. Under kernel-lab --icount its
// nanoseconds are the guest's instructions.
func BenchmarkCall(b *testing.B) {
	needLab(b)
	block, err := unix.Mmap(-1, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(b, err)
	requests, err := newAIOContext()
	require.NoError(b, err)
	calls := []struct {
		name string
		call func(fd int, path string) error
	}{
		{"pread", func(fd int, _ string) error { return movedOneByte(unix.Pread(fd, block, 0)) }},
		{"aio", func(fd int, _ string) error { return movedOneByte(requests.do(0, fd, block, 0)) }},
		{"stat", func(fd int, _ string) error { return unix.Fstat(fd, new(unix.Stat_t)) }},
		{"stat-uncached", func(fd int, _ string) error {
			return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_SIZE, new(unix.Statx_t))
		}},
		{"open", func(_ int, path string) error { return openAndClose(path, unix.O_RDONLY) }},
	}
	shell(b, "umount /mnt/v3; mount.nfs 127.0.0.1:/export /mnt/v3 -o vers=3,nolock,nocto")
	measure := func(state string) {
		for _, dir := range []string{"/mnt/v3", "/tmp"} {
			path := filepath.Join(dir, "cost")
			require.NoError(b, os.WriteFile(path, block, 0o644))
			fd, err := unix.Open(path, unix.O_RDONLY, 0)
			require.NoError(b, err)
			for _, c := range calls {
				b.Run(state+dir+"/"+c.name, func(b *testing.B) { reportMedian(b, func() error { return c.call(fd, path) }) })
			}
			require.NoError(b, unix.Close(fd))
		}
	}

	measure("unprobed")
	step, g := newStep(b, "cost"), open(b)
	a := attend(b, g, step)
	measure("outsider")
	task := filepath.Join(step.CgroupDir, "task_0")
	require.NoError(b, os.Mkdir(task, 0o755))
	require.NoError(b, moveToCgroup(task, os.Getpid()))
	measure("jobstep")
	require.NotZero(b, gatherNFS(b, g, step.ID, 0).Reads)
	require.NoError(b, a.End(b.Context()))
}

func movedOneByte(n int, err error) error {
	if n != 1 {
		return errors.Join(fmt.Errorf("moved %d bytes", n), err)
	}
	return nil
}

// reportMedian leaves out interrupts and the Go runtime's own threads.
func reportMedian(b *testing.B, call func() error) {
	var times []time.Duration
	for b.Loop() {
		began := time.Now()
		err := call()
		times = append(times, time.Since(began))
		if err != nil {
			b.Fatal(err)
		}
	}
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2]), "ns/op")
}
