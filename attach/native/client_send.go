package native

import (
	"context"
	"fmt"
	"time"

	"github.com/jobstep/jobstep/attach"
	wire "github.com/jobstep/jobstep/attach/internal/nativewire"
)

const (
	// maxControls bounds the signals and window sizes that wait for a node.
	maxControls = 64
	// detachWait is how long Close tries to send what is still queued.
	detachWait = time.Second
)

func (n *node) queueInput(ctx context.Context, input wire.Input) error {
	return n.queue(ctx, func() bool { return n.cost+input.Cost() <= wire.InputWindow }, func() {
		n.unacked = append(n.unacked, input)
		n.cost += input.Cost()
	})
}

func (n *node) queueControl(ctx context.Context, frame []byte) error {
	return n.queue(ctx, func() bool { return len(n.controls) < maxControls }, func() {
		n.controls = append(n.controls, frame)
	})
}

// queue calls add once there is room, unless the node has finished or is lost.
func (n *node) queue(ctx context.Context, hasRoom func() bool, add func()) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	err := ctx.Err()
	if err == nil {
		err = await(ctx, &n.changed, func() bool { return n.retired || n.link.ctx.Err() != nil || hasRoom() })
	}
	switch {
	case err != nil:
		return fmt.Errorf("native: sending to node %s: %w", n.name, err)
	case n.link.ctx.Err() != nil:
		return errDetached
	case !n.retired:
		add()
		n.conn.wakeup.Send()
	}
	return nil
}

func (n *node) handleAck(payload []byte) error {
	var m wire.InputAck
	if err := m.Decode(payload); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if m.Frames > n.written {
		return wire.Violation("%d input frames acknowledged of %d sent", m.Frames, n.written)
	}
	for ; n.acked < m.Frames; n.acked++ {
		n.cost -= n.unacked[0].Cost()
		n.unacked[0] = wire.Input{}
		n.unacked = n.unacked[1:]
	}
	n.changed.Broadcast()
	return nil
}

// resendInput makes the next connection send all input that is not acknowledged.
func (n *node) resendInput() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.written = n.acked
}

func (n *node) hasInputInFlight() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.written > n.acked
}

// giveUpInputInFlight is for a server that cannot tell how much of it the tasks
// got. Sending it again could run a command twice, so the viewer is told instead.
// An end of input can safely be repeated.
func (n *node) giveUpInputInFlight(emit func(attach.Event)) {
	n.mu.Lock()
	size := 0
	for i := range n.written - n.acked {
		size += len(n.unacked[i].Data)
		n.unacked[i].Data = nil
	}
	n.cost -= size
	n.written = n.acked
	n.changed.Broadcast()
	n.mu.Unlock()
	if size > 0 {
		emit(attach.Event{
			Kind: attach.InputLost, Task: attach.Task{Node: n.index, ID: attach.Unknown},
			Err: fmt.Errorf("%w: node %s cannot tell whether %d bytes reached its tasks", attach.ErrInputLost, n.name, size),
		})
	}
}

// write sends a connection's frames and heartbeats, and ends it when the link closes.
func (n *node) write(c *connection, interval time.Duration) {
	defer c.hangUp()
	closed := n.link.ctx
	defer context.AfterFunc(closed, func() { _ = c.conn.SetWriteDeadline(time.Now().Add(detachWait)) })()
	heartbeat := time.NewTicker(interval)
	defer heartbeat.Stop()
	var out []byte
	for {
		closing := closed.Err() != nil
		out = n.takeFrames(c, out[:0])
		if len(out) == 0 {
			if closing {
				n.sayGoodbye(c)
				return
			}
			select {
			case <-c.done:
				return
			case <-closed.Done():
				continue
			case <-c.wakeup:
				continue
			case <-heartbeat.C:
				out = wire.AppendEmpty(out, wire.TypeHeartbeat)
			}
		}
		if _, err := c.conn.Write(out); err != nil {
			break
		}
	}
	// The server may have sent everything and gone, so let the reader finish.
	select {
	case <-c.done:
	case <-closed.Done():
	}
}

// sayGoodbye saves the server a wait for us to redial, and so may fail. A local
// server does not wait, and may have hung up: the SIGPIPE would stop a debugger.
func (n *node) sayGoodbye(c *connection) {
	if n.addr.isUnix() {
		return
	}
	_ = c.conn.SetWriteDeadline(time.Now().Add(detachWait))
	_, _ = c.conn.Write(wire.AppendEmpty(nil, wire.TypeGoodbye))
}

func (n *node) takeFrames(c *connection, out []byte) []byte {
	n.mu.Lock()
	defer n.mu.Unlock()
	select {
	case <-c.done: // leave them for the next connection
		return out
	default:
	}
	for _, frame := range n.controls {
		out = append(out, frame...)
	}
	n.controls = nil
	n.changed.Broadcast()
	for n.written-n.acked < uint64(len(n.unacked)) && len(out) < wire.MaxInput/8 {
		out = n.unacked[n.written-n.acked].Append(out)
		n.written++
	}
	return out
}
