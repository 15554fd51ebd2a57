package slurm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jobstep/jobstep/attach"
	"github.com/jobstep/jobstep/attach/internal/hostlist"
	"github.com/jobstep/jobstep/attach/internal/slurmwire"
	"github.com/jobstep/jobstep/internal/syncx"
)

// maxRequests is how many nodes are asked at a time.
const maxRequests = 64

var errNoTasks = fmt.Errorf("%w on this node: its tasks ended before the attach, or have not started", attach.ErrNotRunning)

// Attach asks every node of the step to connect back, and returns when each
// has done so or failed. It takes the same ids as [Backend.Layout].
//
// The link is an [attach.Signaler], for all of the step's tasks at once. It is
// no [attach.Resizer], since Slurm's attach protocol carries no window sizes.
func (b *Backend) Attach(ctx context.Context, req attach.Request) (attach.Link, error) {
	l, err := b.attach(ctx, req)
	if err != nil {
		return nil, fmt.Errorf("slurm: step %s: %w", req.Step, err)
	}
	return l, nil
}

func (b *Backend) attach(ctx context.Context, req attach.Request) (*link, error) {
	s, err := b.findStep(ctx, req.Step)
	if err != nil {
		return nil, err
	}
	if s.FrontEnd != "" {
		return nil, failure(errors.ErrUnsupported, "it runs behind the front end %q; use sattach on this cluster", s.FrontEnd)
	}
	book, err := b.newAddressBook(ctx, s.version, s.Nodes)
	if err != nil {
		return nil, err
	}
	l := newLink(b, s, req)
	// A node may connect back before it answers, so the ports open first.
	if err := l.listen(); err != nil {
		return nil, errors.Join(err, l.Close())
	}

	failures := make([]error, len(l.nodes))
	requests := make(chan struct{}, maxRequests) // has an element for each one in flight
	var joining sync.WaitGroup
	for i, n := range l.nodes {
		joining.Go(func() {
			conn, err := l.join(ctx, n, book, requests)
			if err != nil {
				failures[i] = err
				l.finishNode(n, err)
				return
			}
			n.input.conn = conn
			l.workers.Go(func() { l.finishNode(n, l.drain(n, conn)) })
		})
	}
	joining.Wait()
	l.ioListener.Close()

	err = ctx.Err()
	if err == nil && !slices.Contains(failures, nil) {
		err = noNodeJoined(s.Nodes, failures)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// noNodeJoined explains the most telling failure: finished tasks say least.
func noNodeJoined(nodes []string, failures []error) error {
	i := slices.IndexFunc(failures, func(err error) bool { return !errors.Is(err, errNoTasks) })
	switch {
	case i < 0:
		return failure(attach.ErrNotYet, "%w: it has no tasks on %s; they have ended or not yet started", attach.ErrNotRunning, hostlist.Compress(nodes))
	case len(nodes) == 1:
		return fmt.Errorf("node %s: %w", nodes[i], failures[i])
	}
	return fmt.Errorf("attached to none of %s; node %s: %w", hostlist.Compress(nodes), nodes[i], failures[i])
}

// join asks one node to reattach, and waits for its I/O connection.
func (l *link) join(ctx context.Context, n *node, book *addressBook, requests chan struct{}) (*net.TCPConn, error) {
	defer l.keys.forget(n)
	reattach := func(address string) error {
		select {
		case requests <- struct{}{}:
			defer func() { <-requests }()
			return l.reattach(ctx, n, address)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	err := l.backend.awaitLaunch(ctx, n.name, func() error { return book.reach(ctx, n.name, reattach) })
	if err != nil {
		return nil, err
	}

	select {
	case a := <-n.arrival:
		n.greeting.Store(&a.greeting)
		return a.conn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(l.backend.site.timeout):
		if l.outOfDescriptors.Load() {
			return nil, fmt.Errorf("cannot accept the node's connection: %w; %s", syscall.EMFILE, descriptorHint)
		}
		return nil, failure(attach.ErrUnreachable, "the node did not connect back to port %d; %s", portOf(l.ioListener), firewallHint)
	}
}

// awaitLaunch gives a node time to start a step that the controller already
// lists. Its answer is the same as when the step's tasks there have ended.
func (b *Backend) awaitLaunch(ctx context.Context, node string, reattach func() error) error {
	start, told := time.Now(), false
	pause := syncx.Backoff{First: 100 * time.Millisecond, Max: 500 * time.Millisecond}
	for {
		err := reattach()
		if !refusedWith(err, slurmwire.CodeNoSuchJob, slurmwire.CodeStepNotRunning) {
			return err
		}
		waited := time.Since(start)
		if waited >= b.launchWait {
			return errNoTasks
		}
		if waited >= defaultLaunchWait && !told {
			told = true
			b.waiting("the step's tasks to start on " + node)
		}
		if err := pause.Wait(ctx); err != nil {
			return err
		}
	}
}

const firewallHint = "a firewall or NAT must let it reach this host, within SrunPortRange if that is set"

func (l *link) reattach(ctx context.Context, n *node, address string) error {
	request := slurmwire.Reattach{
		Step: l.step.id, MessagePort: n.messagePort, IOPort: portOf(l.ioListener),
		UID: l.backend.uid, GID: uint32(os.Getegid()), Time: time.Now(),
	}
	// A node may run an older release than its controller.
	message, _, err := l.backend.negotiate(ctx, address, l.step.version, func(v slurmwire.Version) slurmwire.Message {
		request.Key = slurmwire.NewKey(v)
		l.keys.expect(n, request.Key)
		return request.Message(v)
	})
	if err != nil {
		return err
	}
	reply, err := slurmwire.ParseReattached(message)
	if err != nil {
		return err
	}
	l.backend.log.Debug("reattached", "node", n.name, "reply", reply)
	if reply.Node != "" && reply.Node != n.name {
		return failure(errWrongNode, "%s is the slurmd of %.64q", address, reply.Node)
	}
	if reply.Code != slurmwire.CodeOK {
		return refusal{code: reply.Code}
	}
	for _, p := range reply.Processes {
		n.processes = append(n.processes, attach.Process{
			Task: attach.Task{Node: n.index, ID: int(p.Task)}, Host: n.name, PID: int(p.PID), Executable: p.Executable,
		})
	}
	return nil
}
