package cgroupacct_test

import (
	"cmp"
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/internal/cgroupfs"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
	"github.com/opencontainers/cgroups/fs2"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// ownMemoryCgroup returns this process's memory cgroup, which is only read, and
// those files of it that a sample needs.
func ownMemoryCgroup(b *testing.B) (own cgroupfs.Cgroup, paths []string) {
	sys := cgroupfs.Host{}
	mounts, err := cgroupfs.ReadMounts(sys)
	require.NoError(b, err)
	h := cmp.Or(mounts.V1(sys, "memory"), mounts.V2(sys))
	if h == nil {
		b.Skip("no memory cgroup is mounted")
	}
	own, err = h.Own(sys)
	require.NoError(b, err)
	for _, name := range []string{
		"memory.stat", "memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control",
		"memory.current", "memory.peak", "memory.events", "memory.swap.current",
	} {
		if _, err := os.Stat(own.File(name)); err == nil {
			paths = append(paths, own.File(name))
		}
	}
	if len(paths) < 3 {
		b.Skipf("%s has no memory accounting", own.Dir)
	}
	if own.V2 {
		paths = append(paths, own.File("cpu.stat"))
	}
	return own, paths
}

func BenchmarkSample(b *testing.B) {
	own, paths := ownMemoryCgroup(b)
	run := func(name string, sample func() error) {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			require.NoError(b, sample())
			for b.Loop() {
				if err := sample(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}

	reader := openReader(b, own.Dir)
	var usage jobstep.Usage
	run("jobstep", func() error { return reader.Sample(&usage) })

	var descriptors []int
	for _, path := range paths {
		f, err := os.Open(path)
		require.NoError(b, err)
		defer f.Close()
		descriptors = append(descriptors, int(f.Fd()))
	}
	buffer := make([]byte, 4096)
	run("floor", func() error {
		for _, fd := range descriptors {
			if _, err := unix.Pread(fd, buffer, 0); err != nil {
				return err
			}
		}
		return nil
	})

	run("opencontainers", func() error {
		if !own.V2 {
			return new(fs.MemoryGroup).GetStats(own.Dir, cgroups.NewStats())
		}
		manager, err := fs2.NewManager(&cgroups.Cgroup{}, own.Dir)
		if err == nil {
			_, err = manager.Stats(&cgroups.StatsOptions{Controllers: cgroups.Memory})
		}
		return err
	})
}

// BenchmarkManyTasks samples every task of a node under a limit of 1,024 open
// files. It writes cgroups, so it runs only in the kernel lab.
func BenchmarkManyTasks(b *testing.B) {
	if os.Getenv("KERNEL_LAB") == "" {
		b.Skip("needs internal/lab/kernel-test")
	}
	require.NoError(b, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1024, Max: 1024}))
	for _, tasks := range []int{1000, 10000} {
		b.Run(fmt.Sprint(tasks), func(b *testing.B) {
			node, steps := recoveredSteps(b, tasks/100, 100)
			var usage jobstep.Usage
			for b.Loop() {
				for task := range tasks {
					require.NoError(b, steps[task/100].Sample(task%100, &usage))
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*tasks), "ns/task")
			for _, step := range steps {
				require.NoError(b, step.Remove(b.Context()))
			}
			require.NoError(b, node.Close())
		})
	}
}
