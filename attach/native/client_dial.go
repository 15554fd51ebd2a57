package native

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"sync"
	"unicode"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

// A connection is one of a node's connections, of which one is live at a time.
type connection struct {
	conn   *watchedConn
	frames *wire.Reader
	wake   bell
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
	raw, err := n.link.cfg.Dial(ctx, n.addr.network, n.addr.target)
	if err == nil {
		err = n.handshake(ctx, n.newConnection(raw))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", n.addr, classify(ctx, err))
	}
	return nil
}

func (n *node) newConnection(raw net.Conn) *connection {
	c := &connection{conn: &watchedConn{Conn: raw}, wake: newBell(), done: make(chan struct{})}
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
		Resume: n.tasks != nil, Instance: n.instance, InputSent: n.written, InputPending: n.written > n.acked,
	}
}

func readGreeting(frames *wire.Reader) (g greeting, err error) {
	for welcomed := false; !welcomed || len(g.tasks) < int(g.Tasks); {
		frame, err := frames.Next()
		switch {
		case err != nil:
		case frame.Type == wire.TypeRefusal:
			err = refusalError(frame.Payload)
		case frame.Type == wire.TypeWelcome && !welcomed:
			welcomed, err = true, g.Decode(frame.Payload)
		case !welcomed:
			err = wire.Violation("the answer has frame type %d; is the peer a jobstep server?", frame.Type)
		case frame.Type == wire.TypeTask:
			var task wire.Task
			err = task.Decode(frame.Payload)
			if i := len(g.tasks); int(task.Index) != i || i > 0 && task.ID <= g.tasks[i-1].ID {
				err = wire.Violation("the tasks are out of order")
			}
			g.tasks = append(g.tasks, task)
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
		return &refusedError{attach.ErrDenied, "the manager has withdrawn control of the tasks"}
	}
	for _, task := range g.tasks {
		if err := n.updateTask(task); err != nil {
			return err
		}
	}
	return nil
}

// A refusedError is a server's refusal, which trying again would not change.
type refusedError struct {
	kind error
	text string
}

func (e *refusedError) Error() string { return e.kind.Error() + ": " + e.text }
func (e *refusedError) Unwrap() error { return e.kind }

func refusalError(payload []byte) error {
	var m wire.Refusal
	if err := m.Decode(payload); err != nil {
		return err
	}
	kind := errors.New("refused")
	switch m.Reason {
	case wire.BadVersion:
		kind = errors.ErrUnsupported
	case wire.Denied:
		kind = attach.ErrDenied
	case wire.NoStep:
		kind = attach.ErrNoStep
	case wire.StepClosed:
		kind = attach.ErrNotRunning
	}
	return &refusedError{kind, strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, m.Text)}
}

// classify tells failures that may pass, which match ErrUnreachable, from the rest.
func classify(ctx context.Context, err error) error {
	var (
		refused   *refusedError
		untrusted *tls.CertificateVerificationError
		notTLS    tls.RecordHeaderError
		op        *net.OpError
	)
	switch {
	case errors.As(err, &refused), errors.Is(err, wire.ErrProtocol), errors.As(err, &notTLS):
		return err
	case errors.As(err, &untrusted):
		return fmt.Errorf("%w: the server's certificate is not trusted: %w", attach.ErrDenied, err)
	case errors.As(err, &op) && op.Op == "remote error":
		return fmt.Errorf("%w: the server does not accept our certificate: %w", attach.ErrDenied, err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: %w", attach.ErrDenied, err)
	case ctx.Err() != nil:
		return fmt.Errorf("%w: no answer in time", attach.ErrUnreachable)
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%w: the server hung up", attach.ErrUnreachable)
	}
	return fmt.Errorf("%w: %w", attach.ErrUnreachable, err)
}
