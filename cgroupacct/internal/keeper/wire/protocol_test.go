package wire

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/proc"
	"github.com/jobstep/jobstep/cgroupacct/internal/spawn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type goldenFrame struct {
	kind    frameType
	payload []byte
}

func (g goldenFrame) writeTo(f *Conn) error {
	return f.write(g.kind, append(make([]byte, frameHeaderSize), g.payload...))
}

func goldenFrames(t testing.TB, name string) (frames []goldenFrame) {
	text, err := os.ReadFile("testdata/golden/" + name)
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

// goldenKeeper plays the frames to each connection that is dialled, one after the other.
func goldenKeeper(t *testing.T, conversations ...[]goldenFrame) func() (io.ReadWriteCloser, error) {
	return func() (io.ReadWriteCloser, error) {
		frames := conversations[0]
		conversations = conversations[1:]
		ours, theirs := net.Pipe()
		go func() {
			defer theirs.Close()
			keeper := NewConn(theirs)
			for _, frame := range frames {
				if frame.kind != frameRequest {
					assert.NoError(t, frame.writeTo(keeper))
					continue
				}
				_, payload, err := keeper.read()
				assert.NoError(t, err)
				assert.JSONEq(t, string(frame.payload), string(payload))
			}
		}()
		return ours, nil
	}
}

// heard keeps the last of each kind of news.
type heard struct {
	task  TaskState
	step  StepState
	chunk Chunk
}

func (h *heard) follower() Follower {
	return Follower{
		Task: func(t TaskState) { h.task = t },
		Step: func(s StepState) { h.step = s },
		Output: func(c Chunk) {
			h.chunk, h.chunk.Data = c, bytes.Clone(c.Data)
		},
	}
}

const goldenEnd = 1772366430000000000

var goldenUsage = proc.Rusage{Counters: proc.Counters{User: 1000, System: 2000, MajorFaults: 3}, Peak: 4096}

func TestAllThatAKeeperOfVersion1TellsIsRead(t *testing.T) {
	told := slices.DeleteFunc(goldenFrames(t, "protocol-v1.txt"), func(f goldenFrame) bool { return f.kind == frameRequest })
	var h heard
	c, err := Dial(goldenKeeper(t, told), h.follower())
	require.NoError(t, err)
	<-c.Done()
	assert.Equal(t, Chunk{3, 1, 5, []byte("hi\n")}, h.chunk)
	assert.Equal(t, TaskState{3, proc.Process{Pid: 4001, Birth: 77}, Text("/bin/cat"), &Exit{"", 9, goldenUsage}, goldenEnd, 6, proc.Rusage{}}, h.task)
	assert.Equal(t, StepState{
		Planned: true, Launched: true, Stop: Stop{"cancelled", "by the user"}, Killed: true, SuspendedAt: goldenEnd - 10e9, SuspendedFor: 5,
		EndedAt: goldenEnd, Outcome: proc.Outcome{Reaped: goldenUsage, NoneLeft: true}, Drained: true, Trouble: "disk full",
	}, h.step)
}

// The requests are the golden file's, but for their ids.
func TestLaunchOfVersion1GoesOn(t *testing.T) {
	var starts []goldenFrame
	for _, frame := range goldenFrames(t, "protocol-v1.txt") {
		if bytes.HasPrefix(frame.payload, []byte(`{"id":3,`)) {
			frame.payload = bytes.Replace(bytes.Replace(frame.payload, []byte(`"id":3`), []byte(`"id":2`), 1), []byte(`"oom_score":5,`), nil, 1)
			starts = append(starts, frame)
		}
	}
	line := func(kind frameType, payload string) []goldenFrame { return []goldenFrame{{kind, []byte(payload)}} }
	c, err := Dial(goldenKeeper(t,
		slices.Concat(
			line('Q', `{"id":1,"op":"follow","version":2}`), line('R', `{"id":1,"version":1,"pid":4000}`), starts,
			line('Q', `{"id":3,"op":"launched"}`), line('R', `{"id":3}`)),
		slices.Concat(
			line('Q', `{"id":1,"op":"stop","stop":{"state":"cancelled","cause":"by the user"},"signal":15,"grace":1000000000}`),
			line('R', `{"id":1,"running":true}`)),
	), Follower{})
	require.NoError(t, err)
	_, err = c.Follow(t.Context(), 0)
	require.NoError(t, err)
	const step = "/jobstep/uid_1000/job_7/step_0"
	require.NoError(t, c.Do(t.Context(), Request{Op: OpLaunch, Plan: &Plan{
		Observed: true, Tasks: []TaskPlan{{Task: 3, Env: []Text{Text("JOBSTEP_TRACK=x")}}},
		Cgroups: []spawn.Cgroup{
			{Dir: "/sys/fs/cgroup/memory" + step, Mount: "/sys/fs/cgroup/memory", Root: "/", Options: []string{"rw", "memory"}},
			{Dir: "/sys/fs/cgroup/unified" + step, Mount: "/sys/fs/cgroup/unified", Root: "/", V2: true},
		},
	}}))
	require.NoError(t, c.Do(t.Context(), Request{Op: OpStop, Stop: &Stop{"cancelled", "by the user"}, Signal: syscall.SIGTERM, Grace: time.Second}))
}

// Each frame of version 2 must read whole: nothing is lost when it is written again.
func TestVersion2ReadsWhole(t *testing.T) {
	for _, frame := range goldenFrames(t, "protocol-v2.txt") {
		message := map[frameType]any{frameRequest: new(Request), frameReply: new(Reply), frameTask: new(TaskState), frameStep: new(StepState)}[frame.kind]
		require.NoError(t, json.Unmarshal(frame.payload, message))
		again, err := json.Marshal(message)
		require.NoError(t, err)
		assert.JSONEq(t, string(frame.payload), string(again))
	}
}

func TestEndingOfVersion2ReadsWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/golden/ending-v2.json")
	require.NoError(t, err)
	var ending Ending
	require.NoError(t, json.Unmarshal(stored, &ending))
	again, err := json.Marshal(ending)
	require.NoError(t, err)
	assert.JSONEq(t, string(stored), string(again))
}

type recording struct {
	io.Reader
	io.Writer
}

func (recording) Close() error { return nil }

func TestFramePastTheLimitIsRefused(t *testing.T) {
	_, err := NewConn(recording{strings.NewReader("Q\xff\xff\xff\xff"), io.Discard}).ReadRequest()
	assert.ErrorContains(t, err, "past the limit of 256 MiB")
}

func FuzzFrames(f *testing.F) {
	for _, frame := range slices.Concat(goldenFrames(f, "protocol-v1.txt"), goldenFrames(f, "protocol-v2.txt")) {
		f.Add(byte(frame.kind), frame.payload)
	}
	f.Fuzz(func(t *testing.T, kind byte, payload []byte) {
		var wire bytes.Buffer
		require.NoError(t, goldenFrame{frameType(kind), payload}.writeTo(NewConn(recording{nil, &wire})))
		dial := func() (io.ReadWriteCloser, error) { return recording{bytes.NewReader(wire.Bytes()), io.Discard}, nil }

		c, err := Dial(dial, Follower{Task: func(TaskState) {}, Step: func(StepState) {}, Output: func(c Chunk) {
			assert.Len(t, c.Data, len(payload)-outputHeaderSize)
		}})
		require.NoError(t, err)
		<-c.Done()
		conn, _ := dial()
		if _, err := NewConn(conn).ReadRequest(); err == nil {
			assert.EqualValues(t, frameRequest, kind)
		}
	})
}
