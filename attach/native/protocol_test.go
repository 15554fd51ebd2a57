package native_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/attach/native"
)

func golden(t testing.TB, name string) (data []byte) {
	text, err := os.ReadFile("testdata/golden/" + name)
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		digits, _, _ := strings.Cut(line, "#")
		data, err = hex.AppendDecode(data, []byte(strings.Join(strings.Fields(digits), "")))
		require.NoError(t, err)
	}
	return data
}

// converse sends raw bytes, and returns the server's frames up to its hanging up.
func converse(t testing.TB, h *host, data []byte, thenClose bool) map[wire.Type][]byte {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: strings.TrimPrefix(h.addr, "unix:")})
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	_, _ = conn.Write(data) // the server may hang up first
	if thenClose {
		_ = conn.CloseWrite()
	}
	last := map[wire.Type][]byte{}
	for frames := wire.NewReader(conn); ; {
		frame, err := frames.Next()
		if err != nil {
			require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
			require.NotErrorIs(t, err, wire.ErrProtocol)
			return last
		}
		last[frame.Type] = slices.Clone(frame.Payload)
	}
}

// A recordedServer is a connection that plays back bytes and ignores the viewer.
type recordedServer struct {
	net.Conn
	io.Reader
}

func (r recordedServer) Read(p []byte) (int, error)  { return r.Reader.Read(p) }
func (r recordedServer) Write(p []byte) (int, error) { return len(p), nil }

func playBack(data []byte) native.Config {
	played := false
	return native.Config{Addresses: []string{"unix:recording"}, Dial: func(context.Context, string, string) (net.Conn, error) {
		if played {
			return nil, syscall.EACCES // which is not retried
		}
		played = true
		conn, _ := net.Pipe()
		return recordedServer{conn, bytes.NewReader(data)}, nil
	}}
}

func TestServerServesAVersion1Viewer(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	h.sh(0, `tr a-z A-Z; exit 3`)
	frames := converse(t, h, golden(t, "v1-viewer.txt"), false)
	require.Equal(t, []byte{1, 1}, frames[wire.TypeWelcome][:2])
	require.Equal(t, "\x00\x00\x01HI\n", string(frames[wire.TypeOutput]))
	require.Equal(t, []byte{0, 0, 1, 3, 0}, frames[wire.TypeExit])
}

func TestViewerReadsAVersion1Server(t *testing.T) {
	t.Parallel()
	v := attachTo(t, playBack(golden(t, "v1-server.txt")), attach.Config{}).start()
	require.Equal(t, attach.Result{
		Tasks:  []attach.TaskResult{{Task: attach.Task{ID: 5}, Status: attach.Status{Known: true, Signal: syscall.SIGKILL, OutOfMemory: true}}},
		Missed: 7,
	}, v.wait(t))
	require.Equal(t, "hi\n", v.stdout.String())
	require.Equal(t, "!\n", v.stderr.String())
	require.Equal(t, []attach.Process{{Task: attach.Task{ID: 5}, Host: "n1", PID: 1234, Executable: "/bin/sh"}}, v.Processes())
}

func TestServerHangsUpOnBadFrames(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	j := h.sh(0, `exec sleep 600`)
	hello := wire.Hello{MinVersion: 1, MaxVersion: 9, HeartbeatMillis: 60_000, Step: "42.0"}
	watcher := hello
	watcher.ReadOnly = true
	started := func(hello wire.Hello) []byte { return wire.AppendEmpty(hello.Append(nil), wire.TypeStart) }
	flood := started(hello)
	for range 20 {
		flood = wire.Input{Tasks: []uint16{0}, Data: make([]byte, wire.MaxInput)}.Append(flood)
	}
	for name, data := range map[string][]byte{
		"another protocol":      []byte("GET / HTTP/1.1\r\n\r\n"),
		"no hello":              wire.Signal{Tasks: []uint16{0}, Number: 9}.Append(nil),
		"read-only signal":      wire.Signal{Tasks: []uint16{0}, Number: 9}.Append(started(watcher)),
		"read-only input":       wire.Input{Tasks: []uint16{0}, End: true}.Append(started(watcher)),
		"no such task":          wire.Signal{Tasks: []uint16{0, 1}, Number: 9}.Append(started(hello)),
		"offset in the future":  wire.AppendEmpty(wire.Subscribe{Stream: wire.StreamID{FD: 1}, Offset: 1}.Append(hello.Append(nil)), wire.TypeStart),
		"input over the window": flood,
	} {
		require.NotContains(t, converse(t, h, data, false), wire.TypeExit, name)
	}
	require.NoError(t, syscall.Kill(j.pid, 0), "the task lives")

	hello.MinVersion = 2
	require.Contains(t, string(converse(t, h, hello.Append(nil), false)[wire.TypeRefusal]), "speaks protocol version 1, the client 2 to 9")
}

func FuzzServer(f *testing.F) {
	f.Add(golden(f, "v1-viewer.txt"))
	f.Fuzz(func(t *testing.T, data []byte) {
		h := newHost(t, native.ServerConfig{}, native.StepConfig{BufferSize: 8192})
		cmd := new(exec.Cmd) // no process, so that no signal can reach one
		task, err := h.step.Connect(0, cmd, native.TaskConfig{})
		require.NoError(t, err)
		_, err = io.WriteString(cmd.Stdout, strings.Repeat("output\n", 1000))
		require.NoError(t, err)
		require.NoError(t, task.Exited(t.Context(), success))
		converse(t, h, data, true)
		require.NoError(t, watch(t, h).wait(t).Err())
	})
}

func FuzzViewer(f *testing.F) {
	f.Add(golden(f, "v1-server.txt"))
	f.Fuzz(func(t *testing.T, data []byte) {
		session, err := dial(t, playBack(data), attach.Config{})
		if err != nil {
			return
		}
		result, err := session.Copy(t.Context(), attach.CopyConfig{Label: true})
		require.NoError(t, err)
		require.Len(t, result.Tasks, len(session.Layout().Tasks()))
	})
}
