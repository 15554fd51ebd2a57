package sack

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach/internal/pack"
)

// serve runs a daemon that gives one answer, behind a socket that does not exist.
func serve(t *testing.T, answer []byte) (c Client, request <-chan string) {
	dir, err := os.MkdirTemp("", "sack") //nolint:usetesting // a socket's path must be short
	require.NoError(t, err)
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	require.NoError(t, err)
	t.Cleanup(func() {
		listener.Close()
		os.Remove(dir)
	})
	got := make(chan string, 1)
	go func() {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		header := make([]byte, 6)
		_, _ = io.ReadFull(conn, header)
		rest, _ := pack.ReadExactly(conn, pack.NewReader(header[2:]).U32()-4, maxToken)
		got <- hex.EncodeToString(append(header, rest...))
		_, _ = conn.Write(answer)
	}()
	return Client{Sockets: []string{filepath.Join(dir, "absent"), listener.Addr().String()}}, got
}

func tokenWith(claims string) string {
	return "header." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + ".signature"
}

const goodClaims = `{"uid":7,"context":"auth","payload":"+/8=","unknown":[1]}`

func TestCreateRequest(t *testing.T) {
	c, request := serve(t, pack.Buffer(nil).String("a.b.c"))
	token, err := c.Encode(t.Context(), []byte{1, 3, 0xf0})
	require.NoError(t, err)
	assert.Equal(t, "a.b.c", token)
	assert.Equal(t, "2800"+"00000013"+"0000fa01"+"ffffffff"+"00000003"+"0103f0", <-request)
}

func TestOnlyFourZeroBytesMeanValid(t *testing.T) {
	c, _ := serve(t, []byte{0, 0, 0, 0})
	uid, payload, err := c.Decode(t.Context(), tokenWith(goodClaims))
	require.NoError(t, err)
	assert.EqualValues(t, 7, uid)
	assert.Equal(t, []byte{0xfb, 0xff}, payload)
	for _, verdict := range [][]byte{nil, {0, 0, 0}, {0, 0, 0, 1}, {0xff, 0xff, 0xff, 0xff}} {
		c, _ := serve(t, verdict)
		_, _, err := c.Decode(t.Context(), tokenWith(goodClaims))
		assert.ErrorIs(t, err, ErrRefused, "%x", verdict)
	}
}

func TestMalformedTokens(t *testing.T) {
	for _, token := range []string{
		"", "a.b", tokenWith(goodClaims) + ".d", "a.!.c", tokenWith(goodClaims) + "\x00", strings.Repeat("x", maxToken),
		tokenWith(`{"context":"auth"}`), tokenWith(`{"uid":null,"context":"auth"}`),
		tokenWith(`{"uid":4294967296,"context":"auth"}`), tokenWith(`{"uid":0,"context":"launch"}`),
	} {
		c, _ := serve(t, []byte{0, 0, 0, 0})
		_, _, err := c.Decode(t.Context(), token)
		assert.ErrorIs(t, err, pack.ErrMalformed, "%.80q", token)
	}
}

func TestSockets(t *testing.T) {
	assert.Equal(t, []string{"/named"}, Sockets("/named", "lab"))
	assert.Equal(t, []string{"/run/slurm-lab/sack.socket", "/run/slurm/sack.socket", "/run/slurmctld/sack.socket", "/run/slurmdbd/sack.socket"}, Sockets("", "Lab"))
}

func TestLabTokens(t *testing.T) {
	if os.Getenv("SLURM_LAB_AUTH") != "slurm" {
		t.Skip("needs internal/lab/slurm-test --auth slurm")
	}
	c := Client{Sockets: Sockets("", "lab")}
	token, err := c.Encode(t.Context(), []byte("pay\x00load"))
	require.NoError(t, err)
	uid, payload, err := c.Decode(t.Context(), token)
	require.NoError(t, err)
	assert.EqualValues(t, os.Getuid(), uid)
	assert.Equal(t, "pay\x00load", string(payload))

	other, err := c.Encode(t.Context(), []byte("other"))
	require.NoError(t, err)
	mismatched := token[:strings.LastIndex(token, ".")] + other[strings.LastIndex(other, "."):]
	_, _, err = c.Decode(t.Context(), mismatched)
	assert.ErrorIs(t, err, ErrRefused)
}

func FuzzReply(f *testing.F) {
	f.Add([]byte(pack.Buffer(nil).String(tokenWith(goodClaims))))
	f.Add([]byte{0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		valid, _ := readVerdict(bytes.NewReader(data))
		require.Equal(t, bytes.HasPrefix(data, []byte{0, 0, 0, 0}), valid)
		token, err := readToken(bytes.NewReader(data))
		if err != nil {
			return
		}
		if _, payload, err := parseSender(token); err == nil {
			require.Less(t, len(payload), len(token))
		}
	})
}
