package native

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"sync"
	"time"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// A connection is one of a node's connections, of which one is live at a time.
type connection struct {
	conn   *watchedConn
	frames *wire.Reader
	wakeup syncx.Wakeup
	done   chan struct{}
	hangUp func() // may be repeated, and never blocks
}

// A greeting is a server's answer to a hello.
type greeting struct {
	wire.Welcome
	tasks []wire.Task
}

// connect dials the node, for the first time or to resume.
func (n *node) connect(ctx context.Context) error {
	raw, err := n.dial(ctx)
	if err == nil {
		err = n.handshake(ctx, n.newConnection(raw))
	}
	if err != nil {
		return explain(ctx, n.addr, err)
	}
	return nil
}

// modeWait is for a new server's socket, which is open to all only a moment after it appears.
const modeWait = 50 * time.Millisecond

func (n *node) dial(ctx context.Context) (net.Conn, error) {
	dial := n.link.cfg.Dial
	raw, err := dial(ctx, n.addr.network, n.addr.target)
	if n.addr.isFile() && errors.Is(err, fs.ErrPermission) {
		_ = syncx.Sleep(ctx, modeWait) // if ctx ends, so does the dial
		raw, err = dial(ctx, n.addr.network, n.addr.target)
	}
	if err != nil {
		return nil, err
	}
	if err := checkServerUser(raw, n.addr); err != nil {
		raw.Close()
		return nil, err
	}
	return raw, nil
}

func (n *node) newConnection(raw net.Conn) *connection {
	c := &connection{conn: &watchedConn{Conn: raw}, wakeup: syncx.NewWakeup(), done: make(chan struct{})}
	c.hangUp = sync.OnceFunc(func() {
		close(c.done)
		raw.Close()
	})
	if !n.addr.isUnix() {
		cfg := n.link.cfg.TLS.Clone()
		cfg.MinVersion = tls.VersionTLS13
		if cfg.ServerName == "" {
			cfg.ServerName = n.addr.host()
		}
		c.conn.Conn = tls.Client(raw, cfg)
	}
	c.frames = wire.NewReader(c.conn)
	return c
}

func (n *node) handshake(ctx context.Context, c *connection) error {
	defer context.AfterFunc(ctx, c.hangUp)()
	// If the server has hung up, reading tells why.
	_, _ = c.conn.Write(n.hello().Append(nil))
	g, err := readGreeting(c.frames)
	if err == nil {
		err = n.adopt(g)
	}
	if err != nil || n.link.describe {
		c.hangUp()
		return err
	}
	var out []byte
	for i, offset := range n.cursors {
		if offset != unsubscribed {
			out = wire.Subscribe{Stream: streamID(i), Offset: offset}.Append(out)
		}
	}
	_, _ = c.conn.Write(wire.AppendEmpty(out, wire.TypeStart))
	c.conn.limit = n.link.cfg.Timeout / 2

	n.mu.Lock()
	defer n.mu.Unlock()
	if n.link.ctx.Err() != nil {
		c.hangUp()
		return errDetached
	}
	n.conn, n.written = c, g.InputReceived
	n.link.writers.Go(func() { n.write(c, heartbeatInterval(g.HeartbeatMillis)) })
	return nil
}

func (n *node) hello() wire.Hello {
	n.mu.Lock()
	defer n.mu.Unlock()
	l := n.link
	return wire.Hello{
		MinVersion: wire.Version, MaxVersion: wire.Version,
		Describe: l.describe, ReadOnly: l.req.ReadOnly, Lossless: l.cfg.Lossless && !l.describe,
		HeartbeatMillis: heartbeatMillis(l.cfg.Timeout / 2),
		Viewer:          n.viewer, Step: l.req.Step.String(),
		Resume: n.tasks != nil, AwaitsTakeover: n.tasks != nil,
		Instance: n.instance, InputSent: n.written, InputPending: n.written > n.acked,
	}
}

func readGreeting(frames *wire.Reader) (greeting, error) {
	var g greeting
	welcomed := false
	for !welcomed || len(g.tasks) < g.Tasks {
		frame, err := frames.Next()
		if err != nil {
			return g, err
		}
		switch {
		case frame.Type == wire.TypeRefusal:
			err = refusalError(frame.Payload)
		case frame.Type == wire.TypeWelcome && !welcomed:
			welcomed = true
			err = g.Decode(frame.Payload)
		case !welcomed:
			err = wire.Violation("the answer has frame type %d; is the peer a jobstep server?", frame.Type)
		case frame.Type == wire.TypeTask:
			err = g.addTask(frame.Payload)
		}
		if err != nil {
			return g, err
		}
	}
	if g.Version != wire.Version || len(g.tasks) == 0 || !isNodeName(g.Node) {
		return g, wire.Violation("a welcome with version %d, %d tasks and node name %.300q", g.Version, len(g.tasks), g.Node)
	}
	return g, nil
}

func (g *greeting) addTask(payload []byte) error {
	var task wire.Task
	if err := task.Decode(payload); err != nil {
		return err
	}
	index := len(g.tasks)
	hasRisingID := index == 0 || task.ID > g.tasks[index-1].ID
	if int(task.Index) != index || !hasRisingID {
		return wire.Violation("the tasks are out of order")
	}
	g.tasks = append(g.tasks, task)
	return nil
}

// adopt takes over what the first greeting says, and checks later ones against it.
func (n *node) adopt(g greeting) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if g.InputReceived < n.acked || g.InputReceived > n.written {
		return wire.Violation("the server claims %d input frames of %d sent", g.InputReceived, n.written)
	}
	if n.tasks == nil {
		n.name, n.instance, n.control = g.Node, g.Instance, g.Control
		wants := n.link.req.Wants
		for _, task := range g.tasks {
			n.tasks = append(n.tasks, remoteTask{id: int(task.ID)})
			for i, offset := range task.Replay {
				if wants != nil && !wants(int(task.ID), attach.Stdout+attach.Stream(i)) {
					offset = unsubscribed
				}
				n.cursors = append(n.cursors, offset)
			}
		}
	}
	if n.control && !g.Control {
		return &refusedError{wire.Denied, "the manager has withdrawn control of the tasks"}
	}
	for _, task := range g.tasks {
		if err := n.updateTask(task); err != nil {
			return err
		}
	}
	return nil
}
