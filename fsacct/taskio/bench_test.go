package taskio_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// BenchmarkRead times a cached read of one byte. Under kernel-lab --icount its
// nanoseconds are the guest's instructions.
func BenchmarkRead(b *testing.B) {
	needLab(b)
	block, err := unix.Mmap(-1, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(b, err)
	requests, err := newAIOContext()
	require.NoError(b, err)
	submit := func(fd int, block []byte, offset int64) (int, error) { return requests.do(0, fd, block, offset) }
	measure := func(state string) {
		for _, c := range []struct {
			name, dir string
			read      transfer
		}{{"nfs", "/mnt/v3", unix.Pread}, {"tmpfs", "/tmp", unix.Pread}, {"nfs-aio", "/mnt/v3", submit}, {"tmpfs-aio", "/tmp", submit}} {
			b.Run(state+"/"+c.name, func(b *testing.B) {
				file, err := os.Create(filepath.Join(c.dir, "cost"))
				require.NoError(b, err)
				defer file.Close()
				_, err = file.Write(block)
				require.NoError(b, err)
				fd := int(file.Fd())
				var times []time.Duration
				for b.Loop() {
					began := time.Now()
					n, err := c.read(fd, block, 0)
					times = append(times, time.Since(began))
					if n != 1 {
						b.Fatal(n, err)
					}
				}
				// The median leaves out interrupts and the Go runtime's own threads.
				slices.Sort(times)
				b.ReportMetric(float64(times[len(times)/2]), "ns/op")
			})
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
