package wire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobstep/jobstep/internal/syncx"
)

// ErrGone is the error of a request whose connection has ended.
var ErrGone = errors.New("the connection to the step's keeper has ended")

// Follower is told what a keeper has to say, by one goroutine. While a function
// blocks, its [Client] gets no replies.
type Follower struct {
	Task func(TaskState)
	Step func(StepState)
	// Output may be nil. It must not keep the chunk's data.
	Output func(Chunk)
	// Muted is for one without Output that may come back for it. It too hears of an exit
	// only once the task's output is in the buffer, or it would take a part for the whole.
	Muted bool
}

// Client is a manager's end of one connection. It is safe for concurrent use.
type Client struct {
	dial       func() (io.ReadWriteCloser, error)
	frames     *Conn
	follower   Follower
	done       chan struct{}
	err        error // why done was closed
	isVersion1 atomic.Bool

	mu      sync.Mutex // guards the rest
	step    StepState  // as last told
	lastID  uint64
	pending map[uint64]chan Reply
	// inputs lets one input request be under way for each task, which keeps the
	// input in order and bounds what a keeper holds of it.
	inputs map[int]*syncx.Mutex
}

// Dial connects to a keeper. Begin with [Client.Follow].
func Dial(dial func() (io.ReadWriteCloser, error), follower Follower) (*Client, error) {
	conn, err := dial()
	if err != nil {
		return nil, err
	}
	c := &Client{
		dial: dial, frames: NewConn(conn), follower: follower, done: make(chan struct{}),
		pending: map[uint64]chan Reply{}, inputs: map[int]*syncx.Mutex{},
	}
	go func() {
		for c.err == nil {
			c.err = c.receive()
		}
		_ = conn.Close()
		close(c.done)
	}()
	return c, nil
}

func (c *Client) receive() error {
	kind, payload, err := c.frames.read()
	if err != nil {
		return err
	}
	switch kind {
	case frameReply:
		return deliver(payload, c.replied)
	case frameTask:
		return deliver(payload, c.follower.Task)
	case frameStep:
		return deliver(payload, c.told)
	case frameOutput:
		chunk, err := parseOutput(payload)
		if err == nil && c.follower.Output != nil {
			c.follower.Output(chunk)
		}
		return err
	}
	return nil // from a later release, after a downgrade of the manager
}

func deliver[T Reply | TaskState | StepState](payload []byte, to func(T)) error {
	var message T
	err := json.Unmarshal(payload, &message)
	if err == nil {
		to(message)
	}
	return err
}

func (c *Client) told(step StepState) {
	c.follower.Step(step)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.step = step
}

func (c *Client) replied(r Reply) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if answer := c.pending[r.ID]; answer != nil {
		answer <- r
		delete(c.pending, r.ID)
	}
}

// Done is closed when the connection has ended, and the follower has returned.
func (c *Client) Done() <-chan struct{} { return c.done }

// Close ends the connection, and leaves the keeper and its step as they are.
func (c *Client) Close() { c.frames.Close() }

// call waits for the reply in a goroutine, since even the request can block on a
// keeper that is stopped. settled, unless nil, is called when the request is no
// longer under way, which may be after call has returned.
func (c *Client) call(ctx context.Context, req Request, settled func()) (Reply, error) {
	answer := make(chan Reply, 1)
	c.mu.Lock()
	c.lastID++
	req.ID = c.lastID
	c.pending[req.ID] = answer
	c.mu.Unlock()

	var r Reply
	result := make(chan error, 1)
	go func() {
		var err error
		r, err = c.exchange(&req, answer)
		if settled != nil {
			settled()
		}
		result <- err
	}()
	select {
	case err := <-result:
		return r, err
	case <-ctx.Done():
		return Reply{}, ctx.Err()
	}
}

func (c *Client) exchange(req *Request, answer <-chan Reply) (Reply, error) {
	err := writeJSON(c.frames, frameRequest, req)
	if errors.Is(err, ErrTooLarge) {
		return Reply{}, err
	}
	if err != nil {
		return Reply{}, fmt.Errorf("%w: %w", ErrGone, err)
	}
	var r Reply
	select {
	case r = <-answer:
	case <-c.done:
		if len(answer) == 0 {
			return Reply{}, fmt.Errorf("%w: %w", ErrGone, c.err)
		}
		r = <-answer
	}
	if r.Failure != nil {
		return r, r.Failure
	}
	return r, nil
}

// Follow has the keeper tell the follower all that has happened, and then all
// that does. pace is as for [Client.Pace]. It returns the keeper's pid.
func (c *Client) Follow(ctx context.Context, pace time.Duration) (pid int, err error) {
	r, err := c.call(ctx, Request{Op: OpFollow, Version: Version, Output: c.follower.Output != nil, Muted: c.follower.Muted, On: pace > 0, Time: pace}, nil)
	c.isVersion1.Store(r.Version == 1)
	return r.PID, err
}

// Pace has the tasks wait for the follower's Output, for so long from now. So a manager
// that hangs holds up no job for longer. It gets no reply.
func (c *Client) Pace(lease time.Duration) error {
	return writeJSON(c.frames, frameRequest, &Request{Op: OpPace, On: lease > 0, Time: lease})
}

// Deposited returns the keeper's copy of the manager's state.
func (c *Client) Deposited(ctx context.Context) ([]byte, error) {
	r, err := c.call(ctx, Request{Op: OpDeposit}, nil)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, nil
	}
	return r.Data, err
}

// Do makes a request, and waits for its reply. If ctx ends first, the keeper may
// still carry it out.
func (c *Client) Do(ctx context.Context, req Request) error {
	switch {
	case req.Op == OpCloseInput:
		return c.input(ctx, req)
	case req.Op == OpInput:
		for chunk := range slices.Chunk(req.Data, MaxChunkSize) {
			// The request may outlive this call, and the caller's buffer with it.
			if err := c.input(ctx, Request{Op: OpInput, Task: req.Task, Data: slices.Clone(chunk)}); err != nil {
				return err
			}
		}
		return nil
	case c.isVersion1.Load():
		return c.doInVersion1(ctx, req)
	}
	return c.do(ctx, req)
}

func (c *Client) do(ctx context.Context, req Request) error {
	_, err := c.call(ctx, req, nil)
	return err
}

func (c *Client) input(ctx context.Context, req Request) error {
	c.mu.Lock()
	if c.inputs[req.Task] == nil {
		c.inputs[req.Task] = new(syncx.Mutex)
	}
	turn := c.inputs[req.Task]
	c.mu.Unlock()
	if err := turn.Lock(ctx); err != nil {
		return err
	}
	_, err := c.call(ctx, req, turn.Unlock)
	return err
}
