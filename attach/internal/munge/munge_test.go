package munge

import (
	"bytes"
	"context"
	"flag"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep/attach/internal/authsock"
	"github.com/jobstep/jobstep/attach/internal/pack"
)

var captureTo = flag.String("capture", "", "write the lab's exchanges to this `directory`, for testdata/golden")

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// serve runs a daemon with the smallest backlog, which answers with reply.
func serve(t *testing.T, reply func(request []byte) []byte) Client {
	dir, err := os.MkdirTemp("", "munge") //nolint:usetesting // a socket's path must be short
	require.NoError(t, err)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, "socket")})
	require.NoError(t, err)
	raw, err := listener.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { require.NoError(t, syscall.Listen(int(fd), 0)) }))
	var running sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		running.Wait()
		os.Remove(dir)
	})
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			header := make([]byte, headerLength)
			_, _ = io.ReadFull(conn, header)
			body, _ := pack.ReadExactly(conn, pack.NewReader(header[7:]).U32(), maxBody)
			_, _ = conn.Write(reply(append(header, body...)))
			conn.Close()
		}
	})
	return Client{Socket: listener.Addr().String()}
}

func golden(t testing.TB, name string) []byte {
	data, err := os.ReadFile(filepath.Join("testdata/golden", name))
	require.NoError(t, err)
	return data
}

var exchanges = []string{"encode", "decode", "replay"}

func checkExchanges(t *testing.T, c Client, wantUID int) {
	credential, err := c.Encode(t.Context(), []byte("pay\x00load"))
	require.NoError(t, err)
	assert.Regexp(t, "^MUNGE:.*:$", credential)
	uid, payload, err := c.Decode(t.Context(), credential)
	require.NoError(t, err)
	assert.EqualValues(t, wantUID, uid)
	assert.Equal(t, "pay\x00load", string(payload))
	_, _, err = c.Decode(t.Context(), credential)
	assert.ErrorIs(t, err, ErrRefused)
	assert.ErrorContains(t, err, "Replayed credential")
}

func TestGolden(t *testing.T) {
	next := 0
	checkExchanges(t, serve(t, func(request []byte) []byte {
		name := exchanges[next]
		next++
		assert.Equal(t, golden(t, name+".request"), request)
		return golden(t, name+".reply")
	}), 61001)
}

func TestLabDaemon(t *testing.T) {
	if os.Getenv("SLURM_LAB") == "" {
		t.Skip("needs internal/lab/slurm-test")
	}
	daemon := Client{Socket: os.Getenv("MUNGE_SOCKET"), TTL: time.Minute}
	checkExchanges(t, daemon, os.Getuid())
	_, _, err := daemon.Decode(t.Context(), "not a credential")
	assert.ErrorIs(t, err, ErrRefused)
	if *captureTo == "" {
		return
	}
	next := 0
	checkExchanges(t, serve(t, func(request []byte) []byte {
		name := filepath.Join(*captureTo, exchanges[next])
		next++
		body, err := daemon.exchange(t.Context(), request, request[5]+1)
		assert.NoError(t, err)
		reply := message(request[5]+1, body)
		assert.NoError(t, os.WriteFile(name+".request", request, 0o644))
		assert.NoError(t, os.WriteFile(name+".reply", reply, 0o644))
		return reply
	}), os.Getuid())
}

// The real munged has seen the credential by the time that its answer is lost,
// and would call a plain repetition a replay.
func TestLabDroppedAnswers(t *testing.T) {
	if os.Getenv("SLURM_LAB") == "" {
		t.Skip("needs internal/lab/slurm-test")
	}
	dropped := 0
	c := serve(t, func(request []byte) []byte {
		conn, err := net.Dial("unix", os.Getenv("MUNGE_SOCKET"))
		if !assert.NoError(t, err) {
			return nil
		}
		defer conn.Close()
		_, _ = conn.Write(request)
		reply, _ := io.ReadAll(conn)
		if dropped < maxRetryCount+1 {
			dropped++
			return nil
		}
		dropped = 0
		return reply
	})
	credential, err := c.Encode(t.Context(), []byte("payload"))
	require.NoError(t, err)
	_, payload, err := c.Decode(t.Context(), credential)
	require.NoError(t, err)
	assert.Equal(t, "payload", string(payload))
}

func TestDroppedConnectionIsRepeatedAndToldOnce(t *testing.T) {
	c := serve(t, func(request []byte) []byte {
		if request[retryCountOffset] < 2 {
			return nil
		}
		return golden(t, "encode.reply")
	})
	var told []string
	c.Waiting = func(reason string) { told = append(told, reason) }
	_, err := c.Encode(t.Context(), nil)
	require.NoError(t, err)
	assert.Equal(t, []string{"munged on " + c.Socket + ": it closed the connection"}, told)
}

func TestFullBacklogIsWaitedOut(t *testing.T) {
	c := serve(t, func([]byte) []byte {
		time.Sleep(time.Millisecond)
		return golden(t, "encode.reply")
	})
	var callers sync.WaitGroup
	for range 20 {
		callers.Go(func() {
			_, err := c.Encode(t.Context(), nil)
			assert.NoError(t, err)
		})
	}
	callers.Wait()
}

func TestDaemonFaults(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent")
	brief, stop := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer stop()
	_, err := Client{Socket: absent}.Encode(brief, nil)
	assert.ErrorIs(t, err, authsock.ErrNoDaemon)
	assert.ErrorContains(t, err, absent)

	for _, reply := range [][]byte{[]byte("another protocol"), pack.Buffer(message(typeEncoded, nil)[:7]).U32(maxBody + 1)} {
		_, err = serve(t, func([]byte) []byte { return reply }).Encode(t.Context(), nil)
		assert.ErrorIs(t, err, authsock.ErrNoDaemon)
	}

	ctx, cancel := context.WithCancel(t.Context())
	_, err = serve(t, func([]byte) []byte { cancel(); <-t.Context().Done(); return nil }).Encode(ctx, nil)
	assert.ErrorIs(t, err, context.Canceled)
}

func FuzzReply(f *testing.F) {
	for _, name := range exchanges {
		f.Add(golden(f, name+".reply"))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if body, err := readMessage(bytes.NewReader(data), typeEncoded); err == nil {
			credential, _ := parseEncoded(body)
			require.Contains(t, string(data), credential)
		}
		if body, err := readMessage(bytes.NewReader(data), typeDecoded); err == nil {
			if _, _, err := parseDecoded(body); err == nil {
				require.Zero(t, body[0], "a refusal was taken for success")
			}
		}
	})
}
