package keeper

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type goldenFrame struct {
	kind    frameType
	payload []byte
}

func (g goldenFrame) writeTo(f *framer) error {
	return f.write(g.kind, append(make([]byte, frameHeaderSize), g.payload...))
}

func goldenFrames(t testing.TB) (frames []goldenFrame) {
	text, err := os.ReadFile("testdata/golden/protocol-v1.txt")
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		frame := goldenFrame{frameType(line[0]), []byte(strings.TrimSpace(line[1:]))}
		if frame.kind == frameOutput {
			frame.payload, err = hex.DecodeString(strings.ReplaceAll(string(frame.payload), " ", ""))
			require.NoError(t, err)
		}
		if frame.kind != '#' {
			frames = append(frames, frame)
		}
	}
	return frames
}

// The golden file plays a keeper of the first release, which this one must take over.
func TestClientSpeaksVersion1(t *testing.T) {
	ours, theirs := net.Pipe()
	go func() {
		defer theirs.Close()
		keeper := &framer{conn: theirs}
		for _, frame := range goldenFrames(t) {
			if frame.kind != frameRequest {
				assert.NoError(t, frame.writeTo(keeper))
				continue
			}
			_, payload, err := keeper.read()
			assert.NoError(t, err)
			assert.JSONEq(t, string(frame.payload), string(payload))
		}
	}()
	var task TaskState
	var step StepState
	var chunk Chunk
	c := NewClient(ours, Follower{
		Task: func(t TaskState) { task = t },
		Step: func(s StepState) { step = s },
		Output: func(c Chunk) {
			chunk, chunk.Data = c, bytes.Clone(c.Data)
		},
	})
	ctx := t.Context()

	pid, err := c.Lead(ctx)
	require.NoError(t, err)
	assert.Equal(t, 4000, pid)
	require.NoError(t, c.Setup(ctx, &Plan{
		UID: 1000, GID: 1001, Groups: []uint32{1002},
		Common: TaskPlan{Command: []Text{Text("cat")}, Env: []Text{Text("A=\xff")}, Dir: Text("/tmp")},
		Tasks: []TaskPlan{
			{3, []Text{Text("/bin/cat")}, []Text{Text("B=1")}, Text("/"), Text("in"), Text("out"), Text("err")},
			{Task: 4},
		},
		OpenStdin: true, Terminal: true, Rows: 50, Columns: 132, BufferSize: 16384, Time: time.Hour, Grace: 30 * time.Second,
	}))
	const below = "/jobstep/uid_1000/job_7/step_0/task_3"
	pid, err = c.Start(ctx, 3, launch.Placement{OOMScore: 5, Env: []string{"JOBSTEP_TRACK=x"}, Cgroups: []launch.Cgroup{
		{Dir: "/sys/fs/cgroup/memory" + below, Mount: "/sys/fs/cgroup/memory", Root: "/", Options: []string{"rw", "memory"}},
		{Dir: "/sys/fs/cgroup/unified" + below, Mount: "/sys/fs/cgroup/unified", Root: "/", V2: true},
	}}, true)
	require.NoError(t, err)
	assert.Equal(t, 4001, pid)
	_, err = c.Start(ctx, 4, launch.Placement{}, false)
	_, cannotRun := errors.AsType[*exec.Error](err)
	assert.True(t, cannotRun && errors.Is(err, fs.ErrPermission), err)
	require.NoError(t, errors.Join(
		c.Launched(ctx), c.WriteInput(ctx, 3, []byte("hi\n")), c.CloseInput(ctx, 3), c.Resize(ctx, 3, 10, 20), c.Suspend(ctx, true), c.Pace(true)))
	why := Stop{"cancelled", "by the user"}
	running, err := c.Stop(ctx, why, syscall.SIGTERM, time.Second)
	require.NoError(t, errors.Join(err, c.Signalled(), c.Exit(ctx)))
	<-c.Done()

	const end = 1772366430000000000
	usage := launch.Rusage{Counters: launch.Counters{User: 1000, System: 2000, MajorFaults: 3}, Peak: 4096}
	assert.True(t, running)
	assert.Equal(t, Chunk{3, 1, 5, []byte("hi\n")}, chunk)
	assert.Equal(t, TaskState{3, launch.Process{Pid: 4001, Birth: 77}, Text("/bin/cat"), &Exit{"", 9, usage}, end, 6}, task)
	assert.Equal(t, StepState{true, true, why, true, end - 10e9, 5, end, launch.Outcome{Reaped: usage, NoneLeft: true}, true, "disk full"}, step)
}

// noProcesses starts nothing.
type noProcesses struct{}

func (noProcesses) Signal(syscall.Signal)    {}
func (noProcesses) Outcome() launch.Outcome  { return launch.Outcome{} }
func (noProcesses) Hold() func()             { return func() {} }
func (noProcesses) Descriptors(_, _ int) int { return 0 }

func (noProcesses) Start(context.Context, int, *exec.Cmd, launch.Placement) (func(func(Exit)), error) {
	return nil, errors.ErrUnsupported
}

func TestUnknownOperationIsRefused(t *testing.T) {
	ours, theirs := net.Pipe()
	go New(noProcesses{}, Files{}).Serve(theirs)
	c := NewClient(ours, Follower{})
	defer c.Close()
	assert.ErrorIs(t, c.do(t.Context(), request{Op: "checkpoint"}), errors.ErrUnsupported)
}

type signalLog struct {
	noProcesses
	sent *[]syscall.Signal
}

func (l signalLog) Signal(signal syscall.Signal) { *l.sent = append(*l.sent, signal) }

func TestKeeperSendsTheSignalThatItsManagerDidNot(t *testing.T) {
	for managerSent, want := range map[bool][]syscall.Signal{false: {syscall.SIGUSR1}, true: nil} {
		var sent []syscall.Signal
		k := New(signalLog{sent: &sent}, Files{})
		k.running = 1
		ours, theirs := net.Pipe()
		go func() {
			c := NewClient(ours, Follower{})
			defer c.Close()
			_, err := c.Stop(t.Context(), Stop{"cancelled", "by the user"}, syscall.SIGUSR1, time.Hour)
			assert.NoError(t, err)
			if managerSent {
				assert.NoError(t, c.Signalled())
			}
		}()
		k.Serve(theirs)
		k.Close()
		assert.Equal(t, want, sent)
	}
}

func TestFramePastTheLimitIsRefused(t *testing.T) {
	_, _, err := (&framer{conn: recording{strings.NewReader("Q\xff\xff\xff\xff"), io.Discard}}).read()
	assert.ErrorContains(t, err, "past the limit of 256 MiB")
}

type recording struct {
	io.Reader
	io.Writer
}

func (recording) Close() error { return nil }

// FuzzFrames gives both ends a frame. It starts no task, which would open the
// files that the input names.
func FuzzFrames(f *testing.F) {
	for _, frame := range goldenFrames(f) {
		f.Add(byte(frame.kind), frame.payload)
	}
	f.Fuzz(func(t *testing.T, kind byte, payload []byte) {
		var wire bytes.Buffer
		require.NoError(t, goldenFrame{frameType(kind), payload}.writeTo(&framer{conn: recording{nil, &wire}}))
		conn := func() recording { return recording{bytes.NewReader(wire.Bytes()), io.Discard} }

		c := NewClient(conn(), Follower{Task: func(TaskState) {}, Step: func(StepState) {}, Output: func(c Chunk) {
			assert.Len(t, c.Data, len(payload)-outputHeaderSize)
		}})
		<-c.Done()
		k := New(noProcesses{}, Files{})
		defer k.Close()
		k.Serve(conn()) // one frame cannot both plan and start
	})
}
