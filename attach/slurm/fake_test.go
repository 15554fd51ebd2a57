package slurm

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/jobstep/jobstep"
	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/munge"
	"github.com/jobstep/jobstep/attach/internal/pack"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
)

// The fake cluster shows what the lab cannot: faults, mixed releases and peers
// that lie. The lab tests cover the same ground wherever a real daemon will.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	patience    = time.Minute
	slurmUID    = 64030
	ownUID      = 1000
	strangerUID = 1001
)

var testStep = jobstep.MustStepID("7.1")

// signer makes credentials that show their uid and payload.
type signer uint32

func (signer) Plugin() uint32 { return slurmwire.PluginMUNGE }

func (s signer) Encode(_ context.Context, payload []byte) (string, error) {
	return fmt.Sprintf("MUNGE:%d %x", s, payload), nil
}

func (signer) Decode(_ context.Context, credential string) (uid uint32, payload []byte, err error) {
	if _, err := fmt.Sscanf(credential, "MUNGE:%d %x", &uid, &payload); err != nil {
		return 0, nil, munge.ErrRefused
	}
	return uid, payload, nil
}

func signed(uid signer, m slurmwire.Message) []byte {
	_ = m.Sign(context.Background(), uid) // a signer cannot fail
	return m.Marshal()
}

// A daemon answers each request with the bytes that its handler returns.
type daemon struct {
	address *net.TCPAddr

	mu       sync.Mutex
	handle   func(slurmwire.Message) []byte
	requests []string // "type@version"
}

func startDaemon(t testing.TB, address string, handle func(slurmwire.Message) []byte) *daemon {
	listener, err := net.Listen("tcp", address)
	require.NoError(t, err)
	d := &daemon{address: listener.Addr().(*net.TCPAddr), handle: handle}
	var running sync.WaitGroup
	t.Cleanup(func() { listener.Close(); running.Wait() })
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer conn.Close()
				m, err := slurmwire.ReadMessage(conn, slurmwire.MaxReply)
				if err != nil {
					return
				}
				_, err = m.Verify(context.Background(), signer(0))
				assert.NoError(t, err)
				d.mu.Lock()
				d.requests = append(d.requests, fmt.Sprintf("%d@%d", m.Type, m.Version))
				handle := d.handle
				d.mu.Unlock()
				_, _ = conn.Write(handle(m))
			})
		}
	})
	return d
}

// intercept puts a handler in front of the present one.
func (d *daemon) intercept(handle func(m slurmwire.Message, next func() []byte) []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	next := d.handle
	d.handle = func(m slurmwire.Message) []byte { return handle(m, func() []byte { return next(m) }) }
}

func (d *daemon) refuse(code slurmwire.Code) {
	d.intercept(func(m slurmwire.Message, _ func() []byte) []byte {
		return slurmwire.CodeReply(m.Version, code).Marshal()
	})
}

// speak makes the daemon answer all versions newer than v with miss.
func (d *daemon) speak(v slurmwire.Version, miss []byte) {
	d.intercept(func(m slurmwire.Message, next func() []byte) []byte {
		if m.Version > v {
			return miss
		}
		return next()
	})
}

func (d *daemon) seen() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return strings.Join(d.requests, " ")
}

// deadPort returns a port of ours that refuses connections.
func deadPort(t testing.TB) int {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	t.Cleanup(func() { syscall.Close(fd) })
	require.NoError(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	address, err := syscall.Getsockname(fd)
	require.NoError(t, err)
	return address.(*syscall.SockaddrInet4).Port
}

type cluster struct {
	t            testing.TB
	tasks        [][]uint32
	controller   *daemon
	slurmds      []*daemon
	stepds       []chan *stepd
	startVersion slurmwire.Version
	// connect is what a node does before it answers a reattach.
	connect func(*stepd)
}

// newCluster runs step 7.1 on nodes n0, n1 and so on, with these tasks.
func newCluster(t testing.TB, tasks ...[]uint32) *cluster {
	c := &cluster{t: t, tasks: tasks, connect: func(s *stepd) { s.greet(s.key, 1, 1) }}
	c.controller = startDaemon(t, "127.0.0.1:0", c.answerAsController)
	for i := range tasks {
		c.stepds = append(c.stepds, make(chan *stepd, 8))
		c.slurmds = append(c.slurmds, startDaemon(t, "127.0.0.1:0", func(m slurmwire.Message) []byte { return c.answerAsNode(i, m) }))
	}
	return c
}

func (c *cluster) answerAsController(m slurmwire.Message) []byte {
	if m.Type == slurmwire.TypeLayoutRequest {
		return c.layoutReply(m.Version, "")
	}
	return slurmwire.CodeReply(m.Version, 1900).Marshal() // no addresses
}

func (c *cluster) layoutReply(v slurmwire.Version, frontEnd string) []byte {
	body := pack.Buffer(nil).U16(1).String(frontEnd).String(fmt.Sprintf("n[0-%d]", len(c.tasks)-1)).U32(uint32(len(c.tasks)))
	body = body.U8(uint8(c.startVersion)).Zeros(9)
	for _, ids := range c.tasks {
		body = body.U32s(ids)
	}
	return slurmwire.Message{Version: v, Type: slurmwire.TypeLayoutReply, Body: body}.Marshal()
}

func (c *cluster) answerAsNode(node int, m slurmwire.Message) []byte {
	require.Equal(c.t, slurmwire.TypeReattachRequest, m.Type)
	s := &stepd{t: c.t, version: m.Version, tasks: c.tasks[node]}
	r := pack.NewReader(m.Body)
	r.Skip(map[slurmwire.Version]int{38: 12, 40: 12, 41: 12, 42: 20, 43: 24, 44: 24, 45: 24}[m.Version])
	if m.Version > 38 {
		s.key = r.String()
	}
	s.messagePort, s.ioPort = uint16(r.U32()), uint16(r.U32())
	if m.Version == 38 {
		r.Skip(144)
		s.key = r.String()[:8]
	}
	c.connect(s)
	c.stepds[node] <- s
	return signed(0, reattachReply(m.Version, fmt.Sprint("n", node), slurmwire.CodeOK, s.tasks))
}

func reattachReply(v slurmwire.Version, node string, code slurmwire.Code, tasks []uint32) slurmwire.Message {
	body := pack.Buffer(nil).String(node).U32(uint32(code)).U32(uint32(len(tasks))).U32s(tasks).U32(uint32(len(tasks)))
	for _, id := range tasks {
		body = body.U32(100 + id)
	}
	for range tasks {
		body = body.String("a.out")
	}
	return slurmwire.Message{Version: v, Type: slurmwire.TypeReattachReply, Body: body}
}

func parseConf(t testing.TB, lines ...string) *jobstep.Conf {
	conf, err := jobstep.ParseConf("slurm.conf", strings.NewReader(strings.Join(lines, "\n")))
	require.NoError(t, err)
	return conf
}

func (c *cluster) backend(cfg Config, conf ...string) *Backend {
	lines := []string{"SlurmctldHost=127.0.0.1", fmt.Sprint("SlurmctldPort=", c.controller.address.Port), fmt.Sprint("SlurmUser=", slurmUID), "MessageTimeout=60"}
	for i, d := range c.slurmds {
		lines = append(lines, fmt.Sprintf("NodeName=n%d NodeAddr=127.0.0.1 Port=%d", i, d.address.Port))
	}
	cfg.Conf = parseConf(c.t, append(lines, conf...)...)
	b, err := Open(cfg)
	require.NoError(c.t, err)
	b.auth, b.munge, b.uid = signer(ownUID), signer(ownUID), ownUID
	b.retryPause, b.site.slurmdPatience = time.Millisecond, 0
	b.lookupHost = func(_ context.Context, host string) ([]string, error) {
		if net.ParseIP(host) == nil {
			return []string{"127.0.0.1"}, nil // and no name server is asked
		}
		return []string{host}, nil
	}
	return b
}

func (c *cluster) attach(b *Backend) attach.Link {
	l, err := b.Attach(c.t.Context(), attach.Request{Step: testStep})
	require.NoError(c.t, err)
	c.t.Cleanup(func() { assert.NoError(c.t, l.Close()) })
	return l
}

// A stepd is the node's end of an attachment, played by the test.
type stepd struct {
	t                   testing.TB
	version             slurmwire.Version
	tasks               []uint32
	key                 string
	messagePort, ioPort uint16
	*net.TCPConn
}

func (s *stepd) dial(port uint16) *net.TCPConn {
	conn, err := net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)})
	require.NoError(s.t, err)
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(patience)))
	s.t.Cleanup(func() { conn.Close() })
	return conn
}

func (s *stepd) greet(key string, stdouts, stderrs uint32) {
	s.TCPConn = s.dial(s.ioPort)
	s.send(pack.Buffer(nil).Bytes(pack.Buffer{uint8(s.version), 0}.U32(0).U32(stdouts).U32(stderrs).String(key)))
}

func (s *stepd) send(data []byte) {
	_, err := s.Write(data)
	require.NoError(s.t, err)
}

// frame returns a frame of the node's task at index.
func (s *stepd) frame(typ slurmwire.FrameType, index int, data string) []byte {
	return pack.Buffer(nil).U16(uint16(typ)).U16(uint16(s.tasks[index])).U16(uint16(index)).Bytes([]byte(data))
}

func (s *stepd) print(index int, data string) { s.send(s.frame(slurmwire.FrameStdout, index, data)) }

func (s *stepd) exitMessage(job, step, status uint32, tasks ...uint32) slurmwire.Message {
	body := pack.Buffer(nil).U32(status).U32(uint32(len(tasks))).U32s(tasks)
	if s.version >= 42 {
		body = body.U64(0xfeed) // as 26.05 does
	}
	return slurmwire.Message{Version: s.version, Type: slurmwire.TypeTaskExit, Body: body.U32(job).U32(step).U32(0)}
}

// tell sends a message, and reports whether it was properly acknowledged.
func (s *stepd) tell(message []byte) bool {
	conn := s.dial(s.messagePort)
	defer conn.Close()
	_, _ = conn.Write(message)
	reply, err := slurmwire.ReadMessage(conn, slurmwire.MaxReply)
	if err != nil {
		return false
	}
	_, err = reply.Verify(s.t.Context(), signer(0))
	return err == nil && reply.Version == s.version && reply.IsCode() && hex.EncodeToString(reply.Body) == "00000000"
}

func (s *stepd) exit(status uint32, tasks ...uint32) {
	require.True(s.t, s.tell(signed(0, s.exitMessage(7, 1, status, tasks...))), "no acknowledgement")
}

func (s *stepd) finish() {
	s.exit(0, s.tasks...)
	s.Close()
}

// readInput returns the next frame from the client as "type task data".
func (s *stepd) readInput() string {
	header := make([]byte, slurmwire.FrameHeader)
	_, err := io.ReadFull(s, header)
	require.NoError(s.t, err)
	r := pack.NewReader(header)
	typ, task, _ := r.U16(), r.U16(), r.U16()
	data, err := pack.ReadExactly(s, r.U32(), slurmwire.MaxFrameData)
	require.NoError(s.t, err)
	return fmt.Sprintf("%d %d %s", typ, task, data)
}

func describe(e attach.Event) string {
	who := fmt.Sprintf("n%d/%d", e.Task.Node, e.Task.ID)
	switch e.Kind {
	case attach.Output:
		return fmt.Sprintf("%s %d %s", who, e.Stream, e.Data)
	case attach.TaskExit:
		return fmt.Sprintf("%s %v", who, e.Status)
	case attach.NodeLost:
		return fmt.Sprintf("n%d lost: %v", e.Task.Node, e.Err)
	case attach.Redirected:
		return fmt.Sprintf("n%d redirected", e.Task.Node)
	}
	return fmt.Sprintf("%s gap of %d", who, e.Missed)
}

// events streams to the end.
func events(t testing.TB, l attach.Link) (all []string) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, l.Stream(ctx, func(e attach.Event) { all = append(all, describe(e)) }))
	return all
}

// watch streams in the background. The channel is closed at the end.
func watch(t testing.TB, l attach.Link) <-chan string {
	seen := make(chan string, 100)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	go func() {
		defer cancel()
		defer close(seen)
		_ = l.Stream(ctx, func(e attach.Event) { seen <- describe(e) })
	}()
	return seen
}
