// Package accept takes connections on a port or socket that anyone can reach.
package accept

import (
	"container/list"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

// retryPause is the wait after a failure that may pass, such as a lack of descriptors.
const retryPause = 100 * time.Millisecond

// Loop hands each connection to handle, which must not block. It returns nil once
// ctx ends, or else the listener's error, and always closes the listener.
func Loop(ctx context.Context, listener net.Listener, log *slog.Logger, handle func(net.Conn)) error {
	closeListener := sync.OnceFunc(func() { listener.Close() })
	defer closeListener()
	defer context.AfterFunc(ctx, closeListener)()
	for {
		conn, err := listener.Accept()
		var passing interface{ Temporary() bool }
		switch {
		case err == nil:
			handle(conn)
		case ctx.Err() != nil:
			return nil
		case errors.As(err, &passing) && passing.Temporary():
			log.WarnContext(ctx, "cannot accept a connection for now", "error", err)
			_ = syncx.Sleep(ctx, retryPause) // if ctx ends, the next Accept fails
		default:
			return err
		}
	}
}

// Pending holds the connections that have not yet proved who they are. When it is
// full it closes the oldest: turning the newest away would let anyone lock
// everybody out with a few idle connections. It is safe for concurrent use.
type Pending struct {
	Limit int

	mu     sync.Mutex
	conns  list.List // oldest first
	closed bool
}

// Add holds conn until remove is called, which may be repeated.
func (p *Pending) Add(conn net.Conn) (remove func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		conn.Close()
		return func() {}
	}
	if p.conns.Len() >= p.Limit {
		p.closeOldest()
	}
	element := p.conns.PushBack(conn)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.conns.Remove(element)
	}
}

// Close closes the connections that are held, and any that is added later.
func (p *Pending) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for p.conns.Len() > 0 {
		p.closeOldest()
	}
}

func (p *Pending) closeOldest() { p.conns.Remove(p.conns.Front()).(net.Conn).Close() }
