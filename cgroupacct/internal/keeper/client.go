package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/internal/cgroupfs/launch"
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
}

// Client is a manager's end of one connection. It is safe for concurrent use.
type Client struct {
	frames   *framer
	follower Follower
	done     chan struct{}
	err      error // why done was closed

	mu      sync.Mutex // guards the rest
	lastID  uint64
	pending map[uint64]chan reply
	// inputs lets one input request be under way for each task, which keeps the
	// input in order and bounds what a keeper holds of it.
	inputs map[int]*syncx.Mutex
}

// NewClient takes over conn. Begin with [Client.Follow] or [Client.Lead].
func NewClient(conn io.ReadWriteCloser, follower Follower) *Client {
	c := &Client{
		frames: &framer{conn: conn}, follower: follower, done: make(chan struct{}),
		pending: map[uint64]chan reply{}, inputs: map[int]*syncx.Mutex{},
	}
	go func() {
		for c.err == nil {
			c.err = c.receive()
		}
		_ = conn.Close()
		close(c.done)
	}()
	return c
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
		return deliver(payload, c.follower.Step)
	case frameOutput:
		chunk, err := parseOutput(payload)
		if err == nil && c.follower.Output != nil {
			c.follower.Output(chunk)
		}
		return err
	}
	return nil // from a later release, after a downgrade of the manager
}

func deliver[T reply | TaskState | StepState](payload []byte, to func(T)) error {
	var message T
	err := json.Unmarshal(payload, &message)
	if err == nil {
		to(message)
	}
	return err
}

func (c *Client) replied(r reply) {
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
func (c *Client) Close() { _ = c.frames.conn.Close() }

// call waits for the reply in a goroutine, since even the request can block on a
// keeper that is stopped. settled is called when the request is no longer under
// way, which may be after call has returned.
func (c *Client) call(ctx context.Context, req request, settled func()) (reply, error) {
	answer := make(chan reply, 1)
	c.mu.Lock()
	c.lastID++
	req.ID = c.lastID
	c.pending[req.ID] = answer
	c.mu.Unlock()

	var r reply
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
		return reply{}, ctx.Err()
	}
}

func (c *Client) exchange(req *request, answer <-chan reply) (reply, error) {
	if err := writeJSON(c.frames, frameRequest, req); err != nil {
		return reply{}, fmt.Errorf("%w: %w", ErrGone, err)
	}
	var r reply
	select {
	case r = <-answer:
	case <-c.done:
		if len(answer) == 0 {
			return reply{}, fmt.Errorf("%w: %w", ErrGone, c.err)
		}
		r = <-answer
	}
	if r.Failure != nil {
		return r, r.Failure
	}
	return r, nil
}

func (c *Client) do(ctx context.Context, req request) error {
	_, err := c.call(ctx, req, nil)
	return err
}

// Follow has the keeper tell the follower all that has happened, and then all
// that does. With pace, the tasks wait for the follower's Output.
func (c *Client) Follow(ctx context.Context, pace bool) error {
	return c.do(ctx, request{Op: opFollow, Version: protocolVersion, Output: c.follower.Output != nil, On: pace})
}

// Pace changes whether the tasks wait for the follower's Output.
func (c *Client) Pace(on bool) error {
	return writeJSON(c.frames, frameRequest, &request{Op: opPace, On: on})
}

// Lead is Follow for the connection that starts or takes over the tasks. Until
// [Client.Launched] the keeper reaps none, so their pids stay theirs while the
// manager looks them up. It returns the keeper's own pid.
func (c *Client) Lead(ctx context.Context) (pid int, err error) {
	r, err := c.call(ctx, request{Op: opFollow, Version: protocolVersion, Hold: true}, nil)
	return r.PID, err
}

// Setup gives a new keeper its plan.
func (c *Client) Setup(ctx context.Context, plan *Plan) error {
	return c.do(ctx, request{Op: opSetup, Plan: plan})
}

// Start starts a task, unless an earlier manager has, and returns its pid. With
// observed, its output passes through the keeper and so reaches followers.
func (c *Client) Start(ctx context.Context, task int, at launch.Placement, observed bool) (pid int, err error) {
	r, err := c.call(ctx, request{Op: opStart, Task: task, Placement: &at, Output: observed}, nil)
	return r.PID, err
}

// Launched says that no more tasks will start.
func (c *Client) Launched(ctx context.Context) error { return c.do(ctx, request{Op: opLaunched}) }

// WriteInput waits until the task's stdin has taken data.
func (c *Client) WriteInput(ctx context.Context, task int, data []byte) error {
	for chunk := range slices.Chunk(data, maxChunkSize) {
		// The request may outlive this call, and the caller's buffer with it.
		if err := c.input(ctx, request{Op: opInput, Task: task, Data: slices.Clone(chunk)}); err != nil {
			return err
		}
	}
	return nil
}

// CloseInput ends the task's stdin, after the input that is under way.
func (c *Client) CloseInput(ctx context.Context, task int) error {
	return c.input(ctx, request{Op: opCloseInput, Task: task})
}

func (c *Client) input(ctx context.Context, req request) error {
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

// Resize sets the size of a task's terminal.
func (c *Client) Resize(ctx context.Context, task int, rows, columns uint16) error {
	return c.do(ctx, request{Op: opResize, Task: task, Rows: rows, Columns: columns})
}

// Suspend stops or restarts the clock of the wall time. It freezes nothing.
func (c *Client) Suspend(ctx context.Context, on bool) error {
	return c.do(ctx, request{Op: opSuspend, On: on})
}

// Stop has the keeper note why the step ends, and kill it after the grace. running
// is false if it had ended by itself. The caller, which reaches the step's cgroups,
// then sends signal, unless that is 0, and calls [Client.Signalled].
func (c *Client) Stop(ctx context.Context, why Stop, signal syscall.Signal, grace time.Duration) (running bool, err error) {
	r, err := c.call(ctx, request{Op: opStop, Stop: &why, Signal: signal, Grace: grace}, nil)
	return r.Running, err
}

// Signalled spares the keeper from sending the signal of a stop if the manager goes.
func (c *Client) Signalled() error {
	return writeJSON(c.frames, frameRequest, &request{Op: opSignalled})
}

// Exit has the keeper kill what is left and exit.
func (c *Client) Exit(ctx context.Context) error {
	err := c.do(ctx, request{Op: opExit})
	if errors.Is(err, ErrGone) {
		return nil
	}
	return err
}
