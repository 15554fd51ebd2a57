package nativewire

import (
	"bytes"
	"encoding/hex"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

type message interface {
	Append(out []byte) []byte
	Decode(payload []byte) error
}

func blank(t Type) message {
	return map[Type]message{
		TypeHello: new(Hello), TypeWelcome: new(Welcome), TypeRefusal: new(Refusal), TypeTask: new(Task),
		TypeSubscribe: new(Subscribe), TypeOutput: new(Output), TypeGap: new(Gap), TypeExit: new(Exit),
		TypeInput: new(Input), TypeInputAck: new(InputAck), TypeResize: new(Resize), TypeSignal: new(Signal),
	}[t]
}

func goldenFrames(t testing.TB, name string) map[string][]byte {
	text, err := os.ReadFile("testdata/golden/" + name)
	require.NoError(t, err)
	frames := map[string][]byte{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); fields[0] != "#" {
			frames[fields[0]], err = hex.DecodeString(strings.Join(fields[1:], ""))
			require.NoError(t, err, line)
		}
	}
	return frames
}

func TestGoldenFrames(t *testing.T) {
	viewer, instance := Token(bytes.Repeat([]byte{0x11}, 16)), Token(bytes.Repeat([]byte{0x22}, 16))
	golden := goldenFrames(t, "v1.txt")
	messages := map[string]message{
		"hello": &Hello{
			MinVersion: 1, MaxVersion: 1, Lossless: true, Resume: true, InputPending: true,
			HeartbeatMillis: 1875, Viewer: viewer, Instance: instance, InputSent: 9, Step: "42.0",
		},
		"welcome":   &Welcome{Version: 1, Control: true, HeartbeatMillis: 7500, Instance: instance, InputReceived: 7, Tasks: 2, Node: "n1"},
		"refusal":   &Refusal{Denied, "no"},
		"task":      &Task{Index: 1, ID: 5, PID: 1234, Terminal: true, Replay: [2]int64{1 << 32, 3}, Executable: "/bin/sh"},
		"subscribe": &Subscribe{StreamID{1, 2}, 1024},
		"output":    &Output{StreamID{1, 1}, []byte("hi\n")},
		"gap":       &Gap{StreamID{1, 2}, 2<<32 + 1},
		"exit":      &Exit{Task: 1, Known: true, OutOfMemory: true, Signal: 9},
		"input":     &Input{Tasks: []uint16{0, 1}, End: true, Data: []byte("y\n")},
		"input-ack": &InputAck{8},
		"resize":    &Resize{[]uint16{1}, 50, 132},
		"signal":    &Signal{[]uint16{1}, 15},
	}
	require.Len(t, golden, len(messages)+3)
	require.Equal(t, golden["goodbye"], AppendEmpty(nil, TypeGoodbye))
	require.Equal(t, golden["start"], AppendEmpty(nil, TypeStart))
	require.Equal(t, golden["heartbeat"], AppendEmpty(nil, TypeHeartbeat))
	for name, want := range messages {
		require.Equal(t, golden[name], want.Append(nil), name)
		frame, err := NewReader(iotest.OneByteReader(bytes.NewReader(golden[name]))).Next()
		require.NoError(t, err, name)
		got := blank(frame.Type)
		require.NoError(t, got.Decode(frame.Payload), name)
		require.Equal(t, want, got, name)

		require.ErrorIs(t, got.Decode(frame.Payload[:2]), ErrProtocol, name)
		require.NoError(t, got.Decode(append(frame.Payload, "a later field"...)), name)
	}
}

func TestGoldenFramesOfATakeover(t *testing.T) {
	require.Equal(t, map[string][]byte{
		"hello":    Hello{MinVersion: 1, MaxVersion: 1, Resume: true, AwaitsTakeover: true, Step: "1.0"}.Append(nil),
		"refusal":  Refusal{TakingOver, "no"}.Append(nil),
		"handover": AppendEmpty(nil, TypeHandover),
	}, goldenFrames(t, "v1-takeover.txt"))
}

func TestReaderRefusesOversizeAndTornFrames(t *testing.T) {
	_, err := NewReader(strings.NewReader("HTTP/1.1 400")).Next()
	require.ErrorIs(t, err, ErrProtocol)

	largest := Output{StreamID{0, 1}, make([]byte, MaxOutput)}.Append(nil)
	frame, err := NewReader(bytes.NewReader(largest)).Next()
	require.NoError(t, err)
	require.Len(t, frame.Payload, MaxPayload)

	_, err = NewReader(bytes.NewReader(largest[:HeaderSize])).Next()
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

func FuzzFrames(f *testing.F) {
	for _, frame := range goldenFrames(f, "v1.txt") {
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		frames := NewReader(iotest.HalfReader(bytes.NewReader(data)))
		for {
			frame, err := frames.Next()
			if err != nil {
				return
			}
			first, second := blank(frame.Type), blank(frame.Type)
			if first != nil && first.Decode(frame.Payload) == nil {
				require.NoError(t, second.Decode(first.Append(nil)[HeaderSize:]))
				require.Equal(t, first, second)
			}
		}
	})
}
