package fsacct_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/fsacct"
	"github.com/jobstep/jobstep/fsacct/fsaccttest"
)

// BenchmarkLustre takes one whole sample of three busy mounts, the check for new
// mounts included. Two thirds of jobstep's time is in system calls.
func BenchmarkLustre(b *testing.B) {
	tree := fsaccttest.NewLustre(b, "2.17")
	for _, name := range []string{"home", "scratch", "work"} {
		m := tree.Mount(name)
		m.Add(fsacct.Counters{Reads: 449131, ReadBytes: 101262334767, Writes: 201770, WriteBytes: 236938468092})
		m.AddMetadata(fsacct.Metadata{Opens: 35955, Stats: 35955, Removes: 17977, NameChanges: 17987})
	}
	const want uint64 = 3 * 236938468092
	llite := filepath.Join(tree.Root(), debugfsDir)

	b.Run("jobstep", func(b *testing.B) {
		g := openLustre(b, tree.Config())
		var usage jobstep.Usage
		ctx := b.Context()
		b.ReportAllocs()
		for b.Loop() {
			if err := g.Gather(ctx, jobstep.Target{}, &usage); err != nil {
				b.Fatal(err)
			}
		}
		written, _ := usage.Get(lustre.WriteBytes)
		require.EqualValues(b, want, written)
	})

	// floor only lists one held directory and reads the held files. It would miss
	// a file that was replaced, and the other location.
	b.Run("floor", func(b *testing.B) {
		must := func(n int, err error) int {
			if err != nil {
				b.Fatal(err)
			}
			return n
		}
		hold := func(path string) int {
			fd := must(unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0))
			b.Cleanup(func() { must(0, unix.Close(fd)) })
			return fd
		}
		entries, err := os.ReadDir(llite)
		require.NoError(b, err)
		dir, buf := hold(llite), make([]byte, 4096)
		var files []int
		for _, e := range entries {
			files = append(files, hold(filepath.Join(llite, e.Name(), "stats")))
		}
		b.ReportAllocs()
		for b.Loop() {
			_, err := unix.Seek(dir, 0, io.SeekStart)
			for n := must(1, err); n > 0; {
				n = must(unix.Getdents(dir, buf))
			}
			for _, fd := range files {
				must(unix.Pread(fd, buf, 0))
			}
		}
	})

	b.Run("plain", func(b *testing.B) {
		var total fsacct.Counters
		b.ReportAllocs()
		for b.Loop() {
			var err error
			if total, err = readPlainly(llite); err != nil {
				b.Fatal(err)
			}
		}
		require.EqualValues(b, want, total.WriteBytes)
	})
}

// BenchmarkTargets shows what each OST of a mount adds to a sample.
func BenchmarkTargets(b *testing.B) {
	const targets = 1000
	root := b.TempDir()
	stats, err := os.ReadFile("testdata/lustre-2.17/stats-of-an-ost")
	require.NoError(b, err)
	put(b, root, statsFile, header)
	for i := range targets {
		put(b, root, strings.Replace(ostStats, "OST0000", fmt.Sprintf("OST%04x", i), 1), string(stats))
	}
	g := openLustre(b, fsacct.Config{Root: root})
	var usage jobstep.Usage
	for b.Loop() {
		require.NoError(b, g.Gather(b.Context(), jobstep.Target{}, &usage))
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*targets), "ns/target")
}

// readPlainly is the obvious reader: ReadDir, ReadFile and Fields.
func readPlainly(llite string) (total fsacct.Counters, err error) {
	entries, err := os.ReadDir(llite)
	if err != nil {
		return total, err
	}
	for _, e := range entries {
		text, err := os.ReadFile(filepath.Join(llite, e.Name(), "stats"))
		if err != nil {
			return total, err
		}
		for line := range strings.Lines(string(text)) {
			fields := strings.Fields(line)
			if len(fields) < 7 || (fields[0] != "read_bytes" && fields[0] != "write_bytes") {
				continue
			}
			count, _ := strconv.ParseUint(fields[1], 10, 64)
			sum, _ := strconv.ParseUint(fields[6], 10, 64)
			if fields[0] == "read_bytes" {
				total.Reads, total.ReadBytes = total.Reads+count, total.ReadBytes+sum
			} else {
				total.Writes, total.WriteBytes = total.Writes+count, total.WriteBytes+sum
			}
		}
	}
	return total, nil
}
