package probes

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// writeToNFS makes one call in each thread, which sleeps until the server answers.
func writeToNFS(t *testing.T, threads int) {
	var writers sync.WaitGroup
	for i := range threads {
		writers.Go(func() {
			file, err := os.OpenFile(fmt.Sprint("/mnt/v3/", i), os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o644)
			if assert.NoError(t, err) {
				_, err = file.WriteString("data")
				assert.NoError(t, errors.Join(err, file.Close()))
			}
		})
	}
	writers.Wait()
}

// Each case breaks the counting of this process in one way, on the real kernel.
func TestKernelNoticesEveryLoss(t *testing.T) {
	if os.Getenv("KERNEL_LAB_NFS") == "" || os.Getenv("KERNEL_LAB") != "v2" {
		t.Skip("needs kernel-lab --nfs on v2")
	}
	node, err := Open(t.Context())
	require.NoError(t, err)
	write := &functions[slices.IndexFunc(functions, func(f function) bool { return f.symbol == "nfs_file_write" })]
	entry, leave := probe{onEntry, *write}, probe{onReturn, *write}

	// replace puts another kprobe or program in the place of a probe's own.
	replace := func(t *testing.T, s *set, p probe, definition string, spec *ebpf.ProgramSpec) {
		lock, err := lockNode(t.Context())
		require.NoError(t, err)
		defer lock.unlock()
		require.NoError(t, errors.Join(os.Remove(s.path(p.name())), lock.deleteDetachedEvent(t.Context(), s.event(p))))
		_, err = fmt.Fprintf(lock.events, "%s:%s/%s %s\n", definition, eventGroup, s.event(p), p.target())
		require.NoError(t, err)
		program, err := ebpf.NewProgram(spec)
		require.NoError(t, err)
		require.NoError(t, errors.Join(attachAndPin(s.event(p), program, s.path(p.name())), program.Close()))
		t.Cleanup(func() { assert.NoError(t, os.Remove(s.path(p.name()))) }) // the next step puts it right
	}

	require.NoError(t, mountIfAbsent("debugfs", unix.DEBUGFS_MAGIC, "/sys/kernel/debug", ""))
	switchOff := func(path string) func(*testing.T, *set) {
		return func(t *testing.T, s *set) {
			require.NoError(t, os.WriteFile(path, []byte("0"), 0))
			t.Cleanup(func() { assert.NoError(t, os.WriteFile(path, []byte("1"), 0)) })
			runs := s.runs(NFS)
			writeToNFS(t, 1)
			require.Equal(t, runs, s.runs(NFS), "the probes still fire")
		}
	}

	for i, c := range []struct {
		name    string
		threads int
		spoil   func(t *testing.T, s *set)
		want    []Cause
	}{
		{"nothing", 8, func(*testing.T, *set) {}, nil},
		{"totals is full", 1, func(t *testing.T, s *set) {
			keys := make([]rowKey, maxRows)
			for i := range keys {
				keys[i].Task = uint64(i)
			}
			_, err := s.maps.totals.BatchUpdate(keys, make([]row, maxRows), nil)
			require.NoError(t, err)
			t.Cleanup(func() { _, _ = s.maps.totals.BatchDelete(keys, nil) })
		}, []Cause{CallDropped}},
		{"calls is full", 1, func(t *testing.T, s *set) {
			keys := make([]uint64, maxNotes)
			for i := range keys {
				keys[i] = uint64(i)<<32 | 99
			}
			_, err := s.maps.calls.BatchUpdate(keys, make([]note, maxNotes), nil)
			require.NoError(t, err)
			listed, err := s.maps.calls.list()
			require.NoError(t, err)
			require.Equal(t, maxNotes, len(listed))
			writeToNFS(t, 1)
			_, err = s.maps.calls.BatchDelete(keys, nil)
			require.NoError(t, err)
		}, []Cause{CallDropped}},
		{"programs are skipped", 1, func(t *testing.T, s *set) {
			replace(t, s, entry, "p", trialProgram())
			writeToNFS(t, 16) // the new event's hits must pass the old one's
		}, []Cause{ProbeMissed}},
		{"too many threads sleep", 16, func(t *testing.T, s *set) {
			replace(t, s, leave, "r1", probeProgram(leave, s.place, node.kernel, &s.maps))
		}, []Cause{ProbeMissed, CallUnfinished}},
		{"ftrace is off", 1, switchOff(ftraceSwitch), []Cause{ProbesOff}},
		{"kprobes are off", 1, switchOff(kprobesSwitch), []Cause{ProbesOff}},
		{"a pin is removed", 0, func(t *testing.T, s *set) {
			require.NoError(t, os.Remove(s.path(entry.name())))
		}, []Cause{ProbeAbsent}},
	} {
		dir := fmt.Sprint("/sys/fs/cgroup/step_", i)
		require.NoError(t, os.MkdirAll(dir+"/task_0", 0o755))
		require.NoError(t, os.WriteFile(dir+"/task_0/cgroup.procs", []byte("0"), 0))
		step, _, err := node.Count(t.Context(), dir, false)
		require.NoError(t, err)
		t.Run(c.name, func(t *testing.T) {
			c.spoil(t, step.set)
			writeToNFS(t, c.threads)
			status, err := step.Check(t.Context(), true)
			require.NoError(t, err)
			assert.Subset(t, status[NFS].Causes, c.want)
			assert.Equal(t, c.want == nil, status[NFS].Causes == nil)
			assert.Equal(t, Status{}, status[Lustre])
		})
		require.NoError(t, step.Release(t.Context()))
	}

	t.Run("a module lacks the functions", func(t *testing.T) {
		write.symbol = "nfs_no_such_function"
		defer func() { write.symbol = entry.symbol }()
		for _, s := range node.sets {
			s.maps.tallies.cell(0, examinedTally(NFS)).Store(0) // as if it had just been loaded
			causes, err := s.examineModule(t.Context(), NFS, node.kernel)
			require.NoError(t, err)
			assert.Equal(t, []Cause{ProbeAbsent}, causes)

			write.renamed = entry.symbol
			causes, err = s.examineModule(t.Context(), NFS, node.kernel)
			write.renamed = ""
			require.NoError(t, err)
			assert.Empty(t, causes, "it has the function under its later name")
		}
	})

	// NFS stands in for Lustre.
	t.Run("sendfile may pass the probes", func(t *testing.T) {
		symbols, err := os.ReadFile("/proc/kallsyms")
		require.NoError(t, err)
		require.Equal(t, bytes.Contains(symbols, []byte(" filemap_splice_read\n")), node.kernel.splicesFromCache)
		defer delete(spliceFunctions, NFS)
		for _, c := range []struct {
			splicesFromCache bool
			symbol           string
			want             []Cause
		}{
			{false, "nfs_no_such_function", nil},
			{true, "nfs_file_mmap", nil},
			{true, "nfs_no_such_function", []Cause{SpliceUnseen}},
		} {
			spliceFunctions[NFS] = c.symbol
			step, _, err := node.Count(t.Context(), "/sys/fs/cgroup/step_0", false)
			require.NoError(t, err)
			step.kernel = &kernelLayout{splicesFromCache: c.splicesFromCache}
			status, err := step.Check(t.Context(), false)
			require.NoError(t, errors.Join(err, step.Release(t.Context())))
			assert.Equal(t, c.want, status[NFS].Causes, "%+v", c)
		}
	})

	t.Run("a cgroup's ancestors are hidden", func(t *testing.T) {
		dir := t.TempDir()
		require.NoError(t, unix.Mount("/sys/fs/cgroup/step_0", dir, "", unix.MS_BIND, ""))
		_, _, err := node.Count(t.Context(), filepath.Join(dir, "task_0"), false)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		require.NoError(t, unix.Unmount(dir, 0))
	})

	require.NoError(t, node.Close(t.Context()))
	assert.NoDirExists(t, pinDir)
}
