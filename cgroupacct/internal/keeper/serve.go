package keeper

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/jobstep/jobstep/cgroupacct/internal/keeper/wire"
)

// connection is a keeper's end of one connection.
type connection struct {
	keeper   *Keeper
	frames   *wire.Conn
	follower *follower // nil before the follow request; under the Keeper's mu

	// inOrder has the requests that change the freezer carried out one by one.
	inOrder chan struct{}
	release func() // ends a hold; for the request whose turn it is
}

// Serve answers a manager's requests until the connection ends, and closes it.
func (k *Keeper) Serve(conn io.ReadWriteCloser) {
	c := &connection{keeper: k, frames: wire.NewConn(conn), inOrder: make(chan struct{}), release: func() {}}
	close(c.inOrder)
	for {
		req, err := c.frames.ReadRequest()
		if err != nil {
			break
		}
		if req.Op == wire.OpJoin {
			k.serveMember(conn, req)
			break
		}
		c.handle(req)
	}
	c.frames.Close()
	k.connectionEnded(c)
	c.inTurn(func() { c.release() })
	if c.follower != nil {
		k.unfollow(c.follower)
	}
}

// inTurn runs work in the background, after what was given to it before.
func (c *connection) inTurn(work func()) {
	before, done := c.inOrder, make(chan struct{})
	c.inOrder = done
	go func() {
		defer close(done)
		<-before
		work()
	}()
}

// handle leaves to a goroutine whatever can wait on storage or a task, so that
// the step can always be stopped.
func (c *connection) handle(req *wire.Request) {
	k := c.keeper
	switch req.Op {
	case wire.OpFollow:
		c.follow(req)
	case wire.OpPace:
		if c.follower != nil {
			k.change(func() { k.pace(c.follower, req.Time) })
		}
	case wire.OpLaunch:
		c.answer(req, k.launch(req.Plan, c))
	case wire.OpRefuse:
		c.answer(req, Refuse(req))
	case wire.OpSignal:
		go func() { c.answer(req, k.signal(req.Task, req.Signal, req.FirstOnly)) }()
	case wire.OpSetTime:
		var err error
		k.change(func() { err = k.setTime(req.Time) })
		c.answer(req, err)
	case wire.OpSuspend:
		c.inTurn(func() { c.answer(req, c.suspend(req)) })
	case wire.OpHold:
		c.inTurn(func() { c.answer(req, c.hold(req.On)) })
	case wire.OpInput, wire.OpCloseInput:
		go func() { c.answer(req, k.input(req)) }()
	case wire.OpResize:
		c.answer(req, k.resize(req.Task, req.Rows, req.Columns))
	case wire.OpStop:
		if req.Stop == nil || req.Stop.State == "" {
			c.answer(req, errors.New("a stop needs a state"))
			return
		}
		k.change(func() { k.stop(*req.Stop, req.Signal, req.Grace) })
		c.answer(req, nil)
	case wire.OpEndJob:
		cause := "its manager is done with it"
		if len(req.Data) > 0 { // the name of the main step
			cause = mainStepIsOver
		}
		k.change(func() { k.endJob(cause) })
		c.answer(req, nil)
	case wire.OpJobTime:
		k.change(func() { k.heardOfJobTime(req) })
		c.answer(req, nil)
	case wire.OpDeposit:
		c.reply(wire.Reply{ID: req.ID, Data: k.swapDeposit(req.Data)})
	case wire.OpAwaitRound:
		go func() { c.reply(k.awaitRound(req.ID)) }()
	case wire.OpDeliverRound:
		go func() { c.answer(req, k.deliverRound(req)) }()
	case wire.OpExit:
		_ = c.frames.WriteReply(wire.Reply{ID: req.ID}) // the end of the connection says the same
		k.Close()
	default:
		c.answer(req, fmt.Errorf("the step's keeper is of a release without %.40q: %w", req.Op, errors.ErrUnsupported))
	}
}

func (c *connection) follow(req *wire.Request) {
	if c.follower != nil {
		c.answer(req, errors.New("the connection follows the step already"))
		return
	}
	c.keeper.follow(c, req)
	// The reply says that the pace is set, and must not queue behind output.
	_ = c.frames.WriteReply(wire.Reply{ID: req.ID, Version: wire.Version, PID: os.Getpid()})
	go c.keeper.tell(c.follower)
}

func (c *connection) suspend(req *wire.Request) error {
	if req.On {
		return c.keeper.suspendAll(req.Time)
	}
	return c.keeper.resumeAll()
}

func (c *connection) hold(on bool) error {
	c.release()
	if !on {
		return nil
	}
	release, err := c.keeper.hold()
	if err == nil {
		c.release = sync.OnceFunc(release)
		time.AfterFunc(maxHold, c.release)
	}
	return err
}

// swapDeposit returns the deposit unless it is given a new one.
func (k *Keeper) swapDeposit(data []byte) []byte {
	k.mu.Lock()
	defer k.mu.Unlock()
	if data == nil {
		return k.deposit
	}
	k.deposit = data
	return nil
}

func (c *connection) answer(req *wire.Request, err error) {
	c.reply(wire.Reply{ID: req.ID, Failure: wire.FailureOf(err)})
}

// reply puts a follower's reply behind the news of what its request changed.
func (c *connection) reply(reply wire.Reply) {
	if reply.ID == 0 {
		return
	}
	c.keeper.mu.Lock()
	f := c.follower
	if f != nil {
		f.replies = append(f.replies, reply)
		f.wakeup.Send()
	}
	c.keeper.mu.Unlock()
	if f == nil {
		_ = c.frames.WriteReply(reply) // Serve sees a connection that has ended
	}
}
