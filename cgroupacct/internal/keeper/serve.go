package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
)

// connection is a keeper's end of one connection.
type connection struct {
	keeper   *Keeper
	frames   *framer
	follower *follower      // nil before the follow request
	release  func()         // ends the hold on reaping
	unsent   syscall.Signal // of a stop, until the manager says that it has sent it
}

// Serve answers a manager's requests until the connection ends, and closes it.
func (k *Keeper) Serve(conn io.ReadWriteCloser) {
	c := &connection{keeper: k, frames: &framer{conn: conn}, release: func() {}}
	for {
		req, err := readRequest(c.frames)
		if err != nil {
			break
		}
		c.handle(req)
	}
	_ = conn.Close()
	if c.unsent != 0 {
		k.processes.Signal(c.unsent)
	}
	c.release()
	if c.follower != nil {
		k.unfollow(c.follower)
	}
}

func readRequest(frames *framer) (*request, error) {
	kind, payload, err := frames.read()
	if err != nil {
		return nil, err
	}
	if kind != frameRequest {
		return nil, fmt.Errorf("a manager sent a frame of type %q", kind)
	}
	req := new(request)
	return req, json.Unmarshal(payload, req)
}

// handle leaves to a goroutine whatever can wait on storage or a task, so that
// the step can always be stopped.
func (c *connection) handle(req *request) {
	k := c.keeper
	switch req.Op {
	case opFollow:
		c.follow(req)
	case opPace:
		k.pace(c.follower, req.On)
	case opSetup:
		c.reply(req, reply{}, k.setup(req.Plan))
	case opStart:
		go func() {
			pid, err := k.start(req)
			c.reply(req, reply{PID: pid}, err)
		}()
	case opLaunched:
		c.release()
		k.launched()
		c.reply(req, reply{}, nil)
	case opInput, opCloseInput:
		go func() { c.reply(req, reply{}, k.input(req)) }()
	case opResize:
		c.reply(req, reply{}, k.resize(req.Task, req.Rows, req.Columns))
	case opSuspend:
		k.suspend(req.On)
		c.reply(req, reply{}, nil)
	case opStop:
		if req.Stop == nil {
			c.reply(req, reply{}, errors.New("a stop needs a cause"))
			return
		}
		running := k.stop(*req.Stop, req.Grace)
		if running {
			c.unsent = req.Signal
		}
		c.reply(req, reply{Running: running}, nil)
	case opSignalled:
		c.unsent = 0
	case opExit:
		c.reply(req, reply{}, nil)
		k.Close()
	default:
		c.reply(req, reply{}, fmt.Errorf("the step's keeper is of a release without %.40q: %w", req.Op, errors.ErrUnsupported))
	}
}

func (c *connection) follow(req *request) {
	if c.follower != nil {
		c.reply(req, reply{}, errors.New("the connection follows the step already"))
		return
	}
	if req.Hold {
		c.release = c.keeper.processes.Hold()
	}
	// The reply says that the pace is set, and must not queue behind output.
	c.follower = c.keeper.follow(c.frames, req.Output, req.On)
	c.reply(req, reply{Version: protocolVersion, PID: os.Getpid()}, nil)
	go c.keeper.tell(c.follower)
}

func (c *connection) reply(req *request, r reply, err error) {
	if req.ID != 0 {
		r.ID, r.Failure = req.ID, failureOf(err)
		_ = writeJSON(c.frames, frameReply, &r) // Serve sees a connection that has ended
	}
}
