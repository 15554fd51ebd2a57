package native

import (
	"context"
	"errors"
	"math"
	"net"
	"os"
	"sync"
	"time"
)

// await waits until done reports true or ctx ends. The caller holds changed.L.
func await(ctx context.Context, changed *sync.Cond, done func() bool) error {
	if done() {
		return nil
	}
	if ctx.Done() != nil { // a relay waits often, and with no context to watch
		defer context.AfterFunc(ctx, func() {
			changed.L.Lock()
			defer changed.L.Unlock()
			changed.Broadcast()
		})()
	}
	for !done() {
		if err := ctx.Err(); err != nil {
			return err
		}
		changed.Wait()
	}
	return nil
}

// A watchedConn fails a read after silence, once its limit is set.
type watchedConn struct {
	net.Conn
	limit time.Duration
}

func (c *watchedConn) Read(p []byte) (n int, err error) {
	if c.limit == 0 {
		return c.Conn.Read(p)
	}
	// If this process was stopped, the deadline has passed although the peer's
	// data is waiting. A second look tells that apart from silence.
	for _, limit := range [...]time.Duration{c.limit - c.limit/8, c.limit / 8} {
		// This fails only on a closed connection, which Read then reports.
		_ = c.SetReadDeadline(time.Now().Add(limit))
		n, err = c.Conn.Read(p)
		if n > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return n, err
}

// heartbeatMillis is the interval to ask for, given the silence that one bears.
func heartbeatMillis(limit time.Duration) uint32 {
	return uint32(min((limit / 4).Milliseconds(), math.MaxUint32))
}

// heartbeatInterval is the interval to keep, given what the peer asked for.
func heartbeatInterval(millis uint32) time.Duration {
	return max(time.Duration(millis)*time.Millisecond, 10*time.Millisecond)
}
