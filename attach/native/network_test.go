package native_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/testcert"
	"github.com/jobstep/jobstep/attach/native"
)

// A faultyNetwork dials connections that break after some bytes or fall silent.
type faultyNetwork struct {
	lifetime func() int64 // in bytes; nil is for ever
	cut      atomic.Bool
	dials    atomic.Int64
}

type faultyConn struct {
	net.Conn
	network *faultyNetwork
	left    atomic.Int64
}

func (n *faultyNetwork) dial(ctx context.Context, network, address string) (net.Conn, error) {
	n.dials.Add(1)
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	faulty := &faultyConn{Conn: conn, network: n}
	faulty.left.Store(1 << 62)
	if n.lifetime != nil {
		faulty.left.Store(n.lifetime())
	}
	return faulty, nil
}

func (c *faultyConn) pass(p []byte, move func([]byte) (int, error)) (int, error) {
	left := c.left.Load()
	if left <= 0 {
		c.Close()
		return 0, errors.New("cable pulled")
	}
	n, err := move(p[:min(int64(len(p)), left)])
	c.left.Add(int64(-n))
	return n, err
}

func (c *faultyConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.pass(p, c.Conn.Read); err != nil || !c.network.cut.Load() {
			return n, err
		}
	}
}

func (c *faultyConn) Write(p []byte) (int, error) {
	if c.network.cut.Load() {
		return len(p), nil
	}
	n, err := c.pass(p, c.Conn.Write)
	if err == nil && n < len(p) {
		c.Close()
		err = errors.New("cable pulled")
	}
	return n, err
}

// overBoth runs a test on a Unix socket and on TCP with TLS.
func overBoth(t *testing.T, test func(*testing.T, native.ServerConfig, native.Config)) {
	t.Parallel()
	t.Run("unix", func(t *testing.T) {
		t.Parallel()
		test(t, native.ServerConfig{}, native.Config{})
	})
	t.Run("tls", func(t *testing.T) {
		t.Parallel()
		ca := testcert.New(t)
		test(t, native.ServerConfig{TLS: loadTLS(t, ca.Issue(t, "node", "127.0.0.1"))}, native.Config{TLS: loadTLS(t, ca.Issue(t, ownUID))})
	})
}

func TestDroppedConnectionsLoseAndRepeatNothing(t *testing.T) {
	overBoth(t, func(t *testing.T, server native.ServerConfig, client native.Config) {
		h := newHost(t, server, native.StepConfig{})
		j := h.sh(0, `cat; exit 4`)
		lifetimes := rand.New(rand.NewPCG(1, 2))
		network := &faultyNetwork{lifetime: func() int64 { return 20_000 + lifetimes.Int64N(500_000) }}
		client.Dial = network.dial
		v := attachTo(t, client, attach.Config{}, h).start()
		data := string(random(3 << 20))
		v.send(t, data)
		require.NoError(t, v.CloseInput(t.Context()))
		require.NoError(t, v.wait(t).Err())
		same(t, data, j.stdout.String())
		same(t, data, v.stdout.String())
		require.Len(t, v.notices, 1)
		require.Equal(t, 4, v.result.ExitCode())
		require.Greater(t, network.dials.Load(), int64(10))
	})
}

func TestSilentNodeIsNamedWhileOthersGoOn(t *testing.T) {
	overBoth(t, func(t *testing.T, server native.ServerConfig, client native.Config) {
		good := newHost(t, native.ServerConfig{Node: "good"}, native.StepConfig{})
		server.Node = "silent"
		silent := newHost(t, server, native.StepConfig{TaskIDs: []int{1}})
		good.sh(0, `wc -c`)
		silent.sh(1, `cat`)
		network := new(faultyNetwork)
		client.Addresses, client.Timeout = []string{"unix:" + socketDir(t) + "/absent"}, 3*time.Second
		client.Dial = func(ctx context.Context, kind, address string) (net.Conn, error) {
			if "unix:"+address == good.addr {
				return new(net.Dialer).DialContext(ctx, kind, address)
			}
			return network.dial(ctx, kind, address)
		}
		v := attachTo(t, client, attach.Config{}, good, silent).start()
		network.cut.Store(true)
		v.send(t, string(make([]byte, 1_000_000))) // more than can wait for the silent node
		require.NoError(t, v.CloseInput(t.Context()))

		result := v.wait(t)
		require.Equal(t, "1000000\n", v.stdout.String())
		require.Len(t, result.Lost, 2)
		require.Contains(t, result.Lost[0].Name, "/absent")
		require.Equal(t, "silent", result.Lost[1].Name)
		require.ErrorIs(t, result.Lost[1].Err, attach.ErrUnreachable)
		require.Equal(t, []attach.Status{success, {}}, []attach.Status{result.Tasks[0].Status, result.Tasks[1].Status})
	})
}

func TestHeartbeatsKeepAQuietConnection(t *testing.T) {
	overBoth(t, func(t *testing.T, server native.ServerConfig, client native.Config) {
		network := new(faultyNetwork)
		server.Timeout = 2 * time.Second
		client.Timeout, client.Lossless, client.Dial = 4*time.Second, true, network.dial
		h := newHost(t, server, native.StepConfig{AllowLossless: true})
		h.sh(0, `sleep 3`)
		require.NoError(t, attachTo(t, client, attach.Config{}, h).start().wait(t).Err())
		require.EqualValues(t, 1, network.dials.Load())
	})
}

func TestSilentLosslessViewerLetsTheJobGo(t *testing.T) {
	overBoth(t, func(t *testing.T, server native.ServerConfig, client native.Config) {
		network := new(faultyNetwork)
		server.Timeout = 2 * time.Second
		client.Lossless, client.Dial = true, network.dial
		h := newHost(t, server, native.StepConfig{AllowLossless: true, BufferSize: 1 << 20})
		j := h.sh(0, `read go; head -c 20000000 /dev/zero`)
		v := attachTo(t, client, attach.Config{}, h)
		network.cut.Store(true)
		require.NoError(t, j.CloseInput(t.Context()))
		j.wait(t)

		network.cut.Store(false)
		result := v.start().wait(t)
		require.Empty(t, result.Lost)
		require.Positive(t, result.Missed)
		require.EqualValues(t, 20000000, int64(v.stdout.Len())+result.Missed)
	})
}

func TestShutdownWaitsForARedialButNotForAViewerThatLeft(t *testing.T) {
	t.Parallel()
	ca := testcert.New(t)
	h := newHost(t, native.ServerConfig{TLS: loadTLS(t, ca.Issue(t, "node", "127.0.0.1")), Linger: time.Hour}, native.StepConfig{TaskIDs: []int{0, 1}})
	p := h.puppet(0, nil)
	var conn net.Conn
	client := native.Config{TLS: loadTLS(t, ca.Issue(t, ownUID)), Dial: func(_ context.Context, network, address string) (_ net.Conn, err error) {
		conn, err = net.Dial(network, address)
		return conn, err
	}}
	require.NoError(t, attachTo(t, client, attach.Config{}, h).Close())
	dropped := attachTo(t, client, attach.Config{}, h)
	conn.Close()
	p.exit(t)

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	shutdown := make(chan error, 1)
	go func() { shutdown <- h.server.Shutdown(ctx) }()
	eventually(t, h.step.IsLingering) // task 1 is over only once Shutdown has given up on it
	require.Empty(t, dropped.start().wait(t).Lost)
	require.Equal(t, success, dropped.result.Tasks[0].Status)
	require.NoError(t, <-shutdown)
	require.NoError(t, ctx.Err())
}

func TestResumingNeverJoinsAnotherRunOfTheStep(t *testing.T) {
	t.Parallel()
	first, second := newHost(t, native.ServerConfig{}, native.StepConfig{}), newHost(t, native.ServerConfig{}, native.StepConfig{})
	first.puppet(0, nil)
	second.sh(0, `echo another run`)
	var conn net.Conn
	v := attachTo(t, native.Config{Dial: func(_ context.Context, network, address string) (_ net.Conn, err error) {
		if conn != nil {
			address = second.addr[len("unix:"):]
		}
		conn, err = net.Dial(network, address)
		return conn, err
	}}, attach.Config{}, first)
	conn.Close()
	require.ErrorIs(t, v.start().wait(t).Err(), attach.ErrNotRunning)
	require.Empty(t, v.stdout.String())
}
