package spawn

import (
	"encoding/json"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A fork, even one that fails, write-protects every page of the caller.
func TestProbingForClone3DoesNotFork(t *testing.T) {
	const pages = 1024
	memory, err := unix.Mmap(-1, 0, pages*os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(memory)) }()
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // fails on a kernel that has none
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	faultsOfWriting := func() int {
		var before, after unix.Rusage
		require.NoError(t, unix.Getrusage(unix.RUSAGE_THREAD, &before))
		clear(memory)
		require.NoError(t, unix.Getrusage(unix.RUSAGE_THREAD, &after))
		return int(after.Minflt - before.Minflt)
	}

	faultsOfWriting()
	CanCloneInto()
	assert.Less(t, faultsOfWriting(), pages/2)
}

func TestOnlyAThreadThatBoundItselfPassesThatOn(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own, err := affinityOf(thisThread)
	require.NoError(t, err)
	assert.False(t, isBindingOfThread(own))
	assert.True(t, isBindingOfThread(maskOf([]int{MaxCPUs - 1})))
	assert.False(t, hasOwnNamespaces())
}

func TestPrefetchReadsNothingButPrograms(t *testing.T) {
	pipe := t.TempDir() + "/pipe"
	require.NoError(t, unix.Mkfifo(pipe, 0o755))
	writer, err := os.OpenFile(pipe, os.O_RDWR, 0)
	require.NoError(t, err)
	defer writer.Close()
	_, err = writer.WriteString("#!/bin/sh\n")
	require.NoError(t, err)

	head, err := readHead(pipe)
	require.NoError(t, err)
	assert.Empty(t, head)
}

func TestAPlacementOfThisReleaseStillReads(t *testing.T) {
	const stored = `{"cgroups":[{"dir":"/m/t","mount":"/m","root":"/","options":["memory"]},{"dir":"/u/t","mount":"/u","root":"/","v2":true}],"oom_score":5,"env":["A=b"]}`
	var p Placement
	require.NoError(t, json.Unmarshal([]byte(stored), &p))
	assert.Equal(t, Placement{
		Cgroups:  []Cgroup{{Dir: "/m/t", Mount: "/m", Root: "/", Options: []string{"memory"}}, {Dir: "/u/t", Mount: "/u", Root: "/", V2: true}},
		OOMScore: 5, Env: []string{"A=b"},
	}, p)
}

// BenchmarkStart reports the parent's CPU time for one command, without cgroups.
func BenchmarkStart(b *testing.B) {
	used := func() int64 {
		var usage unix.Rusage
		require.NoError(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return usage.Utime.Nano() + usage.Stime.Nano()
	}
	run := func(name string, start func(*exec.Cmd) error) {
		b.Run(name, func(b *testing.B) {
			before := used()
			for b.Loop() {
				cmd := exec.Command("/bin/true")
				require.NoError(b, start(cmd))
				require.NoError(b, cmd.Wait())
			}
			b.ReportMetric(float64(used()-before)/float64(b.N), "cpu-ns/op")
		})
	}
	run("jobstep", func(cmd *exec.Cmd) error {
		return WhenReadable(b.Context(), cmd, func(cmd *exec.Cmd) error { return Start(cmd, Placement{}) })
	})
	run("exec", (*exec.Cmd).Start)
}
