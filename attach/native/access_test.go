package native_test

import (
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/testcert"
	"github.com/jobstep/jobstep/attach/native"
)

func TestWhoGetsInOverTLS(t *testing.T) {
	t.Parallel()
	ca, other := testcert.New(t), testcert.New(t)
	lax := loadTLS(t, ca.Issue(t, "node", "127.0.0.1"))
	lax.ClientAuth = tls.NoClientCert
	h := newHost(t, native.ServerConfig{TLS: lax}, native.StepConfig{UID: 54321})
	h.puppet(0, nil)
	try := func(cfg *tls.Config) error {
		_, err := dial(t, native.Config{TLS: cfg}, attach.Config{}, h)
		return err
	}
	for _, name := range []string{"54321", "root", "0", ownUID} {
		require.NoError(t, try(loadTLS(t, ca.Issue(t, name))), name)
	}
	for _, name := range []string{"54322", "no-such-user", "", "00", "-1", "4294967295", "4294967296"} {
		err := try(loadTLS(t, ca.Issue(t, name)))
		require.ErrorIs(t, err, attach.ErrDenied, name)
		require.ErrorContains(t, err, "may not attach")
	}

	trusted, untrusted := loadTLS(t, ca.Issue(t, "root")), loadTLS(t, other.Issue(t, "root"))
	for want, cfg := range map[string]*tls.Config{
		"does not accept our certificate": {RootCAs: trusted.RootCAs, Certificates: untrusted.Certificates},
		"certificate required":            {RootCAs: trusted.RootCAs},
		"certificate is not trusted":      {RootCAs: untrusted.RootCAs, Certificates: trusted.Certificates},
		"elsewhere":                       {RootCAs: trusted.RootCAs, Certificates: trusted.Certificates, ServerName: "elsewhere"},
	} {
		err := try(cfg)
		require.ErrorIs(t, err, attach.ErrDenied, want)
		require.ErrorContains(t, err, want)
	}
}

func TestAuthenticationCannotBeLeftOff(t *testing.T) {
	t.Parallel()
	server, err := native.NewServer(native.ServerConfig{})
	require.NoError(t, err)
	defer server.Close()
	_, err = server.Listen("127.0.0.1:0")
	require.ErrorContains(t, err, "needs mutual TLS")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.ErrorContains(t, server.Serve(listener), "needs mutual TLS")
	_, err = native.NewServer(native.ServerConfig{TLS: &tls.Config{}})
	require.ErrorContains(t, err, "no ClientCAs")
	_, err = native.NewBackend(native.Config{Addresses: []string{"127.0.0.1:1"}})
	require.ErrorContains(t, err, "needs mutual TLS")
	_, err = native.NewBackend(native.Config{Addresses: []string{"127.0.0.1:1"}, TLS: &tls.Config{InsecureSkipVerify: true}})
	require.ErrorContains(t, err, "unauthenticated")

	ca := testcert.New(t)
	swapping := loadTLS(t, ca.Issue(t, "node", "127.0.0.1"))
	swapping.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: swapping.Certificates, ClientAuth: tls.RequestClientCert}, nil
	}
	h := newHost(t, native.ServerConfig{TLS: swapping}, native.StepConfig{})
	_, err = dial(t, native.Config{TLS: loadTLS(t, ca.Issue(t, "root"))}, attach.Config{}, h)
	require.Error(t, err)
}

func TestManagersOwnRule(t *testing.T) {
	t.Parallel()
	withRule := func(access native.Access) *host {
		h := newHost(t, native.ServerConfig{}, native.StepConfig{Authorize: func(peer native.Peer, usual native.Access) native.Access {
			if peer.UID != uint32(os.Geteuid()) || usual != (native.Access{Watch: true, Control: true}) {
				t.Errorf("asked about %+v with %+v", peer, usual)
			}
			return access
		}})
		h.sh(0, `echo seen; cat`)
		return h
	}
	_, err := dial(t, native.Config{}, attach.Config{}, withRule(native.Access{Control: true}))
	require.ErrorIs(t, err, attach.ErrDenied)

	h := withRule(native.Access{Watch: true})
	_, err = dial(t, native.Config{Lossless: true}, attach.Config{}, h)
	require.ErrorIs(t, err, attach.ErrDenied)
	require.ErrorContains(t, err, "lossless")
	v := watch(t, h)
	v.stdout.Await(t, "seen")
	require.ErrorIs(t, v.WriteInput(t.Context(), []byte("x")), attach.ErrReadOnly)
	require.ErrorIs(t, v.CloseInput(t.Context()), attach.ErrReadOnly)
	require.ErrorIs(t, v.Signal(t.Context(), syscall.SIGKILL), attach.ErrReadOnly)
}

func TestConnectionLimits(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{MaxViewers: 1}, native.StepConfig{})
	h.puppet(0, nil)
	var idle []net.Conn
	for range 130 {
		conn, err := net.Dial("unix", strings.TrimPrefix(h.addr, "unix:"))
		require.NoError(t, err)
		defer conn.Close()
		idle = append(idle, conn)
	}
	first := watch(t, h)
	_, err := idle[0].Write([]byte{1})
	require.ErrorIs(t, err, syscall.EPIPE, "the oldest idle connection makes room")

	_, err = dial(t, native.Config{}, attach.Config{}, h)
	require.ErrorContains(t, err, "limit of 1 viewers")
	require.NoError(t, first.Close())
	for range 4 { // more than the server remembers
		eventually(t, func() bool {
			session, err := dial(t, native.Config{}, attach.Config{}, h)
			return err == nil && session.Close() == nil
		})
	}
}

func TestListen(t *testing.T) {
	t.Parallel()
	server, err := native.NewServer(native.ServerConfig{})
	require.NoError(t, err)
	dir := socketDir(t)
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: dir + "/s"})
	require.NoError(t, err)
	stale.SetUnlinkOnClose(false)
	stale.Close()
	// A child that another test is starting may hold the socket for a moment.
	eventually(t, func() bool { _, err := server.Listen("unix:" + dir + "/s"); return err == nil })
	info, err := os.Stat(dir + "/s")
	require.NoError(t, err)
	require.EqualValues(t, 0o666, info.Mode().Perm())

	require.NoError(t, os.WriteFile(dir+"/precious", nil, 0o600))
	for _, taken := range []string{"/s", "/precious"} {
		_, err = server.Listen("unix:" + dir + taken)
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		require.FileExists(t, dir+taken)
	}
	for _, bad := range []string{"", "unix:", dir + "/s", "host", "host:99999", "unix:/" + strings.Repeat("x", 107)} {
		_, err = server.Listen(bad)
		require.ErrorContains(t, err, "native: address", bad)
		_, err = native.NewBackend(native.Config{Addresses: []string{bad}})
		require.ErrorContains(t, err, "native: address", bad)
	}
	require.NoError(t, server.Close())
	require.NoError(t, server.Close())
	_, err = server.Listen("unix:" + dir + "/s")
	require.ErrorIs(t, err, fs.ErrClosed)
	_, err = server.AddStep(stepID, native.StepConfig{TaskIDs: []int{0}})
	require.ErrorIs(t, err, fs.ErrClosed)
}

func TestServeAnyListener(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{})
	h.sh(0, `echo hi`)
	listener, err := net.Listen("unix", socketDir(t)+"/other")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- h.server.Serve(listener) }()
	other := &host{addr: "unix:" + listener.Addr().String()}
	require.NoError(t, watch(t, other).wait(t).Err())
	_, err = dial(t, native.Config{}, attach.Config{}, h, other)
	require.ErrorContains(t, err, "are the same server")
	require.NoError(t, h.server.Close())
	require.NoError(t, <-served)
}

func TestManagersMistakes(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{}, native.StepConfig{TaskIDs: []int{0, 1}})
	for want, cfg := range map[string]native.StepConfig{
		"0 tasks":            {},
		"65537 tasks":        {TaskIDs: make([]int, 65537)},
		"listed twice":       {TaskIDs: []int{1, 0, 1}},
		"from 0 to":          {TaskIDs: []int{-1}},
		"not a uid":          {TaskIDs: []int{0}, UID: native.UnknownUID},
		"at least 8192":      {TaskIDs: []int{0}, BufferSize: 100},
		"already registered": {TaskIDs: []int{0}},
	} {
		_, err := h.server.AddStep(stepID, cfg)
		require.ErrorContains(t, err, want)
		require.Equal(t, want == "already registered", errors.Is(err, fs.ErrExist), want)
	}
	h.puppet(0, nil)
	for id, want := range []string{"already connected", "has a Stdin", "not in the step"} {
		_, err := h.step.Connect(id, &exec.Cmd{Stdin: os.Stdin}, native.TaskConfig{Terminal: true})
		require.ErrorContains(t, err, want)
	}
	_, err := native.NewServer(native.ServerConfig{Node: "two\nlines"})
	require.ErrorContains(t, err, "node name")
}

func TestLoadTLS(t *testing.T) {
	t.Parallel()
	files := testcert.New(t).Issue(t, "alice")
	saved := "\ufeff" // one file, as Windows would save it
	for _, path := range []string{files.Cert, files.Key} {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		saved += strings.ReplaceAll(string(text), "\n", "\r\n")
	}
	both := filepath.Join(t.TempDir(), "both.pem")
	require.NoError(t, os.WriteFile(both, []byte(saved), 0o600))
	require.Equal(t, "alice", loadTLS(t, testcert.Files{Cert: both, Key: both, CA: files.CA}).Certificates[0].Leaf.Subject.CommonName)

	for want, bad := range map[string]testcert.Files{
		"no CA file":               {Cert: both, Key: both},
		"no such file":             {Cert: both + "x", Key: both, CA: both},
		"holds no PEM certificate": {Cert: both, Key: both, CA: files.Key},
		"does not match":           {Cert: files.CA, Key: both, CA: both},
		"larger than":              {Cert: "/dev/zero", Key: both, CA: both},
	} {
		_, err := native.LoadTLS(bad.Cert, bad.Key, bad.CA)
		require.ErrorContains(t, err, want)
	}
}

func TestPlugin(t *testing.T) {
	t.Parallel()
	h := newHost(t, native.ServerConfig{Node: "n1"}, native.StepConfig{})
	registry, err := jobstep.NewRegistry(native.Plugin(native.Config{Addresses: []string{h.addr}}))
	require.NoError(t, err)
	backend, err := attach.PluginType.Open(t.Context(), registry, "attach/native", nil)
	require.NoError(t, err)
	layout, err := backend.Layout(t.Context(), stepID)
	require.NoError(t, err)
	require.Equal(t, "n1", layout.Hostlist)

	registry, err = jobstep.NewRegistry(native.Plugin(native.Config{}))
	require.NoError(t, err)
	_, _, err = attach.PluginType.Choose(t.Context(), registry, nil)
	require.ErrorContains(t, err, "no server address")
}
