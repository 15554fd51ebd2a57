package native_test

import (
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
)

// A footprint is what attaching took for each node, servers included.
type footprint struct{ nanoseconds, liveBytes, allocatedBytes float64 }

// attachMany attaches to servers in this process, and reads a line and an exit from each.
func attachMany(t testing.TB, nodes int) footprint {
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	if limit.Cur < uint64(6*nodes) && os.Getenv("JOBSTEP_TEST_ATTACH") == "" {
		t.Skipf("%d nodes need more than %d descriptors", nodes, limit.Cur)
	}
	hosts, puppets := make([]*host, nodes), make([]puppet, nodes)
	for i := range hosts {
		hosts[i] = newHost(t, native.ServerConfig{Node: fmt.Sprint("n", i)}, native.StepConfig{TaskIDs: []int{i}})
		defer hosts[i].server.Close()
		puppets[i] = hosts[i].puppet(i, nil)
		_, err := fmt.Fprintln(puppets[i], "task", i)
		require.NoError(t, err)
	}
	measure := func() (stats runtime.MemStats) {
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats
	}
	before, began := measure(), time.Now()
	v := watch(t, hosts...)
	for time.Since(began) < patience && strings.Count(v.stdout.String(), "\n") < nodes {
		time.Sleep(200 * time.Microsecond)
	}
	elapsed, after := time.Since(began), measure()
	for _, p := range puppets {
		p.exit(t)
	}
	require.NoError(t, v.wait(t).Err())
	require.Len(t, v.result.Tasks, nodes)
	require.Equal(t, nodes, strings.Count(v.stdout.String(), "task "))
	require.Equal(t, fmt.Sprintf("n[0-%d]", nodes-1), v.Layout().Hostlist)
	n := float64(nodes)
	live := func(stats runtime.MemStats) float64 { return float64(stats.HeapAlloc + stats.StackInuse) }
	return footprint{float64(elapsed) / n, (live(after) - live(before)) / n, float64(after.TotalAlloc-before.TotalAlloc) / n}
}

func TestThousandNodes(t *testing.T) {
	hundred, thousand := attachMany(t, 100), attachMany(t, 1000)
	t.Logf("per node of 100: %+v; of 1,000: %+v", hundred, thousand)
	require.Less(t, thousand.allocatedBytes, 2*hundred.allocatedBytes)
	require.Less(t, thousand.liveBytes, float64(128<<10))
}

func BenchmarkNodes(b *testing.B) {
	for _, nodes := range []int{100, 1000} {
		b.Run(fmt.Sprint(nodes), func(b *testing.B) {
			var sum footprint
			for b.Loop() {
				f := attachMany(b, nodes)
				sum.nanoseconds += f.nanoseconds
				sum.liveBytes += f.liveBytes
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(sum.nanoseconds/float64(b.N), "ns/node")
			b.ReportMetric(sum.liveBytes/float64(b.N), "B/node")
		})
	}
}

// BenchmarkStream has four tasks write 80-byte lines to their pipes, 500 at a
// time. Each operation is one such write by every task.
func BenchmarkStream(b *testing.B) {
	const tasks = 4
	block := []byte(strings.Repeat(strings.Repeat("x", 79)+"\n", 500))
	produce := func(b *testing.B, pipe *os.File) {
		for range b.N {
			if _, err := pipe.Write(block); err != nil {
				b.Error(err)
			}
		}
	}
	begin := func(b *testing.B) *os.File {
		null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
		require.NoError(b, err)
		b.Cleanup(func() { null.Close() })
		b.SetBytes(int64(tasks * len(block)))
		b.ReportAllocs()
		b.ResetTimer()
		return null
	}

	b.Run("jobstep", func(b *testing.B) {
		h := newHost(b, native.ServerConfig{}, native.StepConfig{TaskIDs: []int{0, 1, 2, 3}, AllowLossless: true})
		var puppets [tasks]puppet
		for id := range puppets {
			puppets[id] = h.puppet(id, nil)
		}
		v := attachTo(b, native.Config{Lossless: true}, attach.Config{}, h)
		out := &counter{w: begin(b)}
		var producers sync.WaitGroup
		for _, p := range puppets {
			producers.Go(func() { produce(b, p.File); p.exit(b) })
		}
		result, err := v.Copy(b.Context(), attach.CopyConfig{Stdout: out, Label: true})
		producers.Wait()
		require.NoError(b, err)
		require.NoError(b, result.Err())
		require.Equal(b, b.N*tasks*500*len("0: ")+b.N*tasks*len(block), out.n)
	})

	// The rival copies the same pipes into one Unix socket, and that to the output.
	b.Run("io.Copy", func(b *testing.B) {
		listener, err := net.Listen("unix", socketDir(b)+"/s")
		require.NoError(b, err)
		defer listener.Close()
		near, err := net.Dial("unix", listener.Addr().String())
		require.NoError(b, err)
		far, err := listener.Accept()
		require.NoError(b, err)
		defer far.Close()
		out := &counter{w: begin(b)}
		var relays sync.WaitGroup
		for range tasks {
			r, w, err := os.Pipe()
			require.NoError(b, err)
			relays.Go(func() { produce(b, w); w.Close() })
			relays.Go(func() {
				defer r.Close()
				_, err := io.Copy(near, r)
				assert.NoError(b, err)
			})
		}
		go func() { relays.Wait(); near.Close() }()
		_, err = io.Copy(out, far)
		require.NoError(b, err)
		require.Equal(b, b.N*tasks*len(block), out.n)
	})
}

type counter struct {
	w io.Writer
	n int
}

func (c *counter) Write(p []byte) (int, error) {
	c.n += len(p)
	return c.w.Write(p)
}
