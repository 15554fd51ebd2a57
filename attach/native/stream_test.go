package native_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/native"
	"github.com/jobstep/jobstep/internal/testkit/testbuf"
)

func random(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

func TestStreamsAreExactForViewersAndManager(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	j := h.sh(0, `read go; head -c 3000000 /dev/urandom; head -c 100000 /dev/urandom >&2; exit 7`)
	first, second := watch(t, h), watch(t, h)
	first.send(t, "\n")
	j.wait(t)
	require.Equal(t, 3000000, j.stdout.Len())
	require.Equal(t, 100000, j.stderr.Len())
	for _, v := range []*viewer{first, second} {
		require.NoError(t, v.wait(t).Err())
		require.Equal(t, 7, v.result.ExitCode())
		same(t, j.stdout.String(), v.stdout.String())
		same(t, j.stderr.String(), v.stderr.String())
	}
	require.NoError(t, h.server.Shutdown(t.Context()))
}

func TestSeveralNodes(t *testing.T) {
	t.Parallel()
	a := newHost(t, native.ServerConfig{Node: "n1"}, native.StepConfig{TaskIDs: []int{2, 0}})
	b := newHost(t, native.ServerConfig{Node: "n2"}, native.StepConfig{TaskIDs: []int{1}})
	jobs := []*job{a.sh(0, `sed s/^/0/`), b.sh(1, `sed s/^/1/; kill -SEGV $$`), a.sh(2, `sed s/^/2/; echo e >&2`)}

	backend, err := native.NewBackend(native.Config{Addresses: []string{a.addr, b.addr, a.addr}})
	require.NoError(t, err)
	layout, err := backend.Layout(t.Context(), stepID)
	require.NoError(t, err)
	require.Equal(t, attach.Layout{
		Hostlist: "n[1-2]", Nodes: []attach.Node{{Name: "n1", TaskIDs: []int{0, 2}}, {Name: "n2", TaskIDs: []int{1}}},
	}, layout)

	some := attachTo(t, native.Config{}, attach.Config{Stdin: attach.TaskIDs(1, 2), Stdout: attach.TaskIDs(2), Stderr: attach.TaskIDs()}, a, b).start()
	require.Equal(t, attach.Process{Task: attach.Task{Node: 1, ID: 1}, Host: "n2", PID: jobs[1].pid, Executable: "/bin/sh"}, some.Processes()[1])
	some.send(t, "x\n")
	require.NoError(t, some.CloseInput(t.Context()))
	jobs[1].wait(t)
	jobs[2].wait(t)
	all := watch(t, a, b)
	all.send(t, "y\n")
	require.NoError(t, all.CloseInput(t.Context()))

	require.Equal(t, 139, all.wait(t).ExitCode())
	require.ElementsMatch(t, []string{"0y", "1x", "2x"}, strings.Fields(all.stdout.String()))
	require.NoError(t, some.wait(t).Err())
	require.Equal(t, "2x\n", some.stdout.String())
	require.Empty(t, some.stderr.String())
}

func TestLateViewerGetsReplayAndStatus(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{ReplaySize: 20})
	j := h.sh(0, `seq 100000; exit 5`)
	j.wait(t)
	v := watch(t, h)
	require.NoError(t, v.wait(t).Err())
	require.Equal(t, 5, v.result.ExitCode())
	require.Equal(t, "99998\n99999\n100000\n", v.stdout.String())
	require.Equal(t, attach.Event{Kind: attach.Gap, Stream: attach.Stdout, Missed: int64(j.stdout.Len() - 19), BeforeAttach: true}, v.notices[0])
}

func TestStalledViewerSlowsNobodyAndLearnsWhatItMissed(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{BufferSize: 200_000, AllowLossless: true})
	p := h.puppet(0, nil)
	stalled := attachTo(t, native.Config{}, attach.Config{}, h)
	lossless := attachTo(t, native.Config{Lossless: true}, attach.Config{}, h).start()
	data := random(8 << 20)
	_, err := p.Write(data)
	require.NoError(t, err)
	p.exit(t)
	require.NoError(t, lossless.wait(t).Err())
	same(t, string(data), lossless.stdout.String())

	at := 0
	result, err := stalled.Events(t.Context(), func(e attach.Event) {
		assert.True(t, bytes.HasPrefix(data[at:], e.Data), "at offset %d", at)
		at += len(e.Data) + int(e.Missed)
	})
	require.NoError(t, err)
	require.Equal(t, len(data), at)
	require.ErrorIs(t, result.Err(), attach.ErrMissedOutput)
}

func TestStalledViewerLearnsTheEndAfterTheServerHasGone(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{Linger: time.Millisecond}, native.StepConfig{})
	j := h.sh(0, `read go; head -c 5000000 /dev/zero; exit 3`)
	v := attachTo(t, native.Config{}, attach.Config{}, h)
	v.send(t, "\n")
	j.wait(t)
	require.NoError(t, h.server.Shutdown(t.Context()))
	result := v.start().wait(t)
	require.Empty(t, result.Lost)
	require.Equal(t, 3, result.ExitCode())
	require.EqualValues(t, 5000000, int64(v.stdout.Len())+result.Missed)
}

func TestLosslessViewerHoldsTheJobUntilItReadsOrLeaves(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{Linger: time.Millisecond}, native.StepConfig{BufferSize: 8192, AllowLossless: true})
	j := h.sh(0, `read go; head -c 3000000 /dev/urandom`)
	reader := attachTo(t, native.Config{Lossless: true}, attach.Config{}, h)
	leaver := attachTo(t, native.Config{Lossless: true}, attach.Config{}, h)
	reader.start().send(t, "\n")
	shutdown := make(chan error)
	go func() { shutdown <- h.server.Shutdown(t.Context()) }()
	eventually(t, func() bool { return reader.stdout.Len() > 8192 })
	require.Less(t, j.stdout.Len(), 3000000)
	require.NoError(t, leaver.Close())
	require.NoError(t, <-shutdown)
	require.NoError(t, reader.wait(t).Err())
	same(t, j.stdout.String(), reader.stdout.String())
}

func TestDetachingLeavesStdinOpen(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	j := h.sh(0, `cat`)
	for _, word := range []string{"one ", "two "} {
		v := watch(t, h)
		v.send(t, word)
		require.NoError(t, v.Close())
		<-v.done
		require.ErrorIs(t, v.err, fs.ErrClosed)
		j.stdout.Await(t, word)
	}
	require.NoError(t, j.WriteInput(t.Context(), []byte("manager")))
	require.NoError(t, j.CloseInput(t.Context()))
	require.NoError(t, j.CloseInput(t.Context()))
	j.wait(t)
	require.Equal(t, "one two manager", j.stdout.String())
}

func TestInputWaitsForTheTaskWhileSignalsPass(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	j := h.sh(0, `exec sleep 600`)
	v := watch(t, h)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, v.WriteInput(ctx, make([]byte, 4<<20)), context.DeadlineExceeded)
	require.ErrorIs(t, v.Resize(t.Context(), attach.WindowSize{Rows: 1, Columns: 1}), attach.ErrNoTerminal)
	require.ErrorIs(t, j.Resize(attach.WindowSize{}), attach.ErrNoTerminal)
	require.ErrorContains(t, v.Signal(t.Context(), 265), "no signal 265")
	require.NoError(t, v.Signal(t.Context(), syscall.SIGTERM))
	require.Equal(t, 143, v.wait(t).ExitCode())
	v.send(t, strings.Repeat("dropped", 1<<20))
}

func TestTerminal(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	j := h.run(0, native.TaskConfig{Terminal: true}, `stty -echo size </dev/tty; read go; stty size >&2; cat; echo .`)
	v := watch(t, h)
	v.stdout.Await(t, "24 80")
	require.NoError(t, v.Resize(t.Context(), attach.WindowSize{Rows: 50, Columns: 132}))
	v.send(t, "\runfinished")
	require.NoError(t, v.CloseInput(t.Context()))
	require.NoError(t, v.wait(t).Err())
	require.Equal(t, "24 80\r\n50 132\r\nunfinished.\r\n", v.stdout.String())
	require.Equal(t, v.stdout.String(), j.stdout.String())
}

func TestTerminalIsReadAfterTheTaskClosedItOnce(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	j := h.run(0, native.TaskConfig{Terminal: true}, `exec </dev/null >/dev/null 2>&1; sleep 0.3; head -c 1000000 /dev/zero >/dev/tty`)
	j.wait(t)
	require.Equal(t, 1000000, j.stdout.Len())
}

func TestChildLeftBehindDoesNotWithholdTheExit(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	var managerCopy testbuf.Buffer
	p := h.puppet(0, &managerCopy)
	v := watch(t, h)
	_, err := p.WriteString("task\n")
	require.NoError(t, err)
	require.NoError(t, p.task.Exited(t.Context(), success))
	require.NoError(t, v.wait(t).Err())
	require.Equal(t, "task\n", v.stdout.String())
	_, err = p.WriteString("child\n")
	require.NoError(t, err)
	require.NoError(t, h.step.Close())
	require.Equal(t, "task\nchild\n", managerCopy.String())
}

// A hungFile takes no write until it is mended.
type hungFile struct {
	testbuf.Buffer
	mended chan struct{}
}

func (f *hungFile) Write(p []byte) (int, error) {
	<-f.mended
	return f.Buffer.Write(p)
}

func (f *hungFile) mend() { close(f.mended) }

func TestSlowManagerLosesNothing(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	managerCopy := &hungFile{mended: make(chan struct{})}
	p := h.puppet(0, managerCopy)
	data := random(60_000)
	_, err := p.Write(data)
	require.NoError(t, err)
	p.Close()
	time.AfterFunc(1500*time.Millisecond, managerCopy.mend) // longer than Exited waits for children
	require.NoError(t, p.task.Exited(t.Context(), success))
	same(t, string(data), managerCopy.String())
}

func TestShutdownGivesUpOnAHungWriter(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	managerCopy := &hungFile{mended: make(chan struct{})}
	_, err := h.puppet(0, managerCopy).WriteString("late")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, h.step.Shutdown(ctx), context.Canceled)
	require.NoError(t, h.step.Close())

	successor, err := h.server.AddStep(stepID, native.StepConfig{TaskIDs: []int{0}})
	require.NoError(t, err)
	managerCopy.mend()
	managerCopy.Await(t, "late")
	v := watch(t, h)
	require.NoError(t, successor.Shutdown(t.Context()))
	require.ErrorIs(t, v.wait(t).Err(), attach.ErrUnknownStatus)
}

func TestFailingManagerWriterSparesTheJob(t *testing.T) {
	t.Parallel()
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	p := h.puppet(0, full)
	v := watch(t, h)
	_, err = p.Write(make([]byte, 1<<20))
	require.NoError(t, err)
	p.Close()
	require.ErrorIs(t, p.task.Exited(t.Context(), success), syscall.ENOSPC)
	v.wait(t)
	require.Equal(t, 1<<20, v.stdout.Len())
}

func TestOnlyAClosedPipeOfTheManagersEndsTheTask(t *testing.T) {
	t.Parallel()
	r, closedFile, err := os.Pipe()
	require.NoError(t, err)
	r.Close()
	defer closedFile.Close()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{TaskIDs: []int{0, 1}})
	_, err = h.puppet(0, closedFile).Write(make([]byte, 1<<20))
	require.ErrorIs(t, err, syscall.EPIPE)

	p := h.puppet(1, struct{ io.Writer }{closedFile})
	_, err = p.Write(make([]byte, 1<<20))
	require.NoError(t, err)
	p.Close()
	require.ErrorIs(t, p.task.Exited(t.Context(), success), syscall.EPIPE)
}

func TestTasksThatStartLateOrNever(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{TaskIDs: []int{0, 1, 2}})
	v := watch(t, h)
	require.Empty(t, v.Processes())
	v.send(t, "early\n")
	late := h.sh(0, `head -n 1`)
	cmd := exec.Command("/no/such/program")
	task, err := h.step.Connect(1, cmd, native.TaskConfig{})
	require.NoError(t, err)
	require.Error(t, cmd.Start())
	require.NoError(t, task.Exited(t.Context(), attach.Status{Known: true, Code: 127}))
	require.NoError(t, h.server.Shutdown(t.Context()))

	require.EqualError(t, v.wait(t).Err(), "attach: exit status unknown for task 2")
	require.Equal(t, 127, v.result.ExitCode())
	require.Equal(t, "early\n", v.stdout.String())
	require.Equal(t, late.pid, v.Processes()[0].PID)
}

func TestClosingARunningStepIsTold(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{Node: "n1"}, native.StepConfig{})
	p := h.puppet(0, nil)
	v := watch(t, h)
	_, err := p.WriteString("x")
	require.NoError(t, err)
	v.stdout.Await(t, "x")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, h.step.Shutdown(ctx), context.Canceled)
	require.ErrorIs(t, v.wait(t).Err(), attach.ErrNotRunning)
	require.Equal(t, "n1", v.result.Lost[0].Name)
	require.ErrorIs(t, p.task.WriteInput(t.Context(), []byte("x")), fs.ErrClosed)
	_, err = dial(t, native.Config{}, attach.Config{}, h)
	require.ErrorIs(t, err, attach.ErrNoStep)
}

func TestViewersComeAndGoWithoutLeaks(t *testing.T) {
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	before := descriptors()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{TaskIDs: []int{0, 1}, AllowLossless: true})
	jobs := []*job{h.sh(0, `cat`), h.run(1, native.TaskConfig{Terminal: true}, `cat`)}
	var viewers sync.WaitGroup
	for i := range 8 {
		viewers.Go(func() {
			for range 25 {
				if session, err := dial(t, native.Config{Lossless: i%2 == 0}, attach.Config{}, h); err == nil {
					assert.NoError(t, session.WriteInput(t.Context(), []byte(strconv.Itoa(i)+"\n")))
					assert.NoError(t, session.Close())
				} else {
					assert.ErrorContains(t, err, "limit of 64 viewers")
				}
			}
		})
	}
	viewers.Wait()
	require.NoError(t, h.server.Close())
	for _, j := range jobs {
		j.wait(t)
	}
	require.LessOrEqual(t, descriptors(), before)
	require.NoFileExists(t, strings.TrimPrefix(h.addr, "unix:"))
}
